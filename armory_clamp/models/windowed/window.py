"""The rectangle of a feature map that may differ from the clean map."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


class Box(NamedTuple):
    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def around(cls, mask: Tensor) -> Box | None:
        """The smallest box that holds every true pixel of an HxW mask."""
        rows, columns = (mask.any(dim=dim).nonzero().ravel() for dim in (1, 0))
        if not len(rows):
            return None
        return cls(int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1)

    @classmethod
    def around_differences(cls, first: Tensor, second: Tensor) -> Box | None:
        """The smallest box outside which two 1xCxHxW frames are equal."""
        if first.is_cuda:
            return cls.around((first != second)[0].any(dim=0))
        # NumPy compares and reduces several times faster, given the rows as they lie in memory.
        ours, theirs = (frame[0].permute(1, 2, 0).numpy() for frame in (first, second))
        differs = ours != theirs
        rows = np.flatnonzero(differs.any(axis=(1, 2)))
        if not len(rows):
            return None
        columns = np.flatnonzero(differs[rows[0] : rows[-1] + 1].any(axis=0).any(axis=1))
        return cls(int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1)

    @classmethod
    def whole(cls, maps: Tensor) -> Box:
        return cls(0, 0, maps.shape[-2], maps.shape[-1])

    @classmethod
    def around_boxes(cls, boxes: Tensor) -> Box | None:
        """The pixels under Nx4 boxes (x1, y1, x2, y2)."""
        if not len(boxes):
            return None
        (left, top), (right, bottom) = boxes[:, :2].amin(0).tolist(), boxes[:, 2:].amax(0).tolist()
        return cls(int(top), int(left), int(bottom) + 1, int(right) + 1)

    @property
    def area(self) -> int:
        return max(0, self.bottom - self.top) * max(0, self.right - self.left)

    def grown(self, margin: int) -> Box:
        return Box(self.top - margin, self.left - margin, self.bottom + margin, self.right + margin)

    def union(self, other: Box | None) -> Box:
        if other is None:
            return self
        return Box(
            *map(min, self[:2], other[:2], strict=True),
            *map(max, self[2:], other[2:], strict=True),
        )

    def intersection(self, other: Box) -> Box:
        return Box(
            *map(max, self[:2], other[:2], strict=True),
            *map(min, self[2:], other[2:], strict=True),
        )

    def crop(self, maps: Tensor) -> Tensor:
        return maps[..., self.top : self.bottom, self.left : self.right]

    def within(self, outer: Box) -> Box:
        """This box, counted from the top left of `outer`."""
        top, left = outer.top, outer.left
        return Box(self.top - top, self.left - left, self.bottom - top, self.right - left)


EVERYWHERE = Box(0, 0, 0, 0).grown(1 << 30)
# For an attack's gradients: dense, on windows, or on windows that are cut near the patch.
Windowing = bool | Literal["cut"]


def extent(values: Tensor) -> Box:
    """The whole of a 1xCxHxW map. Any other tensor counts as one pixel."""
    return Box.whole(values) if is_map(values) else Box(0, 0, 1, 1)


def is_map(values: Tensor) -> bool:
    return values.ndim == 4 and len(values) == 1


@dataclass(frozen=True, eq=False)
class Window:
    """A map's `values` (1xCxhxw) inside `box`. Outside it, the map is the clean one."""

    values: Tensor
    box: Box

    def equals(self, other: Window) -> bool:
        return self.box == other.box and torch.equal(self.values, other.values)

    def cropped(self, limit: Box) -> Window | None:
        box = self.box.intersection(limit)
        if box == self.box:
            return self
        return Window(box.within(self.box).crop(self.values), box) if box.area else None


def read(clean: Tensor, window: Window | None, box: Box) -> Tensor:
    """The map within `box`: the window where it lies, then `clean`, and zero beyond the edges."""
    if window is None or not (shared := window.box.intersection(box)).area:
        return _Paste.apply(None, clean, box, None)
    values = (
        window.values if shared == window.box else shared.within(window.box).crop(window.values)
    )
    return values if shared == box else _Paste.apply(values, clean, box, shared.within(box))


def whole(clean: Tensor, window: Window | None) -> Tensor:
    """All of a map, or of any other tensor. It may be `clean` itself."""
    return clean if window is None else read(clean, window, extent(clean))


class _Paste(torch.autograd.Function):
    """Its gradient is a view, where assigning to a slice would copy it twice."""

    @staticmethod
    def forward(context: Any, values: Tensor | None, clean: Tensor, box: Box, at: Box) -> Tensor:
        height, width = clean.shape[2:]
        sides = -box.left, box.right - width, -box.top, box.bottom - height
        canvas = functional.pad(clean, sides)  # negative padding crops; either way it copies
        if values is not None:
            context.at = at
            at.crop(canvas).copy_(values)
        return canvas

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        return context.at.crop(gradients[0]), None, None, None
