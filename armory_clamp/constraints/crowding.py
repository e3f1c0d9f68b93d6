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
        """The same boxes in a frame of `shape`, with the scores that it leaves them."""
        return self.limited(found, self.masses(found, shape))

    def masses(self, found: Detections, shape: tuple[int, ...]) -> np.ndarray:
        """For each box in a frame of `shape`, the greatest mass of a square that holds it."""
        cell, size = scaled(self.side, shape) / _CELLS, np.array(shape[:2])
        centres = np.nan_to_num(found.boxes[:, 1::-1] + found.boxes[:, :1:-1]) / 2
        places = tuple((centres.clip(0, size) // cell).astype(int).T)
        grid = np.zeros((size // cell).astype(int) + 1)
        np.add.at(grid, places, np.nan_to_num(found.scores).clip(0, 1) ** 2)
        # A square that is not on the grid touches one more cell.
        window = (_CELLS + 1,) * 2
        sums = cv2.boxFilter(grid, -1, window, normalize=False, borderType=cv2.BORDER_CONSTANT)
        return cv2.dilate(sums, np.ones(window, np.uint8))[places]

    def limited(self, found: Detections, masses: np.ndarray) -> Detections:
        """`limit_in`, given the `masses`."""
        shares = self.limit / np.maximum(masses, self.limit)
        return replace(found, scores=(found.scores * shares).astype(np.float32))
