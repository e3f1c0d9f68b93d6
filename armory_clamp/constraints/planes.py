"""Where depth steps, and where it lies in a plane."""

from dataclasses import dataclass

import cv2
import numpy as np
from numba import njit

from armory_clamp.depth import FAR_METRES, INVERSE_METRES, Depth

_CLEARLY = 0.35  # metres: more than a kerb


def despeckled(depth: Depth) -> np.ndarray:
    """Log depth without isolated holes and outliers."""
    return cv2.medianBlur(depth.log_grey(), 3)


def standing_out(metres: np.ndarray, width: int) -> np.ndarray:
    """HxW bool: what is narrower than `width` pixels, and clearly in front of what is around it."""
    metres = cv2.medianBlur(np.where(metres > 0, metres, FAR_METRES).astype(np.float32), 3)
    gaps = cv2.morphologyEx(metres, cv2.MORPH_BLACKHAT, np.ones((width | 1,) * 2, np.uint8))
    noise = np.quantile(gaps[::3, ::3], 0.2)  # on the smoothest part, since trees are full of gaps
    return gaps > _CLEARLY + 2.5 * noise


def steps(levels: np.ndarray) -> np.ndarray:
    """The spread of the levels in each 2x2 neighbourhood."""
    return cv2.morphologyEx(levels, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8))


@dataclass(frozen=True, eq=False)
class Planes:
    """For each cell of a grid, the plane that best fits the window of cells around it.

    residual: the root mean square misfit, as a share of the distance.
    area: the cell's area on that plane, in square metres.
    upright: whether it stands, as a wall does, rather than lies.
    """

    residual: np.ndarray
    area: np.ndarray
    upright: np.ndarray

    @classmethod
    def fit(cls, levels: np.ndarray, cell: int, window: int, focal: float) -> Planes:
        """`levels` must hold whole cells. On a plane, inverse depth is affine in x and y."""
        first, second = _cell_moments(levels, cell, INVERSE_METRES)
        offsets = np.arange(window, dtype=np.float32) - window // 2
        even, odd = np.full(window, 1 / window, np.float32), offsets / (offsets**2).sum()

        def filtered(values: np.ndarray, across: np.ndarray, down: np.ndarray) -> np.ndarray:
            return cv2.sepFilter2D(values, -1, across, down, borderType=cv2.BORDER_REPLICATE)

        slopes = filtered(first, odd, even), filtered(first, even, odd)
        means = filtered(first, even, even), filtered(second, even, even)
        spread = np.float32(window**2 / 12)
        return cls(*_planes(*means, *slopes, spread, np.float32(focal / cell)))


@njit(cache=True, nogil=True)
def _cell_moments(levels: np.ndarray, cell: int, table: np.ndarray) -> np.ndarray:
    """Each cell's mean of its levels' values in `table`, and of their squares."""
    height, width = levels.shape
    moments = np.empty((2, height // cell, width // cell), np.float32)
    values, scale = np.empty(width, np.float32), np.float32(1 / cell**2)
    first, second = np.empty(width, np.float32), np.empty(width, np.float32)
    for row in range(height // cell):
        first[:] = second[:] = 0
        for line in levels[row * cell : (row + 1) * cell]:
            for x in range(width):
                values[x] = table[line[x]]
            for x in range(width):
                first[x] += values[x]
                second[x] += values[x] * values[x]
        for column in range(width // cell):
            total = squares = np.float32(0)
            for x in range(np.uint64(column * cell), np.uint64((column + 1) * cell)):
                total, squares = total + first[x], squares + second[x]
            moments[0, row, column], moments[1, row, column] = total * scale, squares * scale
    return moments


@njit(cache=True, nogil=True, error_model="numpy")
def _planes(
    mean: np.ndarray,
    mean_square: np.ndarray,
    across: np.ndarray,
    down: np.ndarray,
    spread: np.float32,
    focal: np.float32,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From inverse depth and its slopes. `spread`, the variance of x, and `focal` are in cells."""
    residual, area, one = np.empty_like(mean), np.empty_like(mean), np.float32(1)
    upright = np.empty(mean.shape, np.bool_)
    for y in range(mean.shape[0]):
        for x in range(mean.shape[1]):
            inverse, rise = mean[y, x], down[y, x] * down[y, x]
            slope, per_metre = across[y, x] * across[y, x] + rise, focal / inverse
            unexplained = mean_square[y, x] - inverse * inverse - slope * spread
            residual[y, x] = np.sqrt(max(unexplained, np.float32(0))) / inverse
            slant = np.sqrt(one + slope * per_metre * per_metre)
            area[y, x] = slant / (focal * inverse * focal * inverse)
            upright[y, x] = rise * per_metre * per_metre < one
    return residual, area, upright
