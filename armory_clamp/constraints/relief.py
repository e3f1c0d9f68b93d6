"""Where depth steps, and where it lies in a plane."""

from dataclasses import dataclass

import cv2
import numpy as np

from armory_clamp.depth import Depth

_INVERSE_METRES = 1 / Depth(np.arange(256, dtype=np.uint8)[None], "log").metres()


def known(levels: np.ndarray) -> np.ndarray:
    """Log depth's two ends also stand for holes, the sky and what is too near to measure."""
    return (levels > 0) & (levels < 255)


def despeckled(depth: Depth) -> np.ndarray:
    """Log depth without isolated holes and outliers."""
    return cv2.medianBlur(np.ascontiguousarray(depth.log_grey()), 3)


def steps(levels: np.ndarray, shape: tuple[int, int] = (2, 2)) -> np.ndarray:
    """The spread of the levels in each neighbourhood of `shape`."""
    return cv2.morphologyEx(levels, cv2.MORPH_GRADIENT, np.ones(shape, np.uint8))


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
    def fit(cls, levels: np.ndarray, cell: int, window: int, focal: float) -> "Planes":
        """`levels` must hold whole cells. On a plane, inverse depth is affine in x and y."""
        grid = levels.shape[1] // cell, levels.shape[0] // cell
        first, second = (
            cv2.resize(cv2.LUT(levels, table), grid, interpolation=cv2.INTER_AREA)
            for table in (_INVERSE_METRES, _INVERSE_METRES**2)
        )
        offsets = np.arange(window, dtype=np.float32) - window // 2
        even, odd = np.full(window, 1 / window, np.float32), offsets / (offsets**2).sum()

        def filtered(values: np.ndarray, across: np.ndarray, down: np.ndarray) -> np.ndarray:
            return cv2.sepFilter2D(values, -1, across, down, borderType=cv2.BORDER_REPLICATE)

        mean = filtered(first, even, even)
        across, down = filtered(first, odd, even) ** 2, filtered(first, even, odd) ** 2
        unexplained = filtered(second, even, even) - mean**2 - (across + down) * window**2 / 12
        per_metre = (focal / cell / mean) ** 2
        area = np.sqrt(1 + (across + down) * per_metre) * (cell / focal / mean) ** 2
        return cls(np.sqrt(unexplained.clip(0)) / mean, area, down * per_metre < 1)
