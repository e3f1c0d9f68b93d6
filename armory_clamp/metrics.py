"""The paper's five metrics (§5.1.4), unrounded, and COCO's AP. `docs/metrics.md` defines them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from armory_clamp._support.settings import Settings
from armory_clamp.classes import ANY_CLASS, CARLA, Classes
from armory_clamp.frame import Detections, Objects, box_areas, box_intersections, box_iou

IOU = 0.5
CONFIDENT = 0.5
_VALUES_AT_ONCE = 250_000
_COCO_IOUS = np.linspace(0.5, 0.95, 10)
_COCO_RECALLS = np.linspace(0, 1, 101)
_COCO_MOST_DETECTIONS = 100  # of each class in each frame


class Metrics(Settings):
    """Figures over many frames. One is None where no frame holds an object, or if not asked for."""

    map: float | None
    ap_per_class: dict[str, float]
    disappearance_rate: float | None
    hallucinations_per_image: float
    misclassification_rate: float | None
    true_positive_rate: float | None
    coco_ap: float | None = None
    coco_ap50: float | None = None


@dataclass(frozen=True, eq=False)
class Matches:
    """The labels and scores of the detections that count, and which of them hit an object."""

    labels: np.ndarray
    scores: np.ndarray
    hits: np.ndarray


@dataclass(frozen=True, eq=False)
class FrameScore(Matches):
    """One frame's detections, matched with its objects. Scores of frames pool in any order."""

    object_labels: np.ndarray
    found: np.ndarray  # this and the next two are per object, from confident detections
    misclassified: np.ndarray
    disappeared: np.ndarray
    hallucinations: int
    coco: tuple[Matches, ...] = ()  # at each of COCO's IoU thresholds

    @property
    def damage(self) -> float:
        """The squared error of the scores: a false box should have 0, and each object 1."""
        missed = len(self.object_labels) - int(self.hits.sum())
        return float(np.square(self.scores.astype(np.float64) - self.hits).sum()) + missed


def score_frame(
    objects: Objects, detections: Detections, crowds: Objects | None = None, coco: bool = False
) -> FrameScore:
    """Match detections with the objects that are there. Both must use the same labels.

    With `coco`, also keep what `summarise` needs for COCO's AP.
    """
    ranked, crowds = detections[np.argsort(-detections.scores, kind="stable")], crowds or Objects()
    iou, same_class = box_iou(ranked.boxes, objects.boxes), ranked.labels[:, None] == objects.labels
    in_crowd = share_in_crowds(ranked, crowds)

    def matches(threshold: float, allowed: np.ndarray | bool = True) -> Matches:
        hits = _match(iou * same_class, threshold)
        counted = (hits | (in_crowd < threshold)) & allowed
        return Matches(ranked.labels[counted], ranked.scores[counted], hits[counted])

    at_cocos_thresholds = []
    if coco:
        place_in_class = np.tril(ranked.labels[:, None] == ranked.labels).sum(axis=1)
        allowed = place_in_class <= _COCO_MOST_DETECTIONS
        at_cocos_thresholds = [matches(threshold, allowed) for threshold in _COCO_IOUS]
    confident = ranked.scores > CONFIDENT
    overlaps = (iou > IOU) & confident[:, None]
    return FrameScore(
        **vars(matches(IOU)),
        object_labels=objects.labels,
        found=(overlaps & same_class).any(axis=0),
        misclassified=(overlaps & ~same_class).any(axis=0),
        disappeared=overlaps.sum(axis=0) == 0,
        hallucinations=int((confident & ~overlaps.any(axis=1) & (in_crowd < IOU)).sum()),
        coco=tuple(at_cocos_thresholds),
    )


def share_in_crowds(found: Detections, crowds: Objects) -> np.ndarray:
    """For each box, the most of its area that lies in one crowd which applies to it."""
    applies = (found.labels[:, None] == crowds.labels) | (crowds.labels == ANY_CLASS)
    shared = (box_intersections(found.boxes, crowds.boxes) * applies).max(axis=1, initial=0)
    return shared / np.maximum(box_areas(found.boxes), 1e-12)


