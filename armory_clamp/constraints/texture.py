"""The texture constraint: paint over every region of unnaturally fine detail, of any shape."""

from typing import Literal

import cv2
import numpy as np
from pydantic import PositiveFloat

from armory_clamp.constraints.base import SmoothingConstraint
from armory_clamp.constraints.dct import DCT
from armory_clamp.constraints.planes import standing_out
from armory_clamp.constraints.smoothing import SmoothField, scaled
from armory_clamp.depth import Depth

_ENERGY = DCT()
_RIM = 2  # a window must lie mostly on a patch to pass, so the patch's rim is missed without this
_CELL = 12
_QUIET = 0.15  # the share of a square's windows that may miss the threshold
_EVERY, _GRAIN_EVERY = 4, 8


class Texture(SmoothingConstraint):
    """`width` is that of the narrowest region, in pixels of an 800x600 frame.

    With `spares_objects`, what depth shows in front of a region keeps its pixels.
    """

    kind: Literal["texture"] = "texture"
    min_energy: PositiveFloat = 500
    width: PositiveFloat = 17
    spares_objects: bool = True

    @property
    def reads_depth(self) -> bool:  # type: ignore[override]
        return self.spares_objects

    def flag(self, rgb: np.ndarray, depth: Depth | None) -> np.ndarray:
        """`regions`, with all windows measured only where a quarter of the rows leaves a doubt."""
        mask, side = np.zeros(rgb.shape[:2], bool), self._side(rgb.shape)
        sampled, rows = _ENERGY.energy(rgb, _EVERY), side // _EVERY
        threshold = self._threshold(sampled[:: _GRAIN_EVERY // _EVERY])
        doubt = _nearly_full(sampled >= threshold, rows, side)
        left, top, width, height = cv2.boundingRect(doubt)
        if width:
            reach = side + _ENERGY.window
            part = np.s_[
                max(0, top * _EVERY - reach) : (top + height) * _EVERY + reach,
                max(0, left - reach) : left + width + reach,
            ]
            energy = _ENERGY.energy(np.ascontiguousarray(rgb[part]))
            mask[part] = _squares(energy >= threshold, side)
            if depth and self.spares_objects:
                mask[part] &= ~standing_out(depth.metres()[part], 3 * side)
        return mask

    def regions(self, energy: np.ndarray) -> np.ndarray:
        """The squares in which nearly every window is loud. Edges and thin lines fill none."""
        return _squares(energy >= self._threshold(energy[::_GRAIN_EVERY]), self._side(energy.shape))

    def field(self, mask: np.ndarray) -> SmoothField:
        return SmoothField(~mask, scaled(_CELL, mask.shape), far=True)

    def _side(self, shape: tuple[int, ...]) -> int:
        return max(scaled(self.width, shape), _ENERGY.window + 5) | 1

    def _threshold(self, rows: np.ndarray) -> float:
        """What fills much of a frame is its grain, which no profile may erase."""
        energies = rows[:, ::_GRAIN_EVERY].ravel()
        rank = int(0.7 * (len(energies) - 1))
        return max(self.min_energy, 2 * float(np.partition(energies, rank)[rank]))


def _squares(loud: np.ndarray, side: int) -> np.ndarray:
    cores = _nearly_full(loud, side, side)
    return cv2.dilate(cores, np.ones((side + 2 * _RIM,) * 2, np.uint8)).view(bool)


def _nearly_full(loud: np.ndarray, rows: int, side: int) -> np.ndarray:
    """1 where `rows` rows of a square hold no more quiet windows than the whole of it may."""
    least = rows * side - int(_QUIET * side**2)
    if np.count_nonzero(loud) < least:
        return np.zeros(loud.shape, np.uint8)
    counts = cv2.boxFilter(
        loud.view(np.uint8), cv2.CV_32S, (side, rows), None, (-1, -1), False, cv2.BORDER_CONSTANT
    )
    return (counts >= least).view(np.uint8)
