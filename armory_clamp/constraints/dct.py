"""The DCT constraint (paper §4.2): black out a rectangle of fine detail on smooth depth."""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Literal, Self

import cv2
import numpy as np
from numba import njit
from pydantic import Field, NonNegativeFloat, model_validator

from armory_clamp._support.threads import in_bands
from armory_clamp.constraints.base import Constraint
from armory_clamp.depth import Depth

Share = Annotated[float, Field(ge=0, le=1)]


class DCT(Constraint):
    kind: Literal["dct"] = "dct"
    window: int = Field(default=8, ge=2, le=32)
    median: int = Field(default=17, ge=1, le=255)
    thresholds: tuple[Share, ...] = Field(default=(64 / 255, 32 / 255, 16 / 255), min_length=1)
    search_area: NonNegativeFloat = 500
    min_fill: Share = 0.7
    min_energy: NonNegativeFloat = 300
    min_area: NonNegativeFloat = 3000
    canny_low: NonNegativeFloat = 100
    canny_high: NonNegativeFloat = 200

    @model_validator(mode="after")
    def _median_has_a_middle(self) -> Self:
        if self.median % 2 == 0:
            raise ValueError(f"median must be odd, not {self.median}")
        return self

    @property
    def splitting_gap(self) -> int:
        """The narrowest plain stripe that holds enough whole windows to outvote the median."""
        return self.window + self.median // 2

    def flag(self, rgb: np.ndarray, depth: Depth | None) -> np.ndarray:
        mask = np.zeros(rgb.shape[:2], bool)
        energy = self.energy(rgb)
        if depth is not None and self._holds_enough(energy):
            edges = cv2.Canny(depth.log_grey(), self.canny_low, self.canny_high)
            _veto(energy, cv2.dilate(edges, np.ones((self.window, self.window), np.uint8)))
        if self._holds_enough(energy) and (contour := self._largest_contour(energy)) is not None:
            left, top, width, height = cv2.boundingRect(contour)
            rectangle = np.s_[top : top + height, left : left + width]
            mask[rectangle] = (
                cv2.contourArea(contour) >= max(self.min_area, self.min_fill * width * height)
                and energy[rectangle].mean(dtype=np.float64) >= self.min_energy
            )
        return mask

    def energy(self, rgb: np.ndarray, every: int = 1) -> np.ndarray:
        """HxW float32: each window's energy at its centre, and 0 where no window fits.

        With `every`, only its rows `[::every]`.
        """
        energy = np.zeros((-(-len(rgb) // every), rgb.shape[1]), np.float32)
        if min(rgb.shape[:2]) >= self.window:
            kernel, rows = _energy_kernel(self.window), rgb.reshape(len(rgb), -1)
            in_bands(
                lambda band: kernel(rows[band], band.start, every, energy),
                rgb.shape[:2],
                self.window - 1,
            )
        return energy

    def _holds_enough(self, energy: np.ndarray) -> bool:
        """A cheap, sure test that spares most clean frames the search.

        A flagged rectangle exceeds half of `min_energy` by that half again, on average.
        """
        half = self.min_energy / 2
        return _excess(energy, np.float32(half)) >= 0.99 * half * self.min_area

    def _largest_contour(self, energy: np.ndarray) -> np.ndarray | None:
        peak = float(energy.max())
        if peak < _ROUNDING_NOISE:
            return None
        for threshold in sorted(self.thresholds, reverse=True):
            # The median exceeds a threshold exactly where most of its window does.
            votes = cv2.boxFilter(
                (energy > threshold * peak).view(np.uint8),
                cv2.CV_16U,
                (self.median, self.median),
                normalize=False,
                borderType=cv2.BORDER_REPLICATE,
            )
            majority = (votes > self.median**2 // 2).view(np.uint8)
            contours, _ = cv2.findContours(majority, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
            largest = max(contours, key=cv2.contourArea, default=None)
            if largest is not None and cv2.contourArea(largest) >= self.search_area:
                return largest
        return None


_STRIP = 200  # windows per pass, so that the passes stay in the first-level cache
_ROUNDING_NOISE = 0.01  # float32 gives flat colour an energy of up to this, not 0


@njit(cache=True, nogil=True, fastmath=True)
def _excess(energy: np.ndarray, level: np.float32) -> float:
    total = 0.0
    for y in range(energy.shape[0]):
        in_row = np.float32(0)
        for x in range(energy.shape[1]):
            in_row += max(energy[y, x] - level, np.float32(0))
        total += float(in_row)
    return total


@njit(cache=True, nogil=True)
def _veto(energy: np.ndarray, near_edge: np.ndarray) -> None:
    for y in range(energy.shape[0]):
        for x in range(energy.shape[1]):
            energy[y, x] *= np.float32(near_edge[y, x] == 0)


def high_cosines(size: int) -> np.ndarray:
    """The upper half of the orthonormal DCT-II's basis, a row for each frequency."""
    angles = np.pi * np.outer(np.arange(size // 2, size), np.arange(size) + 0.5) / size
    return (np.sqrt(2 / size) * np.cos(angles)).astype(np.float32)


@cache
def _energy_kernel(size: int) -> Callable[[np.ndarray, int, int, np.ndarray], None]:
    """Compile for one window size, so that the loops over a window unroll into vector code."""
    frequencies = np.arange(size // 2, size)
    basis = high_cosines(size)
    # The last `size` rows lie in a ring; these are the cosines in its order, for each newest row.
    rotated = np.stack([np.roll(basis, slot + 1, axis=1) for slot in range(size)])
    # Each cosine is even or odd about the window's middle, which halves the multiplications.
    mirror = np.where(frequencies % 2, -1, 1).astype(np.float32)
    pairs, count, centre = (size + 1) // 2, len(frequencies), size // 2
    if size % 2:
        basis[:, centre] /= 2  # the middle sample is its own mirror image

    @njit(cache=True, nogil=True, fastmath=True)
    def kernel(rows: np.ndarray, top: int, every: int, energy: np.ndarray) -> None:
        recent = np.empty((size, 3 * (_STRIP + size)), np.float32)
        line, total = np.empty(recent.shape[1], np.float32), np.empty(3 * _STRIP, np.float32)
        for start in range(0, energy.shape[1] - size + 1, _STRIP):
            windows = min(_STRIP, energy.shape[1] - size + 1 - start)
            samples = 3 * (windows + size - 1)
            for y in range(len(rows)):
                row, slot = rows[y, 3 * start :], y % size
                for x in range(samples):
                    recent[slot, x] = row[x]
                middle = top + y - size + 1 + centre
                if y < size - 1 or middle % every:
                    continue
                total[:] = 0
                for v in range(count):
                    weights = rotated[slot, v]
                    for x in range(samples):
                        sample = np.float32(0)
                        for i in range(size):
                            sample += weights[i] * recent[i, x]
                        line[x] = sample
                    for x in range(3 * windows):
                        magnitude = total[x]
                        for u in range(count):
                            coefficient = np.float32(0)
                            for i in range(pairs):
                                left, right = line[x + 3 * i], line[x + 3 * (size - 1 - i)]
                                coefficient += basis[u, i] * (left + mirror[u] * right)
                            magnitude += abs(coefficient)
                        total[x] = magnitude
                out = energy[middle // every, centre + start :]
                for x in range(windows):
                    out[x] = total[3 * x] + total[3 * x + 1] + total[3 * x + 2]

    return kernel
