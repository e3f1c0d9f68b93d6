"""The colour-anomaly constraint (paper §4.4): move rare colours to the nearest common one."""

from functools import cached_property
from typing import ClassVar, Literal, Self

import numpy as np
from numba import njit
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from armory_clamp._support.errors import InputError
from armory_clamp._support.settings import Settings
from armory_clamp._support.threads import in_bands
from armory_clamp.constraints.base import Constraint
from armory_clamp.depth import Depth


class Palette(Settings):
    """The pixels counted in each bin over `frames` frames; red varies slowest, blue fastest."""

    frames: PositiveInt
    pixels: tuple[NonNegativeInt, ...] = Field(repr=False)


class ColorAnomaly(Constraint):
    kind: Literal["color"] = "color"
    reads_depth: ClassVar[bool] = False
    bins: int = Field(default=16, ge=2, le=32)
    rare_pixels: NonNegativeFloat = 1
    palette: Palette | None = None

    @model_validator(mode="after")
    def _palette_is_usable(self) -> Self:
        if self.palette is None:
            return self
        if len(self.palette.pixels) != self.bins**3:
            raise ValueError(f"the palette was not fitted with bins = {self.bins}")
        if not self.valid.any():
            raise ValueError(f"rare_pixels = {self.rare_pixels:g} leaves no valid colour")
        return self

    @property
    def valid(self) -> np.ndarray:
        """For each bin, whether it is in distribution."""
        return self._tables.valid

    def count(self, rgb: np.ndarray) -> np.ndarray:
        """The pixels of one picture in each bin."""
        return _count(rgb.ravel(), self.bins)

    def flag(self, rgb: np.ndarray, depth: Depth | None) -> np.ndarray:
        mask, rare = np.empty(rgb.shape[:2], bool), ~self.valid
        in_bands(
            lambda band: _flag(rgb[band].ravel(), self.bins, rare, mask[band].ravel()), mask.shape
        )
        return mask

    def replace(self, colours: np.ndarray) -> np.ndarray:
        return _nearest(colours, self.bins, *self._tables.search)

    @cached_property
    def _tables(self) -> _Tables:
        if self.palette is None:
            raise InputError("the colour constraint has no palette; give `profile` or `fit_on`")
        valid = np.array(self.palette.pixels) > self.rare_pixels * self.palette.frames
        return _Tables(self.bins, valid)


class _Tables:
    def __init__(self, bins: int, valid: np.ndarray) -> None:
        self.bins, self.valid = bins, valid

    @cached_property
    def search(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each bin's colour range, and where its candidates start in a list of them all."""
        edges = -(-256 * np.arange(self.bins + 1) // self.bins)
        cells = np.indices((self.bins,) * 3).reshape(3, -1).T
        ranges = np.hstack([edges[cells], edges[cells + 1] - 1]).astype(np.int32)
        starts, candidates = _candidates(ranges, np.flatnonzero(self.valid))
        return ranges, starts, candidates


@njit(cache=True, nogil=True, inline="always")
def _bin(red: int, green: int, blue: int, bins: int) -> np.uint16:
    narrow, byte = np.uint16, np.uint16(8)  # Numba would widen to 64 bits, a quarter of the speed
    cell = narrow(narrow(red * bins) >> byte)
    cell = narrow(narrow(cell * bins) + narrow(narrow(green * bins) >> byte))
    return narrow(narrow(cell * bins) + narrow(narrow(blue * bins) >> byte))


@njit(cache=True, nogil=True)
def _count(samples: np.ndarray, bins: int) -> np.ndarray:
    counts = np.zeros(bins**3, np.int64)
    for i in range(len(samples) // 3):
        counts[_bin(samples[3 * i], samples[3 * i + 1], samples[3 * i + 2], bins)] += 1
    return counts


@njit(cache=True, nogil=True)
def _flag(samples: np.ndarray, bins: int, rare: np.ndarray, mask: np.ndarray) -> None:
    # Two passes, since the first can run as vector code and the look-up cannot.
    cells = np.empty(len(mask), np.uint16)
    for i in range(len(mask)):
        cells[i] = _bin(samples[3 * i], samples[3 * i + 1], samples[3 * i + 2], bins)
    for i in range(len(mask)):
        mask[i] = rare[cells[i]]


@njit(cache=True, nogil=True)
def _candidates(ranges: np.ndarray, valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each bin, the valid bins that may hold the nearest colour to one of its own."""
    starts, found = np.zeros(len(ranges) + 1, np.int64), []
    at_best = np.empty(len(valid), np.int64)
    for cell in range(len(ranges)):
        surely_within = 3 * 256**2
        for index, other in enumerate(valid):
            least = most = 0
            for channel in range(3):
                low, high = ranges[cell, channel], ranges[cell, channel + 3]
                other_low, other_high = ranges[other, channel], ranges[other, channel + 3]
                least += max(0, other_low - high, low - other_high) ** 2
                most += max(0, other_low - low, high - other_high) ** 2
            at_best[index], surely_within = least, min(surely_within, most)
        for index, other in enumerate(valid):
            if at_best[index] <= surely_within:
                found.append(other)
        starts[cell + 1] = len(found)
    return starts, np.array(found)


@njit(cache=True, nogil=True)
def _nearest(
    colours: np.ndarray, bins: int, ranges: np.ndarray, starts: np.ndarray, candidates: np.ndarray
) -> np.ndarray:
    """The nearest colour inside a valid bin; of two equally near, the one in the lower bin."""
    nearest = np.empty_like(colours)
    last_seen = np.zeros(1 << 12, np.int32)  # by a colour's low bits, since colours recur
    for i in range(len(colours)):
        red, green, blue = colours[i, 0], colours[i, 1], colours[i, 2]
        place = (red & 15) << 8 | (green & 15) << 4 | blue & 15
        j, last_seen[place] = last_seen[place], i
        if j < i and colours[j, 0] == red and colours[j, 1] == green and colours[j, 2] == blue:
            for channel in range(3):
                nearest[i, channel] = nearest[j, channel]
            continue
        cell = _bin(red, green, blue, bins)
        best = 1 << 62
        for slot in range(starts[cell], starts[cell + 1]):
            other, distance = np.uint32(candidates[slot]), 0
            for channel in range(3):
                level = np.int64(colours[i, channel])
                gap = max(0, ranges[other, channel] - level, level - ranges[other, channel + 3])
                distance += gap * gap
            best = min(best, distance << 16 | int(other))
        other = np.uint32(best & 0xFFFF)
        for channel in range(3):
            low, high = ranges[other, channel], ranges[other, channel + 3]
            nearest[i, channel] = min(max(colours[i, channel], low), high)
    return nearest
