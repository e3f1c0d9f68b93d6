"""The box constraint: drop detections that depth contradicts."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numba import njit
from pydantic import Field, NonNegativeFloat, PositiveFloat

from armory_clamp.classes import find_label
from armory_clamp.constraints.base import BoxConstraint
from armory_clamp.constraints.planes import despeckled
from armory_clamp.constraints.smoothing import scaled
from armory_clamp.constraints.surface import Surface
from armory_clamp.depth import Depth
from armory_clamp.frame import mean_in_boxes

_UPRIGHT = 0.6  # what a standing surface counts for, since the side of a bus is one
_SLACK = 0.15  # of a box's size, by which it may miss its object's outline


class Boxes(BoxConstraint):
    """It changes no pixel. `sizes` holds each class's least and greatest; see `Measures`.

    `focal` is that of the camera that `sizes` were fitted on, in pixels of an 800x600 frame. Where
    both it and a frame's own are known, sizes are converted; otherwise they are one camera.
    """

    kind: Literal["boxes"] = "boxes"
    surface: Surface = Surface()
    max_surface: float = Field(default=0.55, ge=0, le=1)
    min_outline: float = Field(default=0.2, ge=0, le=1)
    sizes: dict[str, tuple[NonNegativeFloat, NonNegativeFloat]] = Field(default={})
    focal: PositiveFloat | None = None

    def keeps(self, boxes: np.ndarray, names: Sequence[str], depth: Depth) -> np.ndarray:
        """For each of Nx4 boxes with these class names, whether it may be a real object."""
        seen = Measures.of(boxes, depth, self.surface, self.focal)
        limits = {name: self._size_limits(name) for name in set(names)}
        least, most = np.reshape([limits[name] for name in names], (-1, 2)).T
        fits = (seen.far_size >= least) & (seen.near_size <= most)
        solid = (seen.on_surface <= self.max_surface) & (seen.outline >= self.min_outline)
        # From overhead, a real object may have no outline in 8 bits, and its roof is a surface.
        if (raised := self.surface.seen_from_above(depth)) is not None:
            inside = boxes.clip(0, raised.shape[::-1] * 2).astype(int)
            solid |= mean_in_boxes(raised.view(np.uint8), inside) > self.min_outline
        return ~seen.has_depth | (fits & solid)

    def _size_limits(self, name: str) -> tuple[float, float]:
        """Those of the class, or of one that it belongs to. Any size suits a class without."""
        fitted = dict(enumerate(self.sizes))
        label = find_label(name, fitted)
        return (0, np.inf) if label is None else self.sizes[fitted[label]]


class Measures(NamedTuple):
    """What depth says of each of some boxes.

    near_size, far_size: its longer side, in pixels of an 800x600 frame, times the distance in
        metres of its near and of its far content.
    outline: the lesser of two shares, that of its rows and that of its columns which cross a step
        in depth. An object has a silhouette both ways, a wall's edge one way, and a wall none.
    """

    has_depth: np.ndarray
    near_size: np.ndarray
    far_size: np.ndarray
    outline: np.ndarray
    on_surface: np.ndarray

    @classmethod
    def of(
        cls, boxes: np.ndarray, depth: Depth, surface: Surface, focal: float | None = None
    ) -> Measures:
        """For Nx4 boxes. Sizes are as a camera of that `focal` would see them; see `Boxes`."""
        levels, step = despeckled(depth), max(1, surface.step - 1)
        lying, upright = surface.parts(levels, depth.focal)
        extents, limit = boxes[:, 2:] - boxes[:, :2], levels.shape[::-1]

        def pixels(margin: np.ndarray | float, shrink: np.ndarray | float = 1) -> np.ndarray:
            starts, ends = (
                (boxes[:, :2] - margin).clip(0, limit),
                (boxes[:, 2:] + margin).clip(0, limit),
            )
            return np.hstack([np.floor(starts / shrink), np.ceil(ends / shrink)]).astype(np.int64)

        inner, outer = pixels(0), pixels(extents * _SLACK + 2)
        near, far, known = _levels_inside(levels, inner).T
        near, far = Depth(np.array([near, far], np.uint8), "log").metres()
        side = extents.max(axis=1) * 1000 / scaled(1000, levels.shape)
        if focal and depth.focal:
            side = extents.max(axis=1) * focal / depth.focal
        across, turned = _rows_crossing(levels, step, inner, outer), [1, 0, 3, 2]
        down = _rows_crossing(levels.T, step, inner[:, turned], outer[:, turned])
        cells = pixels(0, np.divide(limit, lying.shape[::-1])).clip(0, lying.shape[::-1] * 2)
        on_surface = mean_in_boxes(np.maximum(lying, upright * _UPRIGHT), cells)
        return cls(known > 0.5, side * near, side * far, np.minimum(across, down), on_surface)


def _levels_inside(levels: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """For each box, a low and a high quantile of its known levels, and their share."""
    counts = np.zeros((len(boxes), 256), np.int64)
    _count_levels(levels, boxes, counts)
    # Outside the kernel, since Numba takes over a second to compile sums and searches.
    known = counts[:, 2:255].cumsum(axis=1)  # the levels that `depth.known` accepts
    total = known[:, -1:]
    low, high = (2 + (known <= total * tenths // 10).sum(axis=1) for tenths in (1, 6))
    share = total[:, 0] / np.maximum(counts.sum(axis=1), 1)
    return np.where(total > 0, np.column_stack([low, high, share]), 0)


@njit(cache=True, nogil=True)
def _count_levels(levels: np.ndarray, boxes: np.ndarray, counts: np.ndarray) -> None:
    """Add a sample of each box's levels to its row of `counts`."""
    for index in range(len(boxes)):
        top, bottom = boxes[index, 1], boxes[index, 3]
        left, right = boxes[index, 0], boxes[index, 2]
        for y in range(top, bottom, 1 + (bottom - top) // 32):
            for x in range(left, right, 1 + (right - left) // 32):
                counts[index, levels[y, x]] += 1


@njit(cache=True, nogil=True)
def _rows_crossing(
    levels: np.ndarray, step: int, inner: np.ndarray, outer: np.ndarray
) -> np.ndarray:
    """The share of each inner box's rows that hold a step within the outer box."""
    shares = np.ones(len(inner))
    for index in range(len(inner)):
        top, bottom = inner[index, 1], inner[index, 3]
        left, right = outer[index, 0], outer[index, 2]
        # If the box spans the frame, its silhouette may lie beyond.
        if bottom > top and right - left < levels.shape[1]:
            crossing = 0
            for y in range(top, bottom):
                for x in range(max(left, 1), right):
                    if abs(np.int64(levels[y, x]) - levels[y, x - 1]) >= step:
                        crossing += 1
                        break
            shares[index] = crossing / (bottom - top)
    return shares
