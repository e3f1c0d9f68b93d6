"""CARLA's depth encodings, and conversions between them and metres."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import cv2
import numpy as np

from armory_clamp._support.errors import InputError

Encoding = Literal["log", "packed", "metres"]
ChannelEncoding = Literal["auto", "log", "packed"]

HOW_TO_SCALE = (
    "pass `--depth-encoding metres` with `--depth-scale 0.001` for millimetres or "
    "`--depth-scale 0.00390625` for KITTI's 1/256 m (`depth_encoding`, `depth_scale` in a config)"
)
FAR_METRES = 1000.0
_LOG_RANGE = 5.70378
LEVELS_PER_E_FOLD = 255 / _LOG_RANGE
_FOCALS = 500, 1300  # in pixels: the range that the depth model is trained on
_MOST_PIXELS = 2_500_000  # after enlarging a frame into that range
_PACKED_METRES = np.array([1, 256, 65536], np.float32) * np.float32(FAR_METRES / (2**24 - 1))


def metres_to_log(metres: np.ndarray) -> np.ndarray:
    """Log depth in 0-1. Holes (0 or NaN) read as the far plane."""
    known = np.where(metres > 0, metres, np.float32(FAR_METRES))
    return np.clip(1 + np.log(known / FAR_METRES) / _LOG_RANGE, 0, 1)


def log_to_metres(levels: np.ndarray) -> np.ndarray:
    """Distances from log depth in 0-255."""
    return FAR_METRES * np.exp((levels / np.float32(255) - 1) * _LOG_RANGE)


INVERSE_METRES = 1 / log_to_metres(np.arange(256, dtype=np.uint8))  # by level


def known(levels: np.ndarray) -> np.ndarray:
    """Where uint8 log depth is a measured distance.

    255 is the sky or a hole. 0 and 1 are anything within 3.4 m, which CARLA clamps to level 1.
    """
    return levels - np.uint8(2) < 253  # 0 and 1 wrap round


def recognise(channels: np.ndarray) -> Literal["log", "packed"]:
    """Tell the encodings apart in HxWx3 levels (0-255).

    Log depth is grey, give or take a perturbation. The low byte of packed depth wraps every
    1.5 cm, so its channels agree only by chance, or at the far plane, where both are white.
    """
    stride = max(1, min(channels.shape[:2]) // 32)
    red, green, blue = np.moveaxis(channels[::stride, ::stride].astype(np.int16), -1, 0)
    coloured = np.maximum(abs(red - blue), abs(green - blue)) > 16
    informative = (red > 0) & (blue < 255)
    return "packed" if 2 * coloured.sum() > informative.sum() else "log"


@dataclass(frozen=True, eq=False)
class Depth:
    """A depth map as it came: uint8 HxW or HxWx3 (log), uint8 HxWx3 (packed), float HxW (metres).

    `focal` is the camera's focal length in this map's pixels, or None if it is unknown.
    """

    values: np.ndarray
    encoding: Encoding
    focal: float | None = None

    @classmethod
    def of(
        cls,
        values: np.ndarray,
        encoding: Encoding | Literal["auto"] = "auto",
        focal: float | None = None,
    ) -> Self:
        """Check `values` against the encoding, or recognise it where that is unambiguous."""
        if values.ndim == 3 and values.shape[2] == 1:
            values = values[..., 0]
        if values.dtype.kind not in "uif" or not (values.ndim == 2 or values.shape[2:] == (3,)):
            raise InputError(
                f"depth must be HxW or HxWx3 numbers, not {values.dtype}{list(values.shape)}"
            )
        if encoding == "metres":
            if values.ndim == 3 and not np.array_equal(values, values[..., [0, 0, 0]], True):
                raise InputError("depth in metres must have one channel, or three equal ones")
            metres = values if values.ndim == 2 else values[..., 0]
            return cls(metres.astype(np.float32), encoding, focal)
        if values.dtype != np.uint8:
            raise InputError(f"{values.dtype} depth has no known unit; {HOW_TO_SCALE}")
        if encoding == "packed" and values.ndim != 3:
            raise InputError("packed depth must have three channels, not one")
        if encoding == "auto":
            encoding = recognise(values) if values.ndim == 3 else "log"
        return cls(values, encoding, focal)

    @classmethod
    def of_channels(cls, channels: np.ndarray) -> Self:
        """From HxWx3 floats in 0-1, as detectors take it."""
        values = np.maximum(channels, 0, dtype=np.float32, order="C")
        cv2.patchNaNs(values, 1)  # a hole is the far plane
        return cls.of(cv2.convertScaleAbs(values, alpha=255))

    def measured(self) -> np.ndarray:
        """HxW bool: false for holes, the sky, and what log depth clips for being too near."""
        if self.encoding == "log":
            return known(self.log_grey())
        return (self.metres() > 0) & (self.log_grey() < 255)

    def metres(self) -> np.ndarray:
        """HxW float32 distances along the view axis. They mean something where `measured`."""
        if self.encoding == "log":
            return log_to_metres(self.log_grey())
        return self.values @ _PACKED_METRES if self.encoding == "packed" else self.values

    def log_levels(self) -> np.ndarray:
        """HxW float32: `log_grey` at full precision. What is nearer than 3.3 m is below 0."""
        if self.encoding == "log":
            return self.log_grey().astype(np.float32)
        metres = self.metres()
        shares = np.where(metres > 0, metres.clip(0.1, FAR_METRES), FAR_METRES) / FAR_METRES
        return np.log(shares, dtype=np.float32) * np.float32(LEVELS_PER_E_FOLD) + np.float32(255)

    def log_grey(self) -> np.ndarray:
        """HxW uint8 log depth, in which an edge is as strong near as far."""
        return self._log_grey

    @cached_property
    def _log_grey(self) -> np.ndarray:
        if self.encoding != "log":
            return np.rint(metres_to_log(self.metres()) * 255).astype(np.uint8)
        return self.values if self.values.ndim == 2 else cv2.extractChannel(self.values, 0)

    def channels(self) -> np.ndarray:
        """HxWx3 uint8, as detectors take it. Metres become log grey."""
        if self.values.ndim == 3:
            return self.values
        return np.repeat(self.log_grey()[..., None], 3, axis=2)

    def with_channels(self, channels: np.ndarray) -> Depth:
        """The depth that HxWx3 `channels` show. Where they are unchanged, it keeps its values."""
        changed = (channels != self.channels()).any(axis=2)
        if not changed.any():
            return self
        if self.encoding != "metres":
            return replace(self, values=np.ascontiguousarray(channels))
        return replace(self, values=np.where(changed, Depth(channels, "log").metres(), self.values))

    def limits(self, metres: float) -> tuple[Depth, Depth]:
        """The nearest and farthest depth within `metres` of this that its encoding can hold."""
        nearest, farthest = (self._coded(self.metres() + change) for change in (-metres, metres))
        own = self._codes()
        # The slack keeps float32's rounding from costing a level that is just in bounds.
        return (
            self._from_codes(np.minimum(np.ceil(nearest - 1e-3), own)),
            self._from_codes(np.maximum(np.floor(farthest + 1e-3), own)),
        )

    def towards(self, other: Depth, share: np.ndarray) -> Depth:
        """Moved by an HxW `share` (0-1) of the way to `other`, as detectors would get it."""
        return self._from_codes(np.rint(self._codes() * (1 - share) + other._codes() * share))

    def at(self, metres: np.ndarray) -> Depth:
        """Other distances in the encoding that detectors get this one in."""
        return self._from_codes(np.rint(self._coded(metres)))

    def with_noise(self, deviation: float, rng: np.random.Generator) -> Depth:
        """Each distance off by a normal share of itself. What is not `measured` stays."""
        metres = self.metres()
        noisy = metres * (1 + rng.normal(0, deviation, metres.shape))
        noisy = np.where(self.measured(), noisy.clip(1e-3), metres)
        if self.encoding == "metres":
            return replace(self, values=noisy.astype(np.float32))
        return self.at(noisy)

    def _codes(self) -> np.ndarray:
        packed = self.encoding == "packed"
        return self.values @ np.array([1.0, 256, 65536]) if packed else self.log_grey() * 1.0

    def _coded(self, metres: np.ndarray) -> np.ndarray:
        metres = np.clip(metres, 1e-3, FAR_METRES, dtype=np.float64)
        packed = self.encoding == "packed"
        return metres / FAR_METRES * (2**24 - 1) if packed else metres_to_log(metres) * 255

    def _from_codes(self, codes: np.ndarray) -> Depth:
        if self.encoding != "packed":
            return Depth(codes.astype(np.uint8), "log", self.focal)
        return Depth(codes.astype("<u4")[..., None].view(np.uint8)[..., :3], "packed", self.focal)


def working_size(depth: Depth) -> tuple[int, int]:
    """The height and width that the depth model sees. An unknown focal length is the width."""
    height, width = depth.values.shape[:2]
    focal = depth.focal or max(height, width)
    scale = float(np.clip(focal, *_FOCALS)) / focal
    scale = min(scale, 4, max(1, (_MOST_PIXELS / (height * width)) ** 0.5))
    return max(1, round(height * scale)), max(1, round(width * scale))
