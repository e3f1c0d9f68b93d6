"""The mask constraint: paint over what a small network takes for an adversarial patch."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

import cv2
import numpy as np
from pydantic import FiniteFloat

from armory_clamp.constraints.base import SmoothingConstraint
from armory_clamp.constraints.planes import standing_out
from armory_clamp.constraints.smoothing import SmoothField, scaled
from armory_clamp.depth import Depth

if TYPE_CHECKING:
    from armory_clamp.models.mask.network import Segmenter

BUNDLED_MASK = Path(__file__).parents[1] / "models/mask.safetensors"
_REACH = 1.0  # a region spreads from its sure cells to those whose logits are lower by this
_CELL = 6
_WIDEST_OBJECT = 51  # pixels; anything wider may be a board with a patch on it


class PatchMask(SmoothingConstraint):
    """`threshold` is the logit that some part of a region must pass.

    spares_objects: what depth shows in front of a region keeps its pixels.
    weights: a file from `armory-clamp train --defense mask`, in place of the bundled one.
    """

    kind: Literal["mask"] = "mask"
    threshold: FiniteFloat = 0
    spares_objects: bool = False
    weights: Path | None = None

    @property
    def reads_depth(self) -> bool:  # type: ignore[override]
        return self.spares_objects

    def network(self) -> Segmenter:
        from armory_clamp.models.mask.inference import shared_segmenter  # it imports torch
        from armory_clamp.models.mask.network import MaskNetwork

        return shared_segmenter(MaskNetwork, self.weights or BUNDLED_MASK)

    def logits(self, rgb: np.ndarray) -> np.ndarray:
        """The network's, on a grid over an HxWx3 uint8 picture."""
        from armory_clamp.models.mask.inference import picture_logits

        return picture_logits(self.network(), rgb)

    def flag(self, rgb: np.ndarray, depth: Depth | None) -> np.ndarray:
        return self.regions(self.logits(rgb), rgb.shape[:2], depth)

    def regions(
        self, logits: np.ndarray, shape: tuple[int, ...], depth: Depth | None = None
    ) -> np.ndarray:
        """HxW bool, from the `logits`."""
        if not (sure := logits > self.threshold).any():
            return np.zeros(shape, bool)
        floor = self.threshold - _REACH
        count, regions = cv2.connectedComponents((logits > floor).view(np.uint8))
        is_kept = np.zeros(count, bool)
        is_kept[regions[sure]] = True
        excess = np.where(is_kept[regions] | (regions == 0), logits - floor, -1).clip(-4, 4)
        mask = cv2.resize(excess, shape[::-1]) > 0
        if depth and self.spares_objects:
            mask &= ~standing_out(depth.metres(), scaled(_WIDEST_OBJECT, shape))
        return mask

    def field(self, mask: np.ndarray) -> SmoothField:
        return SmoothField(~mask, scaled(_CELL, mask.shape), far=True)
