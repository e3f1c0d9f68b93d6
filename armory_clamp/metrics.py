"""The paper's five metrics (§5.1.4), unrounded. `docs/metrics.md` compares them with Armory's."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from armory_clamp._support.settings import Settings
from armory_clamp.frame import CLASSES, Objects

IOU = 0.5
CONFIDENT = 0.5
_VALUES_AT_ONCE = 250_000


class Metrics(Settings):
    """A figure is None where no frame holds an object."""

    map: float | None
    ap_per_class: dict[str, float]
    disappearance_rate: float | None
    hallucinations_per_image: float
    misclassification_rate: float | None
    true_positive_rate: float | None


@dataclass(frozen=True, eq=False)
class FrameScore:
    """One frame's detections, matched with its objects. Scores of frames pool in any order."""

    object_labels: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    hits: np.ndarray
    found: np.ndarray  # this and the next two are per object, from confident detections
    misclassified: np.ndarray
    disappeared: np.ndarray
    hallucinations: int

    @property
    def damage(self) -> float:
        """The squared error of the scores: a false box should have 0, and each object 1."""
        missed = len(self.object_labels) - int(self.hits.sum())
        return float(np.square(self.scores.astype(np.float64) - self.hits).sum()) + missed


def score_frame(
    objects: Objects, detections: Mapping[str, np.ndarray], crowds: Objects | None = None
) -> FrameScore:
    """Match ART's `boxes`, `labels` and `scores` with the objects, over the three classes."""
    known = list(CLASSES.values())
    real = np.isin(objects.labels, known)
    object_boxes, object_labels = objects.boxes[real], objects.labels[real]
    order = np.argsort(-detections["scores"], kind="stable")
    order = order[np.isin(detections["labels"][order], known)]
    boxes, labels, scores = (detections[key][order] for key in ("boxes", "labels", "scores"))

    shared = _intersections(boxes, object_boxes)
    iou = shared / np.maximum(_areas(boxes)[:, None] + _areas(object_boxes) - shared, 1e-12)
    same_class = labels[:, None] == object_labels
    hits = _match(iou * same_class)

    crowds = crowds or Objects()
    in_crowd = _intersections(boxes, crowds.boxes) >= IOU * _areas(boxes)[:, None]
    excused = (in_crowd & (labels[:, None] == crowds.labels)).any(axis=1)
    counted = hits | ~excused

    confident = scores > CONFIDENT
    overlaps = (iou > IOU) & confident[:, None]
    return FrameScore(
        object_labels,
        labels[counted],
        scores[counted],
        hits[counted],
        found=(overlaps & same_class).any(axis=0),
        misclassified=(overlaps & ~same_class).any(axis=0),
        disappeared=~overlaps.any(axis=0),
        hallucinations=int((confident & ~overlaps.any(axis=1) & ~excused).sum()),
    )


def summarise(frames: Sequence[FrameScore]) -> Metrics:
    once = average_precisions(frames, np.ones((1, len(frames))))[:, 0].tolist()
    precisions = {name: ap for name, ap in zip(CLASSES, once, strict=True) if not np.isnan(ap)}
    with_objects = [frame for frame in frames if len(frame.object_labels)]
    return Metrics(
        map=_mean(precisions.values()),
        ap_per_class=precisions,
        disappearance_rate=_mean(frame.disappeared.mean() for frame in with_objects),
        hallucinations_per_image=float(np.mean([frame.hallucinations for frame in frames])),
        misclassification_rate=_mean(frame.misclassified.mean() for frame in with_objects),
        true_positive_rate=_mean(frame.found.mean() for frame in with_objects),
    )


def average_precisions(frames: Sequence[FrameScore], weights: np.ndarray) -> np.ndarray:
    """AP by class and draw, or NaN without objects. `weights` counts each frame in each draw."""
    labels, scores, hits = (
        np.concatenate([getattr(frame, field) for frame in frames])
        for field in ("labels", "scores", "hits")
    )
    owners = np.repeat(np.arange(len(frames)), [len(frame.labels) for frame in frames])
    precisions = np.empty((len(CLASSES), len(weights)))
    for row, label in zip(precisions, CLASSES.values(), strict=True):
        own = np.flatnonzero(labels == label)
        own = own[np.argsort(-scores[own])]
        objects = weights @ [(frame.object_labels == label).sum() for frame in frames]
        step = max(1, _VALUES_AT_ONCE // max(1, len(own)))
        for draws in (slice(start, start + step) for start in range(0, len(weights), step)):
            row[draws] = _area(scores[own], hits[own], weights[draws][:, owners[own]])
        row /= np.where(objects > 0, objects, np.nan)
    return precisions


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:].astype(np.float64) - boxes[:, :2]).prod(axis=1)


def _intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    ends = np.minimum(first[:, None, 2:], second[:, 2:]).astype(np.float64)
    return (ends - np.maximum(first[:, None, :2], second[:, :2])).clip(0).prod(axis=2)


def _match(iou: np.ndarray) -> np.ndarray:
    """As COCO does: best score first, each detection takes the best object that is still free."""
    hits, free = np.zeros(len(iou), bool), np.ones(iou.shape[1], bool)
    for detection in np.flatnonzero((iou >= IOU).any(axis=1)):
        available = iou[detection] * free
        best = len(available) - 1 - available[::-1].argmax()  # COCO breaks ties towards the last
        if available[best] >= IOU:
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
