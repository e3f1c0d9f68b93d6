"""Armory's own data sets, which can only be read from their start."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from armory_clamp.classes import CARLA
from armory_clamp.depth import Depth
from armory_clamp.frame import Frame, Objects
from armory_clamp.site import PatchSite

_KEPT = 16  # frames, so that a step back does not start the stream again


class StreamedFrames:
    """The batches of one frame each that `open_batches` gives, labelled with CARLA's classes."""

    classes = CARLA

    def __init__(self, name: str, open_batches: Callable[[], Any], limit: int | None) -> None:
        self.name, self._open = name, open_batches
        batches = open_batches()
        self._count = min(len(batches), limit or len(batches))
        self._batches: Iterator[Any] = batches
        self._next = 0
        self._recent: OrderedDict[int, Frame] = OrderedDict()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Frame:
        if index < self._next and index not in self._recent:
            self._batches, self._next, self._recent = self._open(), 0, OrderedDict()
        while self._next <= index:
            x, y = next(self._batches)
            labels, metadata = y if isinstance(y, tuple) else (y[0], None)
            name = f"{self.name}_{self._next:04d}"
            self._recent[self._next] = _frame(name, x[0], labels, metadata)
            self._next += 1
            if len(self._recent) > _KEPT:
                self._recent.popitem(last=False)
        return self._recent[index]


def _frame(
    name: str, x: np.ndarray, labels: Mapping[str, Any], metadata: Mapping[str, Any] | None
) -> Frame:
    levels = np.rint(x * 255).astype(np.uint8)
    return Frame(
        name,
        np.ascontiguousarray(levels[..., :3]),
        Depth.of(levels[..., 3:]) if levels.shape[2] == 6 else None,
        Objects.of(labels["boxes"], labels["labels"]),
        site=PatchSite.from_metadata(metadata, levels.shape[:2]) if metadata else None,
    )
