"""The crowding constraint: a bound on what one patch-sized square may add to the detections."""

from dataclasses import replace
from typing import ClassVar, Literal

import cv2
import numpy as np
from pydantic import PositiveFloat

from armory_clamp.constraints.base import BoxConstraint
from armory_clamp.constraints.smoothing import scaled
from armory_clamp.frame import Detections

_CELLS = 8  # to a square's side
_ROUNDING = 1 + 1e-9


class Crowding(BoxConstraint):
    """It changes no pixel. Where a square's mass passes `limit`, its scores are scaled to fit.

    The mass is the sum of the squared scores of the boxes, of any class, whose centres it holds.
    `side` is in pixels of an 800x600 frame.
    """

    kind: Literal["crowding"] = "crowding"
    reads_depth: ClassVar[bool] = False
    limit: PositiveFloat = 8
    side: PositiveFloat = 110

    def limit_in(self, found: Detections, shape: tuple[int, ...]) -> Detections:
        """The same boxes in a frame of `shape`, with the scores that it leaves them.

        The heaviest square goes first. A flood then weighs little in the squares that overlap it,
        so the objects there keep their scores.
        """
        cell, size = scaled(self.side, shape) / _CELLS, np.array(shape[:2])
        centres = np.nan_to_num(found.boxes[:, 1::-1] + found.boxes[:, :1:-1]) / 2
        cells, grid = (centres.clip(0, size) // cell).astype(int), (size // cell).astype(int) + 1
        squared, shares = np.nan_to_num(found.scores).clip(0, 1) ** 2, np.ones(len(found))
        while True:
            mass, centre = _heaviest_square(cells, squared * shares**2, grid)
            if mass <= self.limit * _ROUNDING:
                return replace(found, scores=(found.scores * shares).astype(np.float32))
            shares[(abs(cells - centre) <= _CELLS // 2).all(axis=1)] *= self.limit / mass


def _heaviest_square(
    cells: np.ndarray, weights: np.ndarray, grid: np.ndarray
) -> tuple[float, tuple[int, ...]]:
    """Its mass and its middle cell, for `weights` in Nx2 `cells` of a grid of this shape."""
    sums = np.zeros(grid)
    np.add.at(sums, tuple(cells.T), weights)
    # A square that is not on the grid touches one more cell.
    window = (_CELLS + 1,) * 2
    sums = cv2.boxFilter(sums, -1, window, normalize=False, borderType=cv2.BORDER_CONSTANT)
    return float(sums.max()), divmod(int(sums.argmax()), grid[1])
