"""Choosing how much say RGB gets in each class, within a budget of clean accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from armory_clamp.classes import Classes, translation
from armory_clamp.constraints.fusion import CAUTIOUS, RGB_LEADS, Fusion
from armory_clamp.frame import Detections, Frame, Objects
from armory_clamp.ground import Viewpoint
from armory_clamp.metrics import average_precisions, score_frame

_LADDER = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0)
_COMMON = 10, 3  # the objects and the frames that a class needs to be judged on its own
_RARE = 3  # the objects that it needs to follow the common classes
_DRAWS, _DOUBT = 200, 0.2  # depth leads only if it passes in all but this share of the resamples
_GOOD_ALONE = 0.7  # the AP that depth alone needs, if there is no detector to compare with


@dataclass(frozen=True, eq=False)
class Sighting:
    """One clean frame: its labels, what depth proposes, and what the detector finds, if any.

    `guarded` is what it finds behind the parts on RGB, if those run before the fusion.
    """

    objects: Objects
    crowds: Objects
    proposed: Detections
    view: Viewpoint
    found: Detections
    guarded: Detections | None = None

    @classmethod
    def of(cls, frame: Frame, fusion: Fusion, found: Detections | None) -> Sighting:
        assert frame.depth
        nothing = Detections.of({"boxes": [], "labels": [], "scores": []}, frame.classes)
        found = nothing if found is None else found
        return cls(frame.objects, frame.crowds, *fusion.proposals(frame.depth), found)


def choose_say(
    sightings: Sequence[Sighting], classes: Classes, fusion: Fusion, budget: float | None
) -> Fusion:
    """`fusion` with the least say that costs each class at most `budget` of the detector's AP.

    Without a `budget` there is no detector, and depth must be good on its own.
    """
    views = tuple(sorted({each.view for each in sightings}))
    fusion = fusion.model_copy(update={"views": views, "say": CAUTIOUS})
    if not any(len(each.objects.labels) for each in sightings):
        return fusion
    margins = _margins(sightings, classes, fusion, budget)
    chosen: dict[int, float | None] = dict.fromkeys(classes)
    common, rare = [], []
    for label in translation(classes, fusion.model().classes):
        counts = np.array([np.count_nonzero(each.objects.labels == label) for each in sightings])
        if counts.sum() >= _COMMON[0] and np.count_nonzero(counts) >= _COMMON[1]:
            passing = [
                say for say, own in margins.items() if _passes(say, own[label], counts.sum())
            ]
            chosen[label] = min(passing, default=CAUTIOUS if budget is None else None)
            common.append(chosen[label] or np.inf)
        else:
            chosen[label] = CAUTIOUS
            rare += [(label, counts.sum())] if counts.sum() >= _RARE else []
    if common and (say := max(common)) < RGB_LEADS:
        chosen |= {label: say for label, count in rare if _passes(say, margins[say][label], count)}
    return fusion.model_copy(update={"say": {classes[k]: say for k, say in chosen.items()}})


def _margins(
    sightings: Sequence[Sighting], classes: Classes, fusion: Fusion, budget: float | None
) -> dict[float, dict[int, np.ndarray]]:
    """By say and label: the AP to spare, first on the frames themselves and then on resamples."""
    chances = np.full(len(sightings), 1 / len(sightings))
    resamples = np.random.default_rng(0).multinomial(len(sightings), chances, _DRAWS)
    weights = np.vstack([np.ones(len(sightings)), resamples])

    def precisions(say: float | None) -> dict[int, np.ndarray]:
        """None stands for the bare detector."""
        tried, scores = fusion.model_copy(update={"say": dict.fromkeys(classes.values(), say)}), []
        for each in sightings:
            found = each.found if say is None or each.guarded is None else each.guarded
            fused = tried.fuse_with(found, each.proposed, each.view)
            scores.append(score_frame(each.objects, fused, each.crowds))
        return average_precisions(scores, weights)

    if budget is None:
        return {_LADDER[0]: {k: ap - _GOOD_ALONE for k, ap in precisions(_LADDER[0]).items()}}
    bare = precisions(None)
    return {
        say: {label: ap - bare[label] + budget for label, ap in precisions(say).items()}
        for say in _LADDER
    }


def _passes(say: float, margins: np.ndarray, objects: int) -> bool:
    """Letting depth lead can cost real objects, so it must pass with room for chance.

    No resample of a few objects that were all found shows a miss, so half of one is charged.
    """
    doubted = np.nanquantile(margins, _DOUBT) - 0.5 / objects if say < RGB_LEADS else np.inf
    return bool(min(margins[0], doubted) >= 0)
