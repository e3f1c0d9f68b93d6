"""The results of one evaluation, and the tally that they come from."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from armory_clamp import __version__
from armory_clamp._support.settings import Settings
from armory_clamp.constraints.pipeline import Replacement
from armory_clamp.evaluation.pixels import PixelsChanged, count_changes, mean_changes
from armory_clamp.frame import Objects
from armory_clamp.metrics import FrameScore, Metrics, score_frame, summarise


class Results(Settings):
    """A stored format; `docs/configs.md` describes it. Pixel counts are means per frame."""

    version: Literal[1] = 1
    package_version: str = __version__
    complete: bool
    shortened_by: list[str]
    frames: int
    frames_requested: int
    defended: bool
    metrics: dict[str, Metrics]
    patch_pixels: float
    pixels_changed: dict[str, dict[str, PixelsChanged]]


class Tally:
    """Collects each frame's scores by row: `benign`, `adversarial`, `undefended_benign`, ..."""

    def __init__(self) -> None:
        self.patch_pixels: list[int] = []
        self._scores: dict[str, list[FrameScore]] = defaultdict(list)
        self._changes: dict[str, list[dict[str, PixelsChanged]]] = defaultdict(list)

    def add_detections(
        self, row: str, labels: Mapping[str, Any], detections: Mapping[str, np.ndarray]
    ) -> None:
        objects = Objects.of(labels["boxes"], labels["labels"])
        crowds = Objects.of(labels.get("crowd_boxes", ()), labels.get("crowd_labels", ()))
        self._scores[row].append(score_frame(objects, detections, crowds))

    def add_replacements(
        self, row: str, replacements: Sequence[Replacement], footprint: np.ndarray
    ) -> None:
        self._changes[row].append(count_changes(replacements, footprint))

    def results(self, **about_the_run: Any) -> Results:
        return Results(
            frames=len(self.patch_pixels),
            metrics={row: summarise(scores) for row, scores in self._scores.items()},
            patch_pixels=float(np.mean(self.patch_pixels or [0])),
            pixels_changed={row: mean_changes(counts) for row, counts in self._changes.items()},
            **about_the_run,
        )
