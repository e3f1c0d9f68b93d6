"""The fusion constraint: depth proposes the boxes, and RGB has a bounded say in their scores."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import Field

from armory_clamp.certificate import Certificate
from armory_clamp.classes import Classes, find_label, translation
from armory_clamp.constraints.base import BoxConstraint
from armory_clamp.depth import Depth
from armory_clamp.frame import Detections
from armory_clamp.ground import Viewpoint, view_of

if TYPE_CHECKING:
    from armory_clamp.models.depth.detector import DepthDetector

_FLOOR = -4.0  # the logit of a box that depth does not propose
RGB_LEADS = -2 * _FLOOR  # the say from which RGB alone could make a box confident
CAUTIOUS = 16.0  # the say for a class or a view that was not calibrated
_SAME_OBJECT = 0.4  # IoU

Say = Annotated[float, Field(ge=0, le=1000)]

# An attack on RGB shows the same depth at every step.
_proposals: WeakKeyDictionary[Depth, tuple[DepthDetector, Detections, Viewpoint]] = (
    WeakKeyDictionary()
)


class Fusion(BoxConstraint):
    """It changes no pixel. Each box's logit is the depth model's, plus `say * (RGB's score - 0.5)`.

    say: one for all classes, or one by name. None leaves a class's boxes as they are.
    views: those that `say` was chosen on. In any other, RGB leads.
    weights: a file from `armory-clamp train --depth`, in place of the bundled one.
    """

    kind: Literal["fusion"] = "fusion"
    say: Say | dict[str, Say | None] = CAUTIOUS
    views: tuple[Viewpoint, ...] = ("street", "overhead")
    weights: Path | None = None

    def model(self) -> DepthDetector:
        from armory_clamp.models.depth.detector import shared_detector  # it imports torch

        return shared_detector(self.weights)

    def proposals(self, depth: Depth) -> tuple[Detections, Viewpoint]:
        """What the depth model finds, and the kind of view. Each is worked out once."""
        model, known = self.model(), _proposals.get(depth)
        if not known or known[0] is not model:
            known = _proposals[depth] = model, model.detect_in(depth), view_of(depth.log_grey())
        return known[1:]

    def fuse(self, found: Detections, depth: Depth) -> Detections:
        """What is reported of an RGB detector's boxes and of depth's, with the best score first."""
        return self.fuse_with(found, *self.proposals(depth))

    def fuse_with(self, found: Detections, proposed: Detections, view: Viewpoint) -> Detections:
        """`fuse`, given the `proposals`."""
        rules = list(self._rules(found.classes, proposed, view))
        parts = [rule.fuse(found[found.labels == rule.label]) for rule in rules]
        untouched = found[~np.isin(found.labels, [rule.label for rule in rules])]
        fused = Detections.joined([untouched, *parts])
        return fused[np.argsort(-fused.scores, kind="stable")]

    def certificate(self, classes: Classes, proposed: Detections, view: Viewpoint) -> Certificate:
        """What holds of `fuse_with` for any boxes of these classes."""
        rules = [rule for rule in self._rules(classes, proposed, view) if rule.depth_leads]
        return Certificate(
            boxes=[box for rule in rules for box in rule.proposed.boxes.tolist()],
            labels=[rule.label for rule in rules for _ in range(len(rule.proposed))],
            lowest=[each for rule in rules for each in rule.scores(rule.logits, 0).tolist()],
            highest=[each for rule in rules for each in rule.scores(rule.logits, 1).tolist()],
            ceilings={rule.label: float(rule.scores(_FLOOR, 1)) for rule in rules},
        )

    def say_for(self, name: str) -> float | None:
        """That of the class, or of one that it belongs to."""
        if not isinstance(self.say, dict):
            return self.say
        names = dict(enumerate(self.say))
        label = find_label(name, names)
        return CAUTIOUS if label is None else self.say[names[label]]

    def depth_leads(self, name: str) -> bool:
        """Whether the depth model knows this class, and RGB's say in it is bounded."""
        say = self.say_for(name)
        return (
            say is not None
            and say < RGB_LEADS
            and find_label(name, self.model().classes) is not None
        )

    def say_in_words(self) -> str:
        if not isinstance(self.say, dict):
            return f"{self.say:g}"
        says = [f"{name} {say:g}" for name, say in self.say.items() if say is not None]
        return ", ".join([*says, *(["all in the rest"] if len(says) < len(self.say) else [])])

    def _rules(self, classes: Classes, proposed: Detections, view: Viewpoint) -> Iterator[_Rule]:
        """One for each of `classes` that the depth model knows."""
        taken = set()
        for label, own in translation(classes, proposed.classes).items():
            # Depth cannot tell a car from a truck, so only the most typical kind gets its boxes.
            proposes = own not in taken
            taken.add(own)
            if (say := self.say_for(classes[label])) is not None:
                say = say if proposes and view in self.views else max(say, CAUTIOUS)
                yield _Rule(label, say, proposed[proposed.labels == own], proposes)


@dataclass(frozen=True)
class _Rule:
    """How one class is fused. Unless it `proposes`, depth only supports RGB's boxes."""

    label: int
    say: float
    proposed: Detections
    proposes: bool

    @property
    def depth_leads(self) -> bool:
        return self.say < RGB_LEADS

    @property
    def logits(self) -> np.ndarray:
        scores = self.proposed.scores.astype(np.float64).clip(1e-7, 1 - 1e-7)
        return np.maximum(np.log(scores / (1 - scores)), _FLOOR)

    def scores(self, logits: np.ndarray | float, support: np.ndarray | float) -> np.ndarray:
        """Where RGB leads, depth only adds, so no confident box of RGB's falls under 0.5."""
        fused = logits + self.say * (np.asarray(support, np.float64) - 0.5)
        if not self.depth_leads:
            fused = (fused - _FLOOR) * RGB_LEADS / self.say
        return np.asarray(1 / (1 + np.exp(-fused)), np.float32)

    def fuse(self, found: Detections) -> Detections:
        from scipy.optimize import linear_sum_assignment  # slow to import

        sureness = np.nan_to_num(found.scores).clip(0, 1)
        overlaps = np.nan_to_num(self.proposed.overlaps(found))
        worth = np.where(overlaps >= _SAME_OBJECT, overlaps * sureness, 0)
        pairs = np.array(linear_sum_assignment(worth, maximize=True))
        supported, supporting = pairs[:, worth[*pairs] > 0]
        boxes, support = self.proposed.boxes.copy(), np.zeros(len(self.proposed))
        support[supported] = sureness[supporting]
        if not self.depth_leads:
            boxes[supported] = found.boxes[supporting]
        kept = np.arange(len(boxes)) if self.proposes else supported
        alone = np.setdiff1d(np.arange(len(found) if self.say else 0), supporting)
        scores = np.r_[
            self.scores(self.logits, support)[kept], self.scores(_FLOOR, sureness[alone])
        ]
        boxes = np.vstack([boxes[kept], found.boxes[alone]])
        return Detections(boxes, np.full(len(boxes), self.label), scores, found.classes)
