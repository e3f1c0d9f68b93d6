"""A frame on its way through defenses to a detector."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from armory_clamp._support.errors import InputError
from armory_clamp.depth import Depth
from armory_clamp.frame import Frame

_FAR_FROM_WHITE = 8  # added noise or sharpening may pass 0-1, but not by this much


@dataclass(frozen=True, eq=False)
class BoxTransform:
    """Where a defense put the picture: (x1, y1, x2, y2) times `scale`, plus `shift`."""

    scale: np.ndarray = field(default_factory=lambda: np.ones(4, np.float32))
    shift: np.ndarray = field(default_factory=lambda: np.zeros(4, np.float32))

    @classmethod
    def of(cls, scale: object, shift: object) -> Self:
        """From an (x, y) pair each. A negative scale mirrors."""
        return cls(*(np.tile(np.array(pair, np.float32), 2) for pair in (scale, shift)))

    @property
    def is_identity(self) -> bool:
        return bool((self.scale == 1).all() and not self.shift.any())

    def forward(self, boxes: np.ndarray) -> np.ndarray:
        """Nx4 boxes of the frame, in the moved picture."""
        return _ordered(boxes * self.scale + self.shift)

    def back(self, boxes: np.ndarray) -> np.ndarray:
        """Nx4 boxes of the moved picture, in the frame."""
        return _ordered((boxes - self.shift) / self.scale)

    def then(self, other: BoxTransform) -> BoxTransform:
        return BoxTransform(self.scale * other.scale, self.shift * other.scale + other.shift)


@dataclass(frozen=True, eq=False)
class View:
    """One frame as a defense gets it: pixels and depth, but no labels.

    rgb: 1x3xHxW in 0-1.
    depth_channels: 1x3xHxW in 0-1, as detectors take depth, or None. `depth` has the distances.
    transform: how a defense moved the picture, if this is its result.
    """

    rgb: Tensor
    depth_channels: Tensor | None = None
    known_depth: Depth | None = None
    transform: BoxTransform = field(default_factory=BoxTransform)

    @classmethod
    def of(cls, x: Tensor) -> Self:
        """From a 1x3xHxW or 1x6xHxW tensor."""
        if x.ndim != 4 or len(x) != 1 or x.shape[1] not in (3, 6):
            raise InputError(f"expected one frame as 1x3xHxW or 1x6xHxW, not {list(x.shape)}")
        return cls(x[:, :3], x[:, 3:]) if x.shape[1] == 6 else cls(x)

    @classmethod
    def of_frame(cls, frame: Frame, device: torch.device | None = None) -> Self:
        """With the frame's depth at its full precision."""
        channels = None if frame.depth is None else to_tensor(frame.depth.channels(), device)
        return cls(to_tensor(frame.rgb, device), channels, frame.depth)

    @property
    def x(self) -> Tensor:
        """RGB and depth as one 1x6xHxW tensor, or RGB alone."""
        if self.depth_channels is None:
            return self.rgb
        # Joined with channels last, which is how frames lie in memory.
        parts = [part.permute(0, 2, 3, 1) for part in (self.rgb, self.depth_channels)]
        return torch.cat(parts, dim=3).permute(0, 3, 1, 2)

    @cached_property
    def depth(self) -> Depth | None:
        """Its `metres()` are HxW distances. None if the frame has no depth."""
        if self.known_depth or self.depth_channels is None:
            return self.known_depth
        return Depth.of_channels(channels_last(self.depth_channels)[0])

    def without_depth(self) -> View:
        return View(self.rgb)

    def showing(self, pixels: Tensor | View) -> View:
        """Other pixels for this frame. RGB alone keeps this view's depth, if it lies in place."""
        shown = View.of(pixels) if isinstance(pixels, Tensor) else pixels
        if shown.depth_channels is not None or not shown.lies_on(self):
            return shown
        return replace(shown, depth_channels=self.depth_channels, known_depth=self.known_depth)

    def check_range(self) -> None:
        """Raise a `ValueError` if its RGB is plainly not in 0-1."""
        if not self.rgb.is_floating_point():
            raise ValueError(
                f"it gave pixels of {self.rgb.dtype}; the detector takes floats in 0-1"
            )
        if not (most := self.rgb.abs().max().item()) < _FAR_FROM_WHITE:
            found = "NaN" if np.isnan(most) else f"pixels of up to {most:.3g}"
            raise ValueError(f"it gave {found}; the detector takes floats in 0-1")

    def lies_on(self, other: View) -> bool:
        """Whether each of its pixels is at the same place in `other`, from which it was made."""
        return self.rgb.shape == other.rgb.shape and self.transform.is_identity


def to_tensor(levels: np.ndarray, device: torch.device | None = None) -> Tensor:
    """HxWxC uint8 as 1xCxHxW float32 in 0-1."""
    return torch.from_numpy(levels[None] / np.float32(255)).permute(0, 3, 1, 2).to(device)


def channels_last(x: Tensor) -> np.ndarray:
    """NxCxHxW as an NxHxWxC array, which may share its memory."""
    array = x.detach().permute(0, 2, 3, 1).cpu().numpy()
    if array.strides[3] != array.itemsize:
        return array
    # Three channels of six are gathered several times faster as whole pixels.
    return np.ascontiguousarray(array.view(f"V{array.itemsize * array.shape[3]}")).view(array.dtype)


def to_levels(x: Tensor) -> np.ndarray:
    """1xCxHxW in 0-1 as HxWxC uint8."""
    levels = (x.detach()[0].clamp(0, 1) * 255).round().byte()
    return levels.permute(1, 2, 0).contiguous().cpu().numpy()


def _ordered(boxes: np.ndarray) -> np.ndarray:
    return np.sort(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
