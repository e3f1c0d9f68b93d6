"""Running constraints on batches as estimators hold them: NxHxWxC, C of 3 or 6, in 0-1."""

from collections.abc import Sequence

import numpy as np
from numba import njit

from armory_clamp.constraints.base import Constraint
from armory_clamp.constraints.pipeline import Replacement, clamp_in_place, scatter
from armory_clamp.depth import ChannelEncoding, Depth
from armory_clamp.errors import InputError
from armory_clamp.files import check_pixels
from armory_clamp.threads import in_bands, ordered_map

# Adding this rounds a float32 to a whole number and leaves that in its lowest bits. Any other bit
# that moves shows a value out of range, or NaN.
_SHIFT = np.float32(1.5 * 2**23)
_SHIFT_BITS = _SHIFT.view(np.uint32)


def clamp_batch(
    constraints: Sequence[Constraint], x: np.ndarray, depth_encoding: ChannelEncoding = "auto"
) -> tuple[np.ndarray, list[list[Replacement]]]:
    """A defended copy of `x`, and what was replaced in each frame.

    Constraints judge values rounded to 8 bits, but what they do not flag is copied as it came.
    """
    check_layout(x)
    defended, levels = np.empty(x.shape, x.dtype), _levels_as(x.dtype)

    def clamp(index: int) -> list[Replacement]:
        frame, out = np.ascontiguousarray(x[index]), defended[index]
        rgb, depth = split_levels(frame, out, f"x[{index}]")
        replacements = clamp_in_place(
            constraints, rgb, None if depth is None else Depth.of(depth, depth_encoding)
        )
        for replacement in replacements:
            scatter(out.reshape(-1, x.shape[3]), replacement.pixels, replacement.after, levels)
        return replacements

    return defended, list(ordered_map(clamp, range(len(x))))


def check_layout(x: np.ndarray) -> None:
    if x.ndim != 4 or x.shape[3] not in (3, 6) or 0 in x.shape[1:]:
        raise InputError(f"x: expected a batch of frames with 3 or 6 channels, not shape {x.shape}")
    check_pixels(x.shape[1:3], "x")
    if x.dtype not in (np.float32, np.float64, np.uint8):
        raise InputError(f"x: expected float32 or float64 in 0-1, or uint8, not {x.dtype}")


def split_levels(
    frame: np.ndarray, copy: np.ndarray, name: str
) -> tuple[np.ndarray, np.ndarray | None]:
    """The 8-bit RGB and depth of a contiguous frame, which the same pass writes to `copy`."""
    levels = np.empty(frame.shape, np.uint8)
    rgb = levels if frame.shape[2] == 3 else np.empty((*frame.shape[:2], 3), np.uint8)
    scale = np.float32(1 if frame.dtype == np.uint8 else 255)

    def split(band: slice) -> bool:
        rows = (array[band].reshape(-1, array[0].size) for array in (frame, copy, levels))
        in_range = _quantise(*rows, scale)
        if rgb is not levels:
            _first_three(levels[band].ravel(), rgb[band].ravel())
        return in_range

    if not all(in_bands(split, frame.shape[:2])):
        _explain_range(frame, name)
    return rgb, None if rgb is levels else levels[..., 3:]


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
def _quantise(rows: np.ndarray, copy: np.ndarray, levels: np.ndarray, scale: np.float32) -> bool:
    """Returns whether every value was in range."""
    shifted = np.empty(rows.shape[1], np.float32)
    bits, faults = shifted.view(np.uint32), np.uint32(0)
    for y in range(rows.shape[0]):
        row, kept, rounded = rows[y], copy[y], levels[y]
        for i in range(len(row)):
            kept[i] = row[i]
            shifted[i] = np.float32(row[i]) * scale + _SHIFT
        for i in range(len(row)):
            faults = np.uint32(faults | (bits[i] ^ _SHIFT_BITS))
            rounded[i] = bits[i]
    return bool(faults < 256)


@njit(cache=True, nogil=True)
def _first_three(six: np.ndarray, three: np.ndarray) -> None:
    for pixel in range(len(three) // 3):
        for channel in range(3):
            three[3 * pixel + channel] = six[6 * pixel + channel]
