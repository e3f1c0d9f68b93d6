"""A detector that answers under other classes than its own."""

from collections.abc import Mapping
from typing import Self

import numpy as np
import torch
from torch import Tensor

from armory_clamp._support.errors import InputError
from armory_clamp.classes import (
    Classes,
    ClassMap,
    check_class_map,
    number_categories,
    renamed,
    translation,
)
from armory_clamp.frame import Detections, Objects, unrivalled
from armory_clamp.models.detector import Candidates, Detector, copy_traits
from armory_clamp.models.windowed.window import Box, Windowing

_SAME_OBJECT = 0.5  # IoU
_NEVER = -30.0  # the logit of a class that the detector lacks


class RelabelledDetector(Detector):
    """`inner` under `classes`. `labels` gives the new label for each of its own that is kept.

    Where several of its labels share a new one, the first stands for that class in a training loss.
    """

    def __init__(self, inner: Detector, classes: Classes, labels: Mapping[int, int]) -> None:
        copy_traits(inner, self)
        self.inner, self.classes, self.labels = inner, dict(classes), dict(labels)
        self.has_names = True

    @classmethod
    def by_name(cls, inner: Detector, classes: Classes) -> Self:
        """Those of `classes` that `inner` can report, matched by name."""
        labels = translation(inner.classes, classes)
        if not labels:
            raise InputError(
                f"the detector's classes ({_some(inner.classes)}) match none of the data's "
                f"({_some(classes)}); pair them with `--class-map NAME=CLASS`, or `class_map`"
            )
        known = {label: name for label, name in classes.items() if label in labels.values()}
        return cls(inner, known, labels)

    @property
    def device(self) -> torch.device:
        return self.inner.device

    @property
    def gradient_path(self) -> str:  # type: ignore[override]
        return self.inner.gradient_path

    def detect(self, x: Tensor) -> Detections:
        found = self.inner.detect(x)
        found = found[np.isin(found.labels, list(self.labels))]
        found = found[np.argsort(-found.scores, kind="stable")]
        new = np.array([self.labels[old] for old in found.labels.tolist()], np.int64)
        # It may call one object both a car and a truck. As vehicles, those are one box twice.
        merged = (new[:, None] == new) & (found.labels[:, None] != found.labels)
        kept = unrivalled(merged & (found.overlaps(found) > _SAME_OBJECT))
        return Detections(found.boxes, new, found.scores, self.classes)[kept]

    def candidates(self, x: Tensor) -> Candidates:
        return self._merged(self.inner.candidates(x))

    def candidates_near(self, x: Tensor, boxes: Tensor, count: int) -> Candidates:
        return self._merged(self.inner.candidates_near(x, boxes, count))

    def training_loss(self, x: Tensor, objects: Objects) -> Tensor:
        own = {new: old for old, new in reversed(self.labels.items())}
        return self.inner.training_loss(x, objects.relabelled(own))

    def for_attack(
        self, clean: Tensor, region: Box, rng: np.random.Generator, windowed: Windowing = True
    ) -> Detector:
        inner = self.inner.for_attack(clean, region, rng, windowed)
        return RelabelledDetector(inner, self.classes, self.labels)

    def moved_to(self, clean: Tensor, region: Box, rng: np.random.Generator) -> Detector | None:
        inner = self.inner.moved_to(clean, region, rng)
        return inner and RelabelledDetector(inner, self.classes, self.labels)

    def _merged(self, found: Candidates) -> Candidates:
        """Each new class gets the highest logit of those that it holds."""
        old_columns, new_columns = list(self.inner.classes), list(self.classes)
        sources = [old_columns.index(old) for old in self.labels]
        targets = [new_columns.index(new) for new in self.labels.values()]
        index = torch.tensor(targets, device=found.logits.device).expand(len(found), -1)
        logits = found.logits.new_full((len(found), len(new_columns)), _NEVER).scatter_reduce(
            1, index, found.logits[:, sources], "amax", include_self=False
        )
        return Candidates(found.boxes, logits, found.proposals, found.objectness)


def with_class_map(detector: Detector, class_map: ClassMap) -> Detector:
    """`detector` with the classes in `class_map` renamed, merged or dropped."""
    if not class_map:
        return detector
    check_class_map(detector.classes.values(), class_map, "the detector")
    names = renamed(detector.classes, class_map)
    classes, _ = number_categories(names.values(), {})
    return RelabelledDetector(detector, classes, translation(names, classes))


def _some(classes: Classes) -> str:
    names = list(classes.values())
    return ", ".join(names[:6]) + (", ..." if len(names) > 6 else "")
