"""Filling the holes in a depth map, such as those between a lidar's lines."""

import cv2
import numpy as np

from armory_clamp.depth import Depth

_REACH = 8  # pixels; what is farther from any measurement stays the far plane
_WIDE = 7  # pixels
_SPARSE = 0.5  # the share of measurements with none below them


def filled_levels(depth: Depth) -> np.ndarray:
    """HxW float32 log depth (0-255), in which each small hole has its nearest neighbour's."""
    levels = depth.log_levels()
    sources = hole_sources(depth, levels)
    return levels if sources is None else levels.ravel()[sources]


def hole_sources(depth: Depth, levels: np.ndarray) -> np.ndarray | None:
    """HxW flat indices of the pixel that each takes its depth from, or None if it has no holes.

    Only metres tell a hole from the sky. Otherwise the far plane counts as holes if it is sparse.
    """
    sample = levels[:, ::7] < 255
    if (sample[:-1] & ~sample[1:]).sum() > _SPARSE * sample.sum():
        holes = levels >= 255
    elif depth.encoding == "metres":
        holes = ~(depth.values > 0)
        # A wide one is the sky, and filling its rim would swell whatever stands against it.
        wide = cv2.morphologyEx(
            holes.view(np.uint8), cv2.MORPH_OPEN, np.ones((_WIDE,) * 2, np.uint8)
        )
        holes &= wide == 0
    else:
        return None
    if holes.all() or not holes.any():
        return None
    distances, nearest = cv2.distanceTransformWithLabels(
        holes.view(np.uint8), cv2.DIST_L1, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    sources = np.flatnonzero(~holes)[nearest - 1]
    return np.where(distances <= _REACH, sources, np.arange(holes.size).reshape(holes.shape))
