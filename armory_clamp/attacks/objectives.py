"""What an attack wants the detector to report."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from scipy.special import logit
from torch import Tensor

from armory_clamp.attacks import goals
from armory_clamp.attacks.target import AttackTarget, LossFunction
from armory_clamp.frame import Objects
from armory_clamp.metrics import CONFIDENT
from armory_clamp.models import losses
from armory_clamp.models.detector import Candidates, Detector
from armory_clamp.site import PatchSite

_FLOODED_CLASSES = 3
_STRICT = 5  # a lure that misses its place is dropped


@dataclass(frozen=True, eq=False)
class Loss:
    """`function(detector, x, objects)` gives a scalar to lower, or with `ascend` to raise.

    `name` is recorded in the results. Where depth moves, the same is asked of a defense's own depth
    detector, unless `on_depth(detector, x)` gives another scalar for that.
    """

    name: str
    function: LossFunction
    objects: Objects
    ascend: bool = False
    on_depth: Callable[[Detector, Tensor], Tensor] | None = None


@dataclass(eq=False)
class Situation:
    """What the attacker knows of one frame.

    given: the objects that came with the frame, if any; for a targeted attack, its target.
    given_cell, cell_scale: the settings that `cell` comes from.
    """

    target: AttackTarget
    site: PatchSite
    given: Objects | None
    given_cell: int | None = None
    cell_scale: float = 1
    targeted: bool = False

    @cached_property
    def cell(self) -> int:
        """The side in pixels that each fabricated object gets."""
        usual = self.given_cell or goals.usual_cell(self.target, self.site)
        return round(self.cell_scale * usual)

    @cached_property
    def objects(self) -> Objects:
        """What is really there: `given`, or else what the detector finds in the clean frame."""
        if self.given:
            return self.given
        found = self.target.clean_detections()
        found = found[found.scores > CONFIDENT]
        return Objects(found.boxes, found.labels)

    @property
    def labels(self) -> list[int]:
        """Those that the detector can report."""
        return list(self.target.defended.classes)


class Objective:
    """Chooses the loss for each frame. Subclass it, or pass a function as in `OnCandidates`."""

    def loss(self, situation: Situation) -> Loss:
        raise NotImplementedError


class DetectorLoss(Objective):
    """Raise the detector's own loss or, if targeted, lower it towards the target."""

    def loss(self, situation: Situation) -> Loss:
        objects = situation.given
        if objects is None:
            found = situation.target.detect_unfiltered()
            objects = Objects(found.boxes, found.labels)
        return _detector_loss(situation, objects, ascend=not situation.targeted)


class Fabrication(Objective):
    """Invent a grid of objects on the patch."""

    strictness = 1.0

    def goals(self, situation: Situation) -> Objects:
        target = situation.target
        return goals.grid(situation.site, situation.cell, target.defended.classes, target.rng)

    def loss(self, situation: Situation) -> Loss:
        wanted = self.goals(situation)
        if situation.target.defended.has_candidates:
            function = partial(losses.fabrication_loss, strictness=self.strictness)
            return Loss("fabrication margin", function, wanted)
        return _detector_loss(situation, situation.objects + wanted)


class Lure(Fabrication):
    """Invent only objects that the defense's box step would believe."""

    strictness = _STRICT

    def goals(self, situation: Situation) -> Objects:
        lures = goals.lures(situation.target, situation.objects, situation.site, situation.cell)
        return lures if len(lures.labels) else super().goals(situation)


class Spread(Fabrication):
    """Invent as many objects as the defense's box step leaves sure, as far apart as they can be."""

    def goals(self, situation: Situation) -> Objects:
        return goals.spread(situation.target, situation.site, situation.cell)


class Lopsided(Fabrication):
    """Flood one side of the patch, if a few boxes on the other then escape the box step."""

    def goals(self, situation: Situation) -> Objects:
        return goals.lopsided(situation.target, situation.site, situation.cell)


