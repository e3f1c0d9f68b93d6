"""Running constraints on batches as estimators hold them: NxHxWxC, C of 3 or 6, in 0-1."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from numba import njit

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import check_pixels
from armory_clamp._support.threads import in_bands, ordered_map
from armory_clamp.constraints.base import Constraint
from armory_clamp.constraints.pipeline import Replacement, clamp
from armory_clamp.depth import ChannelEncoding, Depth

# Adding this rounds a float32 to a whole number and leaves that in its lowest bits. Any other bit
# that moves shows a value out of range, or NaN.
_SHIFT = np.float32(1.5 * 2**23)
_SHIFT_BITS = _SHIFT.view(np.uint32)


def clamp_batch(
    constraints: Sequence[Constraint],
    x: np.ndarray,
    depth_encoding: ChannelEncoding = "auto",
    depth: Depth | None = None,
) -> tuple[np.ndarray, list[list[Replacement]]]:
    """A defended copy of `x`, and what was replaced in each frame.

    Constraints judge values rounded to 8 bits, but what they do not flag is copied as it came.
    `depth` goes with frames of three channels.
    """
    check_layout(x)
    defended, levels = np.empty(x.shape, x.dtype), _levels_as(x.dtype)

    def defend(index: int) -> list[Replacement]:
        frame, out = np.ascontiguousarray(x[index]), defended[index]
        rgb, own_depth = split_frame(frame, f"x[{index}]", depth_encoding)
        rgb, replacements = clamp(constraints, rgb, own_depth or depth)
        flagged = reduce(np.logical_or, (replacement.mask for replacement in replacements))
        in_bands(
            lambda band: _merge(frame[band], flagged[band], rgb[band], levels, out[band]),
            flagged.shape,
        )
        return replacements

    return defended, list(ordered_map(defend, range(len(x))))


def check_layout(x: np.ndarray) -> None:
    if x.ndim != 4 or x.shape[3] not in (3, 6) or 0 in x.shape[1:]:
        raise InputError(f"x: expected a batch of frames with 3 or 6 channels, not shape {x.shape}")
    check_pixels(x.shape[1:3], "x")
    if x.dtype not in (np.float32, np.float64, np.uint8):
        raise InputError(f"x: expected float32 or float64 in 0-1, or uint8, not {x.dtype}")


def split_frame(
    frame: np.ndarray, name: str, depth_encoding: ChannelEncoding = "auto"
) -> tuple[np.ndarray, Depth | None]:
    """The 8-bit RGB and depth of a contiguous HxWxC frame."""
    parts = np.empty((frame.shape[2] // 3, *frame.shape[:2], 3), np.uint8)
    rows, scale = frame.reshape(len(frame), -1), np.float32(1 if frame.dtype == np.uint8 else 255)
    rgb, depth = parts[0].reshape(len(frame), -1), parts[-1].reshape(len(frame), -1)
    if not all(
        in_bands(lambda band: _quantise(rows[band], scale, rgb[band], depth[band]), frame.shape[:2])
    ):
        _explain_range(frame, name)
    return parts[0], Depth.of(parts[1], depth_encoding) if len(parts) > 1 else None


def _explain_range(frame: np.ndarray, name: str) -> None:
    if np.isnan(frame[..., :3]).any():
        raise InputError(f"{name}: RGB holds NaN")
    # NaN in depth is a hole, and no fault.
    for part, values in (("RGB", frame[..., :3]), ("depth", np.nan_to_num(frame[..., 3:]))):
        low, high = values.min(initial=np.inf), values.max(initial=-np.inf)
        if low < -0.5 / 255 or high >= 255.5 / 255:
            raise InputError(f"{name}: {part} must lie in 0-1, but spans {low:g} to {high:g}")


def _levels_as(dtype: np.dtype) -> np.ndarray:
    levels = np.arange(256, dtype=dtype)
    return levels if dtype == np.uint8 else levels / dtype.type(255)


@njit(cache=True, nogil=True)
def _quantise(rows: np.ndarray, scale: np.float32, rgb: np.ndarray, depth: np.ndarray) -> bool:
    """Returns whether every value was in range. Rows of three channels leave `depth` alone."""
    shifted, six = np.empty(rows.shape[1], np.float32), np.empty(rows.shape[1], np.uint8)
    bits, faults = shifted.view(np.uint32), np.uint32(0)
    has_depth = rows.shape[1] > rgb.shape[1]
    for y in range(rows.shape[0]):
        row, colours, distances = rows[y], rgb[y], depth[y]
        rounded = six if has_depth else colours
        for i in range(len(row)):
            shifted[i] = np.float32(row[i]) * scale + _SHIFT
        for i in range(len(row)):
            faults = np.uint32(faults | (bits[i] ^ _SHIFT_BITS))
            rounded[i] = bits[i]
        for pixel in range(len(row) // 6 if has_depth else 0):
            for channel in range(3):
                colours[3 * pixel + channel] = six[6 * pixel + channel]
                distances[3 * pixel + channel] = six[6 * pixel + 3 + channel]
    return bool(faults < 256)


@njit(cache=True, nogil=True)
def _merge(
    frame: np.ndarray, flagged: np.ndarray, rgb: np.ndarray, levels: np.ndarray, out: np.ndarray
) -> None:
    """Copy `frame` to `out`, but for flagged pixels, which take `rgb` as its `levels`."""
    for y in range(len(frame)):
        given, row = frame[y].ravel(), out[y].ravel()
        for i in range(len(row)):
            row[i] = given[i]
        for x in range(frame.shape[1]):
            if flagged[y, x]:
                for channel in range(3):
                    out[y, x, channel] = levels[rgb[y, x, channel]]
