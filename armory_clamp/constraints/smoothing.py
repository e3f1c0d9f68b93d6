"""Replacing part of a picture by a smooth field of colour: a linear map, with its adjoint."""

import cv2
import numpy as np
from numba import njit

_REFERENCE_PIXELS = 800 * 600
_NEAR = np.array([0.5, 1, 0.5])
_MOST_FADING = 300  # across a frame, so that the product of the two weights cannot underflow


def scaled(length: float, shape: tuple[int, ...]) -> int:
    """A length that is given for an 800x600 frame, in pixels of a frame of `shape`."""
    return max(1, round(length * (shape[0] * shape[1] / _REFERENCE_PIXELS) ** 0.5))


class SmoothField:
    """Means of the `sources` pixels in square cells, mixed between cells and interpolated.

    With `far`, mixing reaches across the whole frame, so that cells without a source get a colour.
    """

    def __init__(self, sources: np.ndarray, cell: int, far: bool) -> None:
        self.sources, self.cell, self.far = sources, cell, far
        self.cells = [-(-length // cell) for length in sources.shape]

    def of(self, rgb: np.ndarray) -> np.ndarray:
        """HxWx3 uint8. No pixel but the sources has any effect on it."""
        colours = _means(self._mixed(self._sums(rgb)))
        return cv2.resize(colours, self.sources.shape[::-1], interpolation=cv2.INTER_LINEAR)

    def pull_back(self, gradient: np.ndarray, replaced: np.ndarray) -> None:
        """Move an HxWxC gradient from the `replaced` pixels to the sources, rounding aside."""
        at_cells = np.zeros((*self.cells, 3))
        _collect(gradient, replaced, at_cells)
        weights = self._mixed(self._sums(np.zeros((*replaced.shape, 3), np.uint8)))[..., 3:]
        at_sums = self._mixed(at_cells / np.where(weights > 0, weights, np.inf))
        _hand_out(at_sums.clip(-1e30, 1e30), self.sources, self.cell, gradient)

    def _sums(self, rgb: np.ndarray) -> np.ndarray:
        """For each cell, its sources' red, green, blue and number."""
        sums = np.empty((*self.cells, 4))
        rows = rgb.reshape(len(rgb), -1).view()
        rows.flags.writeable = False  # as a file's pixels are, so that one kernel is compiled
        _add_by_cell(rows, self.sources.view(np.uint8), self.cell, sums)
        return sums

    def _mixed(self, cells: np.ndarray) -> np.ndarray:
        if not self.far:
            return cv2.sepFilter2D(cells, -1, _NEAR, _NEAR, borderType=cv2.BORDER_CONSTANT)
        turned = _faded(cells.reshape(len(cells), -1)).reshape(cells.shape).transpose(1, 0, 2)
        mixed = _faded(turned.reshape(len(turned), -1)).reshape(turned.shape)
        return np.ascontiguousarray(mixed.transpose(1, 0, 2))


@njit(cache=True, nogil=True)
def _add_by_cell(rows: np.ndarray, sources: np.ndarray, cell: int, sums: np.ndarray) -> None:
    height, width = sources.shape
    # Down the columns first, which runs as vector code.
    red, green = np.empty(width, np.uint32), np.empty(width, np.uint32)
    blue, count = np.empty(width, np.uint32), np.empty(width, np.uint32)
    for row in range(len(sums)):
        red[:] = green[:] = blue[:] = count[:] = 0
        for y in range(row * cell, min(height, (row + 1) * cell)):
            samples, chosen = rows[y], sources[y]
            for x in range(width):
                weight = np.uint32(chosen[x])
                red[x] += np.uint32(weight * samples[3 * x])
                green[x] += np.uint32(weight * samples[3 * x + 1])
                blue[x] += np.uint32(weight * samples[3 * x + 2])
                count[x] += weight
        for column in range(sums.shape[1]):
            reds = greens = blues = counts = 0
            for x in range(np.uint64(column * cell), np.uint64(min(width, (column + 1) * cell))):
                reds, greens = reds + red[x], greens + green[x]
                blues, counts = blues + blue[x], counts + count[x]
            out = sums[row, column]
            out[0], out[1], out[2], out[3] = reds, greens, blues, counts


@njit(cache=True, nogil=True)
def _faded(rows: np.ndarray) -> np.ndarray:
    """Each row plus all the others, weighted by exp(-distance)."""
    fade = np.exp(-min(1.0, _MOST_FADING / len(rows)))
    total, below = rows.copy(), np.zeros(rows.shape[1])
    for y in range(1, len(rows)):
        for x in range(rows.shape[1]):
            total[y, x] += fade * total[y - 1, x]
    for y in range(len(rows) - 2, -1, -1):
        for x in range(rows.shape[1]):
            below[x] = fade * (below[x] + rows[y + 1, x])
            total[y, x] += below[x]
    return total


@njit(cache=True, nogil=True, error_model="numpy")
def _means(sums: np.ndarray) -> np.ndarray:
    means = np.empty((*sums.shape[:2], 3), np.uint8)
    for y in range(sums.shape[0]):
        for x in range(sums.shape[1]):
            weight = max(sums[y, x, 3], 1e-300)
            for channel in range(3):
                means[y, x, channel] = np.rint(sums[y, x, channel] / weight)
    return means


@njit(cache=True, nogil=True)
def _collect(gradient: np.ndarray, replaced: np.ndarray, cells: np.ndarray) -> None:
    """The adjoint of OpenCV's linear resizing. It leaves zeros in place of what it collects."""
    height, width = replaced.shape
    for y in range(height):
        top, bottom, down = _between(y, height, cells.shape[0])
        for x in range(width):
            if replaced[y, x] and (gradient[y, x, 0] or gradient[y, x, 1] or gradient[y, x, 2]):
                left, right, across = _between(x, width, cells.shape[1])
                for channel in range(3):
                    value, gradient[y, x, channel] = gradient[y, x, channel], 0
                    for row, part in ((top, value * (1 - down)), (bottom, value * down)):
                        cells[row, left, channel] += part * (1 - across)
                        cells[row, right, channel] += part * across


@njit(cache=True, nogil=True)
def _between(pixel: int, pixels: int, cells: int) -> tuple[int, int, float]:
    """The two cells that a pixel is interpolated from, and the second one's share."""
    at = max((pixel + 0.5) * cells / pixels - 0.5, 0.0)
    return int(at), min(int(at) + 1, cells - 1), at - int(at)


@njit(cache=True, nogil=True)
def _hand_out(cells: np.ndarray, sources: np.ndarray, cell: int, gradient: np.ndarray) -> None:
    height, width = sources.shape
    for row in range(cells.shape[0]):
        for column in range(cells.shape[1]):
            if cells[row, column, 0] or cells[row, column, 1] or cells[row, column, 2]:
                for y in range(row * cell, min(height, (row + 1) * cell)):
                    for x in range(column * cell, min(width, (column + 1) * cell)):
                        for channel in range(3):
                            gradient[y, x, channel] += sources[y, x] * cells[row, column, channel]
