"""Frames, the objects in them, and what a detector reports of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import cv2
import numpy as np

from armory_clamp.classes import ANY_CLASS, CARLA, Classes, translation
from armory_clamp.depth import Depth
from armory_clamp.site import PatchSite


@dataclass(frozen=True, eq=False)
class Objects:
    """Nx4 float32 boxes (x1, y1, x2, y2, in pixels) and their N int64 labels."""

    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4), np.float32))
    labels: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    @classmethod
    def of(cls, boxes: object, labels: object) -> Objects:
        """From lists or arrays of any number type."""
        return cls(np.array(boxes, np.float32).reshape(-1, 4), np.array(labels, np.int64).ravel())

    def __add__(self, other: Objects) -> Objects:
        return Objects(np.vstack([self.boxes, other.boxes]), np.r_[self.labels, other.labels])

    def where(self, index: Any) -> Objects:
        """Those that a mask, a slice or some indices pick."""
        return Objects(self.boxes[index], self.labels[index])

    def relabelled(self, labels: Mapping[int, int]) -> Objects:
        """The objects whose label is a key of `labels`, under their new label."""
        kept = np.isin(self.labels, list(labels))
        return Objects.of(self.boxes[kept], [labels[old] for old in self.labels[kept].tolist()])


@dataclass(frozen=True, eq=False)
class Detections:
    """Nx4 float32 boxes (x1, y1, x2, y2, in pixels), N int64 labels and N scores in 0-1.

    `classes` names the labels. Index it as an array: `found[found.scores > 0.5]`.
    """

    boxes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    classes: Classes

    @classmethod
    def of(cls, found: Mapping[str, Any], classes: Classes) -> Self:
        """From the `boxes`, `labels` and `scores` that ART and torchvision give, on any device."""
        boxes, labels, scores = (
            value if isinstance(value, np.ndarray | list) else value.tolist()
            for value in (found["boxes"], found["labels"], found["scores"])
        )
        objects = Objects.of(boxes, labels)
        return cls(objects.boxes, objects.labels, np.array(scores, np.float32).ravel(), classes)

    @classmethod
    def joined(cls, parts: Sequence[Detections]) -> Self:
        """All the boxes of one or more results of the same detector."""
        fields = ("boxes", "labels", "scores")
        joined = {name: np.concatenate([getattr(part, name) for part in parts]) for name in fields}
        return cls.of(joined, parts[0].classes)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> Self:
        boxes, labels, scores = self.boxes[index], self.labels[index], self.scores[index]
        return replace(self, boxes=boxes, labels=labels, scores=scores)

    @property
    def names(self) -> np.ndarray:
        """Each box's class name."""
        return np.array([self.classes.get(label, "") for label in self.labels.tolist()], str)

    def overlaps(self, other: Detections | Objects) -> np.ndarray:
        """NxM: the IoU of each of these boxes with each of `other`'s."""
        return box_iou(self.boxes, other.boxes)

    def suppressed(self, iou: float = 0.5) -> Self:
        """After non-maximum suppression within each class, with the highest score first."""
        found = self[np.argsort(-self.scores, kind="stable")]
        rivals = (found.overlaps(found) > iou) & (found.labels[:, None] == found.labels)
        return found[unrivalled(rivals)]

    def as_dict(self) -> dict[str, np.ndarray]:
        """As ART's `predict` gives them."""
        return {"boxes": self.boxes, "labels": self.labels, "scores": self.scores}


@dataclass(frozen=True, eq=False)
class Frame:
    """One HxWx3 uint8 RGB picture and what is known about it.

    `classes` names the labels of `objects`. Detections inside `crowds` count neither way, if they
    have that region's label or the region's is `ANY_CLASS`. Frames of one `scene`, such as two
    views of it, are not independent evidence.
    """

    name: str
    rgb: np.ndarray
    depth: Depth | None = None
    objects: Objects = field(default_factory=Objects)
    crowds: Objects = field(default_factory=Objects)
    site: PatchSite | None = None
    scene: str | None = None
    classes: Classes = field(default_factory=lambda: CARLA)

    def levels(self) -> np.ndarray:
        """HxWx3 or, with depth, HxWx6 uint8."""
        return self.rgb if self.depth is None else np.dstack([self.rgb, self.depth.channels()])

    def as_input(self) -> np.ndarray:
        """`levels` as float32 in 0-1: what estimators take."""
        return self.levels() / np.float32(255)

    def with_levels(self, levels: np.ndarray) -> Self:
        """The frame that shows these `levels`. Depth that is unchanged keeps its precision."""
        depth = self.depth and self.depth.with_channels(levels[..., 3:])
        return replace(self, rgb=np.ascontiguousarray(levels[..., :3]), depth=depth)

    def with_classes(self, classes: Classes) -> Self:
        """Labelled with other classes, matched by name. Objects that match none are dropped."""
        labels = translation(self.classes, classes)
        crowds = self.crowds.relabelled(labels | {ANY_CLASS: ANY_CLASS})
        return replace(
            self, objects=self.objects.relabelled(labels), crowds=crowds, classes=classes
        )


def box_areas(boxes: np.ndarray) -> np.ndarray:
    """The N areas of Nx4 boxes, in float64."""
    return (boxes[:, 2:].astype(np.float64) - boxes[:, :2]).prod(axis=1)


def middle_thirds(boxes: np.ndarray) -> np.ndarray:
    """Of Nx4 boxes, in whole pixels, and never empty."""
    return (boxes + (np.roll(boxes, 2, axis=1) - boxes) / 3).astype(int) + np.array([0, 0, 1, 1])


def box_intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """NxM: the area that each of Nx4 boxes shares with each of Mx4."""
    ends = np.minimum(first[:, None, 2:], second[:, 2:]).astype(np.float64)
    return (ends - np.maximum(first[:, None, :2], second[:, :2])).clip(0).prod(axis=2)


def box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """NxM: the intersection over union of each of Nx4 boxes with each of Mx4."""
    shared = box_intersections(first, second)
    return shared / np.maximum(box_areas(first)[:, None] + box_areas(second) - shared, 1e-12)


def unrivalled(rivals: np.ndarray) -> np.ndarray:
    """Greedy suppression: which of N ranked boxes stay, given NxN bools of which pairs clash."""
    kept = np.ones(len(rivals), bool)
    for index in range(len(rivals)):
        if kept[index]:
            kept[index + 1 :] &= ~rivals[index, index + 1 :]
    return kept


def mean_in_boxes(values: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """The mean of an HxW map in each of Nx4 boxes of whole pixels inside it; 0 in an empty one."""
    (left, top, right, bottom), total = boxes.T, cv2.integral(values)
    held = total[bottom, right] - total[top, right] - total[bottom, left] + total[top, left]
    return held / np.maximum((right - left) * (bottom - top), 1)
