"""The texture constraint: paint over every region of unnaturally fine detail, of any shape."""

from typing import Literal

import cv2
import numpy as np
from pydantic import PositiveFloat

from armory_clamp.constraints.base import SmoothingConstraint
from armory_clamp.constraints.dct import DCT
from armory_clamp.constraints.smoothing import SmoothField, scaled
from armory_clamp.depth import Depth

_ENERGY = DCT()
_RIM = 2  # a window must lie mostly on a patch to pass, so the patch's rim is missed without this
_CELL = 12


class Texture(SmoothingConstraint):
    """`width` is that of the narrowest region, in pixels of an 800x600 frame."""

    kind: Literal["texture"] = "texture"
    min_energy: PositiveFloat = 500
    width: PositiveFloat = 17

    def flag(self, rgb: np.ndarray, depth: Depth | None) -> np.ndarray:
        return self.regions(_ENERGY.energy(rgb))

    def regions(self, energy: np.ndarray) -> np.ndarray:
        """The squares in which nearly every window is loud. Edges and thin lines fill none."""
        side = max(scaled(self.width, energy.shape), _ENERGY.window + 5) | 1
        # What fills much of a frame is its grain, which a profile from elsewhere must not erase.
        grain = 2 * np.quantile(energy[::8, ::8], 0.7)
        loud = (energy >= max(self.min_energy, grain)).view(np.uint8)
        if cv2.countNonZero(loud) < side**2 // 2:
            return np.zeros(energy.shape, bool)
        cores = cv2.boxFilter(loud * np.uint8(255), -1, (side, side)) >= 0.85 * 255
        square = np.ones((side + 2 * _RIM,) * 2, np.uint8)
        return cv2.dilate(cores.view(np.uint8), square).view(bool)

    def field(self, mask: np.ndarray) -> SmoothField:
        return SmoothField(~mask, scaled(_CELL, mask.shape), far=True)
