"""A defense's worst case over the attacks of one threat model."""

from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import Field

from armory_clamp._support.settings import Settings
from armory_clamp.classes import Classes
from armory_clamp.metrics import FrameScore, Metrics, average_precisions, summarise

Interval = tuple[float, float]
POOLED = "each frame's worst"
FEWEST_SCENES = 5  # a bootstrap of fewer gives an interval that is far too narrow
_DRAWS = 1000


class Spot(Settings):
    """The kind of a patch's place, and its centre as shares of the frame's width and height."""

    kind: str
    x: float
    y: float


class Verdict(Settings):
    """A defense's worst case in one threat model.

    metrics: those of `set_by`: the pooled frames, or the attack whose mAP is lower yet.
    certified_map: a lower bound on mAP, where the defense proves one.
    detection_rate: for an alarm, the least share of frames in which it caught an attack.
    within: the threat model that holds this one as a part, if the study has one.
    inconclusive: why the figure says little. It is empty if there is no such reason.
    not_tried: what an attacker could do that none of these attacks did.
    spots: where the winning patches sat, in a sample of the frames.
    """

    defense: str
    threat: str
    attacks: list[str]
    set_by: str
    metrics: Metrics
    interval: Interval | None
    most_hallucinations: float
    unconverged: list[str]
    certified_map: float | None = None
    detection_rate: float | None = None
    within: str | None = None
    inconclusive: list[str] = Field(default=[])
    not_tried: list[str] = Field(default=[])
    spots: list[Spot] = Field(default=[])


class Bootstrap:
    """Draws of whole scenes. The same draws serve every figure, so that figures stay paired."""

    def __init__(self, scenes: Sequence[str]) -> None:
        names, self._scene_of_frame = np.unique(scenes, return_inverse=True)
        chances = np.full(len(names), 1 / len(names))
        self._counts = np.random.default_rng(0).multinomial(len(names), chances, _DRAWS)

    def maps(self, frames: Sequence[FrameScore]) -> np.ndarray:
        """The mAP in each draw, or NaN where it holds no object."""
        by_class = average_precisions(frames, self._counts[:, self._scene_of_frame])
        precisions = np.reshape(list(by_class.values()), (-1, _DRAWS))
        classes = np.isfinite(precisions).sum(axis=0)
        return np.nansum(precisions, axis=0) / np.where(classes, classes, np.nan)

    def interval(self, maps: np.ndarray) -> Interval | None:
        """The middle 95%. Too few scenes give none."""
        if self._counts.shape[1] < FEWEST_SCENES or np.isnan(maps).all():
            return None
        low, high = np.nanpercentile(maps, [2.5, 97.5]).tolist()
        return low, high


def worst_attacks(scores: Mapping[str, Sequence[FrameScore]]) -> list[str]:
    """For each frame, the attack that did the most damage."""
    damage = np.array([[score.damage for score in frames] for frames in scores.values()])
    return [list(scores)[index] for index in damage.argmax(axis=0)]


def judge(
    defense: str,
    threat: str,
    scores: Mapping[str, Sequence[FrameScore]],
    drawn_maps: Sequence[np.ndarray],
    bootstrap: Bootstrap,
    unconverged: list[str],
    classes: Classes,
) -> tuple[Verdict, list[str]]:
    """The worst case, and for each frame the attack that goes into it.

    `scores` holds each attack's frames, and `drawn_maps` each attack's `Bootstrap.maps`.
    """
    pools = [worst_attacks(scores), _costliest_attacks(scores)]
    pooled = [[scores[attack][frame] for frame, attack in enumerate(pool)] for pool in pools]
    candidates = [(name, [name] * len(frames), frames) for name, frames in scores.items()]
    candidates += [(POOLED, *each) for each in zip(pools, pooled, strict=True)]
    set_by, winners, metrics = min(
        ((name, winners, summarise(frames, classes)) for name, winners, frames in candidates),
        key=lambda candidate: candidate[2].map or 0,
    )
    counts = [[score.hallucinations for score in frames] for frames in scores.values()]
    verdict = Verdict(
        defense=defense,
        threat=threat,
        attacks=list(scores),
        set_by=set_by,
        metrics=metrics,
        interval=bootstrap.interval(np.min([*drawn_maps, *map(bootstrap.maps, pooled)], axis=0)),
        most_hallucinations=float(np.max(counts, axis=0).mean()),
        unconverged=unconverged,
    )
    return verdict, winners


def _costliest_attacks(scores: Mapping[str, Sequence[FrameScore]]) -> list[str]:
    """For each frame, the attack that takes the most from mAP, with the other frames as they are.

    A false box costs as many true ones of its class as it outranks, and a rare class counts more.
    """
    pooled = [scores[attack][frame] for frame, attack in enumerate(worst_attacks(scores))]
    labels, hits, values = (
        np.concatenate([getattr(frame, name) for frame in pooled])
        for name in ("labels", "hits", "scores")
    )
    objects = np.concatenate([frame.object_labels for frame in pooled])
    costs = np.zeros((len(scores), len(pooled)))
    for row, frames in zip(costs, scores.values(), strict=True):
        owners = np.repeat(np.arange(len(frames)), [len(frame.labels) for frame in frames])
        own_labels, own_hits, own_values = (
            np.concatenate([getattr(frame, name) for frame in frames])
            for name in ("labels", "hits", "scores")
        )
        for label, count in zip(*np.unique(objects, return_counts=True), strict=True):
            true, every = (np.sort(values[(labels == label) & kept]) for kept in (hits, True))
            # At each true box: the precision, and what one more false box above it takes from that.
            ranks = len(every) - np.searchsorted(every, true)
            precision = np.arange(len(true), 0, -1) / ranks
            taken = np.append(0, np.cumsum(precision / (ranks + 1)))
            own = own_labels == label
            below = np.searchsorted(true, own_values[own])
            worth = np.append(precision, 1)[below]
            np.add.at(row, owners[own], np.where(own_hits[own], -worth, taken[below]) / count)
    return [list(scores)[index] for index in costs.argmax(axis=0)]
