"""The DCT constraint (paper §4.2): black out a rectangle of fine detail on smooth depth."""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Literal, Self

import cv2
import numpy as np
from numba import njit
from pydantic import Field, NonNegativeFloat, model_validator

from armory_clamp.constraints.base import Constraint
from armory_clamp.depth import Depth

Share = Annotated[float, Field(ge=0, le=1)]


class DCT(Constraint):
    kind: Literal["dct"] = "dct"
    window: int = Field(8, ge=2, le=32)
    median: int = Field(17, ge=1, le=255)
    thresholds: tuple[Share, ...] = Field((64 / 255, 32 / 255, 16 / 255), min_length=1)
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
        # A flagged rectangle holds at least this much energy above half of `min_energy`. Few
        # clean frames do in all, and for the others the search below can be skipped.
        half = self.min_energy / 2
        if _excess(energy, np.float32(half)) < 0.99 * half * self.min_area:
            return mask
        if depth is not None:
            edges = cv2.Canny(depth.log_grey(), self.canny_low, self.canny_high)
            near_edges = cv2.dilate(edges, np.ones((self.window, self.window), np.uint8))
            cv2.subtract(energy, energy, energy, near_edges)
        if (contour := self._largest_contour(energy)) is not None:
            left, top, width, height = cv2.boundingRect(contour)
            rectangle = np.s_[top : top + height, left : left + width]
            mask[rectangle] = (
                cv2.contourArea(contour) >= max(self.min_area, self.min_fill * width * height)
                and energy[rectangle].mean(dtype=np.float64) >= self.min_energy
            )
        return mask

    def energy(self, rgb: np.ndarray) -> np.ndarray:
        """HxW float32: each window's energy at its centre, and 0 where no window fits."""
        energy = np.zeros(rgb.shape[:2], np.float32)
        if min(energy.shape) >= self.window:
            _energy_kernel(self.window)(rgb.reshape(len(rgb), -1), energy)
        return energy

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


_ROUNDING_NOISE = 0.01  # float32 gives flat colour an energy of up to this, not 0


@njit(cache=True, nogil=True, fastmath=True)
def _excess(energy: np.ndarray, level: np.float32) -> float:
    total = 0.0
    for y in range(energy.shape[0]):
        in_row = np.float32(0)
        for x in range(energy.shape[1]):
            in_row += max(energy[y, x] - level, np.float32(0))
        total += in_row
    return total


@cache
def _energy_kernel(size: int) -> Callable[[np.ndarray, np.ndarray], None]:
    """Compile for one window size, so that the loops over a window unroll into vector code."""
    frequencies = np.arange(size // 2, size)
    angles = np.pi * np.outer(frequencies, np.arange(size) + 0.5) / size
    basis = (np.sqrt(2 / size) * np.cos(angles)).astype(np.float32)
    # Each cosine is even or odd about the window's middle, which halves the multiplications.
    mirror = np.where(frequencies % 2, -1, 1).astype(np.float32)
    pairs, count, centre = (size + 1) // 2, len(frequencies), size // 2
    if size % 2:
        basis[:, centre] /= 2  # the middle sample is its own mirror image

    @njit(cache=True, nogil=True, fastmath=True)
    def kernel(rows: np.ndarray, energy: np.ndarray) -> None:
        length = rows.shape[1]  # three samples per pixel
        lanes = length - 3 * (size - 1)
        vertical = np.empty(length, np.float32)
        total = np.empty(lanes, np.float32)
        recent = np.empty((2 * size, length), np.float32)
        for y in range(rows.shape[0]):
            # Stored twice, so that the last `size` rows always lie together.
            slot = y % size
            for x in range(length):
                recent[slot, x] = recent[slot + size, x] = rows[y, x]
            if y < size - 1:
                continue
            block = recent[slot + 1 : slot + 1 + size]
            total[:] = 0
            for v in range(count):
                for x in range(length):
                    sample = np.float32(0)
                    for i in range(pairs):
                        sample += basis[v, i] * (block[i, x] + mirror[v] * block[size - 1 - i, x])
                    vertical[x] = sample
                for x in range(lanes):
                    magnitude = total[x]
                    for u in range(count):
                        coefficient = np.float32(0)
                        for i in range(pairs):
                            left, right = vertical[x + 3 * i], vertical[x + 3 * (size - 1 - i)]
                            coefficient += basis[u, i] * (left + mirror[u] * right)
                        magnitude += abs(coefficient)
                    total[x] = magnitude
            out = energy[y - size + 1 + centre, centre:]
            for x in range(lanes // 3):
                out[x] = total[3 * x] + total[3 * x + 1] + total[3 * x + 2]

    return kernel
