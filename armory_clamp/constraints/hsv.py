"""The HSV constraint (paper §4.3): black out pixels amid many saturated hues."""

from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, Literal, Self

import cv2
import numpy as np
from numba import njit
from numba.extending import intrinsic
from pydantic import Field, model_validator

from armory_clamp._support.threads import in_bands
from armory_clamp.constraints.base import Constraint
from armory_clamp.depth import Depth

_HUES = 180  # OpenCV's 8-bit hue is 0-179


class HSV(Constraint):
    kind: Literal["hsv"] = "hsv"
    reads_depth: ClassVar[bool] = False
    window: int = Field(default=9, ge=1, le=63)
    hue_bins: int = Field(default=16, ge=1, le=64)
    min_hues: int = Field(default=11, ge=1)
    min_saturation: float = Field(default=64, ge=0, le=255)

    @model_validator(mode="after")
    def _can_flag(self) -> Self:
        if self.window % 2 == 0:
            raise ValueError(f"window must be odd, not {self.window}")
        if self.min_hues > min(self.hue_bins, self.window**2):
            raise ValueError(f"min_hues is {self.min_hues}, more than a window can hold")
        return self

    def flag(self, rgb: np.ndarray, depth: Depth | None) -> np.ndarray:
        mask = np.zeros(rgb.shape[:2], bool)
        if min(mask.shape) >= self.window:
            rows = cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV).reshape(len(rgb), -1)
            bins = (np.arange(_HUES) * self.hue_bins // _HUES).astype(np.uint64)
            # The narrowest integer that holds a bit per bin.
            bits = (np.uint64(1) << bins).astype(np.uint16 if self.hue_bins <= 16 else np.uint64)
            least_total = int(np.ceil(self.min_saturation * self.window**2))
            kernel, limits = _flag_kernel(self.window), (self.min_hues, least_total)
            in_bands(
                lambda band: kernel(rows[band], bits, *limits, mask[band]),
                mask.shape,
                self.window - 1,
            )
        return mask

    def desaturate(self, colours: np.ndarray) -> np.ndarray:
        """Nx3 uint8 colours, just under `min_saturation` with their hue and mean level kept.

        Keeping HSV's value instead would brighten a colour each time, and bleach an attack's patch.
        """
        limit = max(np.ceil(self.min_saturation) - 1, 0) / 255
        mean, high = colours.mean(axis=1, keepdims=True), colours.max(axis=1, keepdims=True)
        chroma = high - colours.min(axis=1, keepdims=True)
        over = chroma > limit * high
        share = np.ones_like(mean)
        np.divide(limit * mean, chroma - limit * (high - mean), out=share, where=over)
        pale = np.rint(mean + (colours - mean) * share)
        lowest = np.ceil(pale.max(axis=1, keepdims=True) * (1 - limit))  # rounding may overshoot
        return np.where(over, np.maximum(pale, lowest), colours).astype(np.uint8)


@intrinsic
def _count_bits(typing_context: Any, value: Any) -> tuple[Any, Callable[..., Any]]:
    return value(value), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])


@cache
def _flag_kernel(size: int) -> Callable[[np.ndarray, np.ndarray, int, int, np.ndarray], None]:
    """Compile for one window size. A window's hues are the bits of one integer."""

    @njit(cache=True, nogil=True)
    def kernel(
        rows: np.ndarray, bits: np.ndarray, min_hues: int, least_total: int, mask: np.ndarray
    ) -> None:
        height, width = mask.shape
        lanes = width - size + 1
        hues = np.zeros((size, width), bits.dtype)
        saturations = np.zeros((size, width), np.uint16)
        column_hues = np.empty(width, bits.dtype)
        column_totals = np.empty(width, np.uint16)
        counts = np.empty(lanes, np.uint8)
        for y in range(height):
            row, slot = rows[y], y % size
            for x in range(width):
                hues[slot, x] = bits[row[3 * x]]
                saturations[slot, x] = row[3 * x + 1]
            if y < size - 1:
                continue
            for x in range(width):
                seen, total = hues[0, x], np.uint32(saturations[0, x])
                for i in range(1, size):
                    seen |= hues[i, x]
                    total += saturations[i, x]
                column_hues[x], column_totals[x] = seen, total
            for x in range(lanes):
                seen = column_hues[x]
                for i in range(1, size):
                    seen |= column_hues[x + i]
                counts[x] = _count_bits(bits.dtype.type(seen))
            out = mask[y - size // 2, size // 2 :]
            for x in range(lanes):
                total = np.uint32(0)
                for i in range(size):
                    total = np.uint32(total + column_totals[x + i])
                out[x] = (counts[x] >= np.uint8(min_hues)) & (total >= np.uint32(least_total))

    return kernel
