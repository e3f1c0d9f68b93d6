"""The surface constraint: road and walls hold no objects, so their texture need not be seen."""

from typing import Literal

import cv2
import numpy as np
from numba import njit
from pydantic import Field, NonNegativeFloat, PositiveFloat

from armory_clamp.constraints.base import SmoothingConstraint
from armory_clamp.constraints.planes import Planes, despeckled, standing_out, steps
from armory_clamp.constraints.smoothing import SmoothField, scaled
from armory_clamp.depth import Depth, known
from armory_clamp.ground import view_of

_CELL = 4
_WINDOW = 7  # cells
_WIDEST_OBJECT = 5.0  # metres


class Surface(SmoothingConstraint):
    """Its mask depends on depth alone. Lengths are pixels of an 800x600 frame.

    `focal` is the focal length that is assumed for depth whose own is unknown.
    """

    kind: Literal["surface"] = "surface"
    strict: bool = False
    cell: PositiveFloat = 6
    tolerance: PositiveFloat = 0.02
    step: int = Field(default=3, ge=1, le=255)
    min_area: NonNegativeFloat = 3
    margin: int = Field(default=2, ge=0, le=3)
    focal: PositiveFloat = 800

    def flag(self, rgb: np.ndarray, depth: Depth | None) -> np.ndarray:
        height, width = rgb.shape[:2]
        if depth is None:
            return np.zeros((height, width), bool)
        lying, upright = self.parts(despeckled(depth), depth.focal)
        cell = scaled(_CELL, rgb.shape)
        cells = cv2.resize(lying | upright, None, None, cell, 1, cv2.INTER_NEAREST_EXACT)
        pixels = cells.repeat(cell, axis=0)[:height, :width]
        mask, raised = pixels.view(bool) & known(depth.log_grey()), self.seen_from_above(depth)
        return mask if raised is None else mask & ~raised

    def parts(
        self, levels: np.ndarray, focal: float | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Grids of cells, 1 on surfaces: those that lie, as a road does, and those that stand."""
        levels, planes, cell = self.measure(levels, focal)
        faults = ((steps(levels) > self.step) | ~known(levels)).view(np.uint8)
        broken = cv2.dilate(faults, _square(cell), anchor=(0, 0))[::cell, ::cell]
        flat = (planes.residual <= self.tolerance) & (cv2.dilate(broken, _square(_WINDOW)) == 0)
        # A car's door is flat too, but small once it is taken apart from the road under it.
        lying, upright = (
            cv2.dilate(self._large(flat & side, planes), _square(_WINDOW - 2 * self.margin))
            for side in (~planes.upright, planes.upright)
        )
        return lying, upright

    def measure(
        self, levels: np.ndarray, focal: float | None = None
    ) -> tuple[np.ndarray, Planes, int]:
        """Log depth padded to whole cells, the planes that fit it, and the cells' side.

        `focal` is the focal length in pixels of `levels`, if it is known.
        """
        cell, focal = scaled(_CELL, levels.shape), focal or scaled(self.focal, levels.shape)
        rows, columns = (-length % cell for length in levels.shape)
        levels = cv2.copyMakeBorder(levels, 0, rows, 0, columns, cv2.BORDER_REPLICATE)
        return levels, Planes.fit(levels, cell, _WINDOW, focal), cell

    def field(self, mask: np.ndarray) -> SmoothField:
        cell = scaled(self.cell, mask.shape)
        return SmoothField(~mask if self.strict else mask, cell, far=self.strict)

    def seen_from_above(self, depth: Depth) -> np.ndarray | None:
        """HxW bool: what stands on the ground, with a margin. None unless the view is overhead.

        From there an object is only a level or two high, so this needs full precision.
        """
        if view_of(depth.log_grey()) != "overhead":
            return None
        metres = depth.metres()
        focal = depth.focal or scaled(self.focal, metres.shape)
        width = _WIDEST_OBJECT * focal / max(float(np.median(metres[::8, ::8])), 1)
        raised = standing_out(metres, min(round(width), *metres.shape)).view(np.uint8)
        return cv2.dilate(raised, _square(2 * scaled(_CELL, metres.shape) + 1)).view(bool)

    def _large(self, cells: np.ndarray, planes: Planes) -> np.ndarray:
        count, parts = cv2.connectedComponents(cells.view(np.uint8), connectivity=4)
        large = _at_least(parts.ravel(), count, planes.area.ravel(), self.min_area)
        return large.reshape(parts.shape)


@njit(cache=True, nogil=True)
def _at_least(parts: np.ndarray, count: int, areas: np.ndarray, least: float) -> np.ndarray:
    """1 for the cells of each part that reaches this area. Part 0 is what lies between them."""
    totals, large = np.zeros(count), np.zeros(len(parts), np.uint8)
    for cell in range(len(parts)):
        if parts[cell]:
            totals[parts[cell]] += areas[cell]
    for cell in range(len(parts)):
        if parts[cell]:
            large[cell] = totals[parts[cell]] >= least
    return large


def _square(side: int) -> np.ndarray:
    return np.ones((side, side), np.uint8)