def summarise(frames: Sequence[FrameScore], classes: Classes = CARLA) -> Metrics:
    """The figures of one or more frames. `classes` names the labels of their objects."""
    once = average_precisions(frames, np.ones((1, len(frames))))
    precisions = {classes[label]: float(ap[0]) for label, ap in once.items()}
    with_objects = [frame for frame in frames if len(frame.object_labels)]
    coco = _coco_precisions(frames)
    return Metrics(
        map=_mean(precisions.values()),
        ap_per_class=precisions,
        disappearance_rate=_mean(frame.disappeared.mean() for frame in with_objects),
        hallucinations_per_image=float(np.mean([frame.hallucinations for frame in frames])),
        misclassification_rate=_mean(frame.misclassified.mean() for frame in with_objects),
        true_positive_rate=_mean(frame.found.mean() for frame in with_objects),
        coco_ap=_mean(coco),
        coco_ap50=_mean(coco[:1]),
    )


def average_precisions(frames: Sequence[FrameScore], weights: np.ndarray) -> dict[int, np.ndarray]:
    """For each label that has objects, its AP in each of D draws, or NaN if the draw has none.

    `weights` (DxN) says how often each of the N frames counts in each draw.
    """
    pooled = _pooled(frames)
    owners = np.repeat(np.arange(len(frames)), [len(frame.labels) for frame in frames])
    object_labels = np.concatenate([frame.object_labels for frame in frames])
    object_owners = np.repeat(np.arange(len(frames)), [len(each.object_labels) for each in frames])
    precisions = {}
    for label in np.unique(object_labels).tolist():
        own = np.flatnonzero(pooled.labels == label)
        own = own[np.argsort(-pooled.scores[own])]
        step = max(1, _VALUES_AT_ONCE // max(1, len(own)))
        areas = [
            _area(pooled.scores[own], pooled.hits[own], weights[at : at + step, owners[own]])
            for at in range(0, len(weights), step)
        ]
        objects = weights @ np.bincount(object_owners[object_labels == label], None, len(frames))
        precisions[label] = np.concatenate(areas) / np.where(objects > 0, objects, np.nan)
    return precisions


def _coco_precisions(frames: Sequence[FrameScore]) -> list[float]:
    """COCO's mean over classes of AP at 101 recalls, for each of its IoU thresholds."""
    labels, counts = np.unique(
        np.concatenate([frame.object_labels for frame in frames]), return_counts=True
    )
    means = []
    for matches in zip(*(frame.coco for frame in frames), strict=True):
        pooled, precisions = _pooled(matches), []
        order = np.argsort(-pooled.scores, kind="stable")
        for label, count in zip(labels, counts, strict=True):
            found = pooled.hits[order][pooled.labels[order] == label].cumsum()
            precision = np.append(found / np.arange(1, len(found) + 1), 0)
            envelope = np.maximum.accumulate(precision[::-1])[::-1]
            precisions.append(envelope[np.searchsorted(found / count, _COCO_RECALLS)].mean())
        means += [float(np.mean(precisions))] if precisions else []
    return means


def _pooled(frames: Sequence[Matches]) -> Matches:
    fields = ("labels", "scores", "hits")
    return Matches(*(np.concatenate([getattr(each, name) for each in frames]) for name in fields))


def _match(iou: np.ndarray, threshold: float) -> np.ndarray:
    """As COCO does: best score first, each detection takes the best object that is still free."""
    hits, free = np.zeros(len(iou), bool), np.ones(iou.shape[1], bool)
    for detection in np.flatnonzero((iou >= threshold).any(axis=1)):
        available = iou[detection] * free
        best = len(available) - 1 - available[::-1].argmax()  # COCO breaks ties towards the last
        if available[best] >= threshold:
            hits[detection], free[best] = True, False
    return hits


def _area(scores: np.ndarray, hits: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Under the precision envelope, in hits, for falling scores. Equal scores count together."""
    last_of_score = np.flatnonzero(np.diff(scores, append=-np.inf))
    found, reported = (np.cumsum(each, 1)[:, last_of_score] for each in (counts * hits, counts))
    envelope = np.maximum.accumulate((found / np.maximum(reported, 1))[:, ::-1], axis=1)[:, ::-1]
    return (envelope * np.diff(found, prepend=0)).sum(axis=1)


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return float(np.mean(listed)) if listed else None
