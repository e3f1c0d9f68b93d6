"""The paper's five metrics (§5.1.4), unrounded. `docs/metrics.md` compares them with Armory's."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from armory_clamp.frame import CLASSES, Objects
from armory_clamp.settings import Settings

IOU = 0.5
CONFIDENT = 0.5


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
    object_labels, labels, scores, hits = (
        np.concatenate([getattr(frame, field) for frame in frames])
        for field in ("object_labels", "labels", "scores", "hits")
    )
    precisions = {
        name: _average_precision(scores[labels == label], hits[labels == label], count)
        for name, label in CLASSES.items()
        if (count := int((object_labels == label).sum()))
    }
    with_objects = [frame for frame in frames if len(frame.object_labels)]
    return Metrics(
        map=_mean(precisions.values()),
        ap_per_class=precisions,
        disappearance_rate=_mean(frame.disappeared.mean() for frame in with_objects),
        hallucinations_per_image=float(np.mean([frame.hallucinations for frame in frames])),
        misclassification_rate=_mean(frame.misclassified.mean() for frame in with_objects),
        true_positive_rate=_mean(frame.found.mean() for frame in with_objects),
    )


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


def _average_precision(scores: np.ndarray, hits: np.ndarray, objects: int) -> float:
    """The area under the precision envelope. Equal scores count together, whatever their order."""
    order = np.argsort(-scores)
    last_of_score = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    found = np.cumsum(hits[order])[last_of_score]
    envelope = np.maximum.accumulate((found / (last_of_score + 1))[::-1])[::-1]
    return float(envelope @ np.diff(found, prepend=0) / objects)


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return float(np.mean(listed)) if listed else None