@dataclass(frozen=True)
class Flooding(Objective):
    """Raise whichever false boxes on the patch are likeliest, until they outrank the true ones."""

    count: int = 24
    margin: float = 0.5

    def loss(self, situation: Situation) -> Loss:
        grid, target = Fabrication().loss(situation), situation.target
        if not target.defended.has_candidates:
            return grid
        best = float(target.clean_detections().scores.max(initial=CONFIDENT))
        sure, cells = logit(min(best, 0.999)) + self.margin, len(grid.objects.labels)
        # Effort goes to a few classes: those most common in the frame, and then the grid's.
        common = Counter(situation.objects.labels.tolist()).most_common()
        ranked = [*(label for label, _ in common), *grid.objects.labels.tolist()]
        labels = [label for label in dict.fromkeys(ranked) if label in situation.labels]
        columns = [situation.labels.index(label) for label in labels[:_FLOODED_CLASSES]]

        def flooding(detector: Detector, x: Tensor, given: Objects) -> Tensor:
            goals, objects = x.new_tensor(given.boxes).split([cells, len(given.labels) - cells])
            square = torch.cat([goals[:, :2].amin(dim=0), goals[:, 2:].amax(dim=0)])
            found = detector.candidates_near(x, goals, 1)
            found = Candidates(found.boxes, found.logits[:, columns])
            return losses.flooding_loss(found, square, objects, self.count, sure)

        return Loss("flooding margin", flooding, grid.objects + situation.objects)


class Vanishing(Objective):
    """Hide the objects near the patch. With none in the frame, invent some."""

    def loss(self, situation: Situation) -> Loss:
        objects = situation.objects
        if not (near := goals.near(objects, situation.site, situation.labels)).any():
            return Fabrication().loss(situation)
        if situation.target.defended.has_candidates:
            return Loss("vanishing margin", losses.vanishing_loss, objects.where(near))
        return _detector_loss(situation, objects.where(~near))


class Mislabelling(Objective):
    """Give each object near the patch the next class. With one class, hide them."""

    def loss(self, situation: Situation) -> Loss:
        objects, labels = situation.objects, situation.labels
        if len(labels) < 2 or not (near := goals.near(objects, situation.site, labels)).any():
            return Vanishing().loss(situation)
        following, new = dict(zip(labels, np.roll(labels, -1), strict=True)), objects.labels.copy()
        new[near] = [following[old] for old in new[near]]
        if situation.target.defended.has_candidates:
            wanted = Objects(objects.boxes[near], new[near])
            return Loss("mislabelling margin", losses.mislabelling_loss, wanted)
        return _detector_loss(situation, Objects(objects.boxes, new))


@dataclass(frozen=True)
class OnCandidates(Objective):
    """Lower `function(candidates, objects)`, a scalar from `Candidates` and the true `Objects`."""

    function: Callable[[Candidates, Objects], Tensor]

    def loss(self, situation: Situation) -> Loss:
        def on_candidates(detector: Detector, x: Tensor, objects: Objects) -> Tensor:
            return self.function(detector.candidates(x), objects)

        name = getattr(self.function, "__name__", type(self.function).__name__)
        return Loss(name, on_candidates, situation.objects)


OBJECTIVES: dict[str, type[Objective]] = {
    "detector": DetectorLoss,
    "hallucinate": Fabrication,
    "lure": Lure,
    "spread": Spread,
    "lopsided": Lopsided,
    "flood": Flooding,
    "hide": Vanishing,
    "relabel": Mislabelling,
}


def as_objective(given: Any) -> Objective:
    """From a name in `OBJECTIVES`, an `Objective` or its class, or a function on candidates."""
    given = OBJECTIVES[given] if isinstance(given, str) else given
    given = given() if isinstance(given, type) else given
    return given if isinstance(given, Objective) else OnCandidates(given)


def _detector_loss(situation: Situation, objects: Objects, ascend: bool = False) -> Loss:
    name = "training" if situation.target.defended.has_training_loss else "cross-entropy"
    return Loss(name, losses.detector_loss, objects, ascend)
