"""What a defense costs a detector on clean frames, for choosing its thresholds."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from armory_clamp._support.sampling import spread
from armory_clamp.classes import Classes, pooled_classes
from armory_clamp.datasets.base import Relabelled, Source
from armory_clamp.frame import Detections, Frame
from armory_clamp.metrics import score_frame, summarise

Detect = Callable[[Frame], Detections]

SAMPLE = 48  # frames of each source that thresholds are chosen on


class CleanFrames:
    """A `SAMPLE` of each source and, if there is a `detector`, what it finds in them."""

    def __init__(self, sources: Sequence[Source], detector: Any = None) -> None:
        self.classes = pooled_classes([source.classes for source in sources])
        named = [Relabelled(source, self.classes) for source in sources]
        places = [(k, at) for k, source in enumerate(named) for at in spread(len(source), SAMPLE)]
        self.frames = [named[source][index] for source, index in places]
        self.sources = np.array([source for source, _ in places])
        self.detect: Any = detector and _detecting(detector, self.classes)
        self._known: dict[int, Detections] = {}

    @property
    def is_labelled(self) -> bool:
        return any(len(frame.objects.labels) for frame in self.frames)

    def bare(self, index: int) -> Detections:
        """What the detector finds in a frame as it is."""
        if index not in self._known:
            self._known[index] = self.detect(self.frames[index])
        return self._known[index]

    def found_in(self, pictures: Sequence[np.ndarray]) -> list[Detections]:
        """What it finds if each frame has this HxWx3 picture in place of its own."""
        return [
            self.bare(at)
            if np.array_equal(rgb, frame.rgb)
            else self.detect(replace(frame, rgb=rgb))
            for at, (frame, rgb) in enumerate(zip(self.frames, pictures, strict=True))
        ]

    def cost(self, found: Sequence[Detections]) -> float:
        """The mAP that these detections lose against the `bare` ones, in the worst source."""

        def mean_ap(indices: np.ndarray, detections: Callable[[int], Detections]) -> float:
            frames = ((self.frames[at], detections(at)) for at in indices.tolist())
            scores = [score_frame(frame.objects, own, frame.crowds) for frame, own in frames]
            return summarise(scores, self.classes).map or 0

        groups = (np.flatnonzero(self.sources == source) for source in np.unique(self.sources))
        return max(mean_ap(own, self.bare) - mean_ap(own, found.__getitem__) for own in groups)


def strictest[Setting](
    ladder: Sequence[Setting], is_affordable: Callable[[Setting], bool]
) -> Setting:
    """Of settings from the mildest to the strictest, the last before the first that costs too much.

    Going up from the mildest, a strict one cannot pass by luck. The mildest is never refused.
    """
    for passed, tried in pairwise(ladder):
        if not is_affordable(tried):
            return passed
    return ladder[-1]


def _detecting(detector: Any, classes: Classes) -> Detect | None:
    """Its detections under `classes`, if there are any. None if its own have no names."""
    import torch

    from armory_clamp._support.seeds import seeded
    from armory_clamp.models.relabelled import RelabelledDetector

    if not detector.has_names:
        return None
    named = RelabelledDetector.by_name(detector, classes or detector.classes)

    def detect(frame: Frame) -> Detections:
        x = torch.from_numpy(frame.as_input()[None]).permute(0, 3, 1, 2).to(named.device)
        with seeded(0):
            return named.detect(named.input_of(x))

    return detect
