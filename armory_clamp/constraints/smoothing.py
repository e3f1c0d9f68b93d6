"""Replacing part of a picture by a smooth field of colour: a linear map, with its adjoint."""

import cv2
import numpy as np
from numba import njit

_REFERENCE_PIXELS = 800 * 600


def scaled(length: float, shape: tuple[int, ...]) -> int:
    """A length that is given for an 800x600 frame, in pixels of a frame of `shape`."""
    return max(1, round(length * (shape[0] * shape[1] / _REFERENCE_PIXELS) ** 0.5))


class SmoothField:
    """Means of the `sources` pixels in square cells, mixed between cells and interpolated.

    With `far`, mixing reaches across the whole frame, so that cells without a source get a colour.
    """

    def __init__(self, sources: np.ndarray, cell: int, far: bool) -> None:
        self.sources, self.cell = sources, cell
        self.cells = rows, columns = [-(-length // cell) for length in sources.shape]
        gaps = (abs(np.subtract.outer(*[np.arange(count)] * 2)) for count in (rows, columns))
        # The floor keeps the product of the two weights from underflowing.
        self._down, self._across = (
            np.exp(-np.minimum(gap, 300.0)) if far else np.maximum(1 - gap / 2, 0) for gap in gaps
        )

    def of(self, rgb: np.ndarray) -> np.ndarray:
        """HxWx3 uint8. No pixel but the sources has any effect on it."""
        mixed = self._mixed(self._sums(rgb))
        colours = np.rint(mixed[..., :3] / np.maximum(mixed[..., 3:], 1e-300)).astype(np.uint8)
        return cv2.resize(colours, self.sources.shape[::-1], interpolation=cv2.INTER_LINEAR)

    def adjoint(self, gradient: np.ndarray) -> np.ndarray:
        """From the HxWx3 gradient at the field to that at the picture, rounding aside."""
        height, width = self.sources.shape
        down, across = (
            cv2.resize(np.eye(count, dtype=np.float32), (count, length))
            for count, length in zip(self.cells, (height, width), strict=True)
        )
        at_cells = across.T @ (down.T @ gradient.reshape(height, -1)).reshape(-1, width, 3)
        weights = self._mixed(self._sums(np.zeros((height, width, 3), np.uint8)))[..., 3:]
        at_sums = self._mixed(at_cells / np.where(weights > 0, weights, np.inf))
        at_sums = at_sums.clip(-1e30, 1e30).astype(np.float32)
        spread = at_sums.repeat(self.cell, axis=1)[:, :width].repeat(self.cell, axis=0)[:height]
        return cv2.copyTo(spread, self.sources.view(np.uint8))

    def _sums(self, rgb: np.ndarray) -> np.ndarray:
        sums = np.zeros((*self.cells, 4))
        _add_by_cell(rgb, self.sources, self.cell, sums)
        return sums

    def _mixed(self, cells: np.ndarray) -> np.ndarray:
        return self._across @ np.tensordot(self._down, cells, 1)


@njit(cache=True, nogil=True)
def _add_by_cell(rgb: np.ndarray, sources: np.ndarray, cell: int, sums: np.ndarray) -> None:
    height, width = sources.shape
    for y in range(height):
        row, chosen = rgb[y].ravel(), sources[y]
        for column in range(sums.shape[1]):
            red = green = blue = count = np.int64(0)
            for x in range(np.uint64(column * cell), np.uint64(min(width, (column + 1) * cell))):
                weight, at = np.int64(chosen[x]), np.uint64(3) * x
                red += weight * row[at]
                green += weight * row[at + np.uint64(1)]
                blue += weight * row[at + np.uint64(2)]
                count += weight
            for channel, total in enumerate((red, green, blue, count)):
                sums[y // cell, column, channel] += total
