"""What a frame is."""

from dataclasses import dataclass, field

import cv2
import numpy as np

from armory_clamp.depth import Depth
from armory_clamp.site import PatchSite

CLASSES = {"pedestrian": 1, "vehicle": 2, "traffic_light": 3}
PATCH_CLASS = 4  # Armory's releases label the green screen itself

Detections = dict[str, np.ndarray]  # as ART gives them: `boxes`, `labels` and `scores`


@dataclass(frozen=True, eq=False)
class Objects:
    """Nx4 float32 boxes (x1, y1, x2, y2) and their N int64 labels."""

    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4), np.float32))
    labels: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    @classmethod
    def of(cls, boxes: object, labels: object) -> "Objects":
        return cls(np.array(boxes, np.float32).reshape(-1, 4), np.array(labels, np.int64).ravel())


@dataclass(frozen=True, eq=False)
class Frame:
    """One HxWx3 uint8 RGB picture and what is known about it.

    `crowds` are regions with too many objects to label; detections there count neither way.
    Frames of one `scene`, such as two views of it, are not independent evidence.
    """

    name: str
    rgb: np.ndarray
    depth: Depth | None = None
    objects: Objects = field(default_factory=Objects)
    crowds: Objects = field(default_factory=Objects)
    site: PatchSite | None = None
    scene: str | None = None

    def levels(self) -> np.ndarray:
        """HxWx3 or, with depth, HxWx6 uint8."""
        return self.rgb if self.depth is None else np.dstack([self.rgb, self.depth.channels()])

    def as_input(self) -> np.ndarray:
        """`levels` as float32 in 0-1: what estimators take."""
        return self.levels() / np.float32(255)


def mean_in_boxes(values: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """The mean of an HxW map in each of Nx4 boxes of whole pixels inside it; 0 in an empty one."""
    (left, top, right, bottom), total = boxes.T, cv2.integral(values)
    held = total[bottom, right] - total[top, right] - total[bottom, left] + total[top, left]
    return held / np.maximum((right - left) * (bottom - top), 1)
