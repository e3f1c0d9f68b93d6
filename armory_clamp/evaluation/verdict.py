"""A defense's worst case over the attacks of one threat model."""

from collections.abc import Mapping, Sequence

import numpy as np

from armory_clamp._support.settings import Settings
from armory_clamp.classes import Classes
from armory_clamp.metrics import FrameScore, Metrics, average_precisions, summarise

Interval = tuple[float, float]
POOLED = "each frame's worst"
FEWEST_SCENES = 5  # a bootstrap of fewer gives an interval that is far too narrow
_DRAWS = 1000


class Verdict(Settings):
    """A defense's worst case in one threat model.

    metrics: those of `set_by`: the pooled frames, or the attack whose mAP is lower yet.
    certified_map: a lower bound on mAP, where the defense proves one.
    detection_rate: for an alarm, the least share of frames in which it caught an attack.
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
) -> Verdict:
    """`scores` holds each attack's frames, and `drawn_maps` each attack's `Bootstrap.maps`."""
    pooled = [scores[attack][frame] for frame, attack in enumerate(worst_attacks(scores))]
    candidates = [
        (name, summarise(frames, classes)) for name, frames in [*scores.items(), (POOLED, pooled)]
    ]
    set_by, metrics = min(candidates, key=lambda candidate: candidate[1].map or 0)
    counts = [[score.hallucinations for score in frames] for frames in scores.values()]
    return Verdict(
        defense=defense,
        threat=threat,
        attacks=list(scores),
        set_by=set_by,
        metrics=metrics,
        interval=bootstrap.interval(np.min([*drawn_maps, bootstrap.maps(pooled)], axis=0)),
        most_hallucinations=float(np.max(counts, axis=0).mean()),
        unconverged=unconverged,
    )
