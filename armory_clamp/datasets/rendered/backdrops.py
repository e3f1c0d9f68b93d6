"""Recorded depth maps with masks: scenes to draw into, and objects to cut out of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import read_array
from armory_clamp.classes import CARLA
from armory_clamp.datasets.rendered.camera import Camera
from armory_clamp.depth import Depth
from armory_clamp.ground import find_ground

_LEAST_PIXELS = 200  # of an object that is worth cutting out
_MOST_HIDDEN = 0.15  # of its outline


@dataclass(frozen=True, eq=False)
class CutOut:
    """An object's hxw depth behind its own middle, in metres, with NaN around it.

    pixel: the metres that one of its pixels spans.
    clearance: the metres between it and the ground.
    """

    label: int
    relief: np.ndarray
    pixel: float
    clearance: float


@dataclass(frozen=True, eq=False)
class Backdrop:
    """HxW log depth from a level camera, and each pixel's owner as in a `DepthBuffer`."""

    levels: np.ndarray
    owners: np.ndarray
    labels: list[int]
    camera: Camera

    @classmethod
    def read(cls, path: Path) -> Backdrop:
        """A file in `depth/`, with the masks of its name in `classes/` and `objects/` beside it.

        The camera is CARLA's default, with a field of view of 90 degrees.
        """
        depth = Depth.of(read_array(path))
        classes, owners = (
            read_array(path.parents[1] / n / path.name) for n in ("classes", "objects")
        )
        levels = depth.log_grey()
        if not levels.shape == classes.shape == owners.shape:
            raise InputError(f"{path}: its masks must be grey pictures of the same size")
        if not (ground := find_ground(levels)) or ground.down <= 0:
            raise InputError(f"{path}: shows no ground from a level camera")
        labels = np.zeros(int(owners.max()) + 1, int)
        labels[owners] = classes
        owners = np.where(np.isin(labels[owners], list(CARLA)), owners, 0).astype(np.int32)
        focal = levels.shape[1] / 2
        horizon = -(ground.across * focal + ground.offset) / ground.down
        camera = Camera(focal, (focal, horizon), 1 / (ground.down * focal))
        return cls(levels, owners, labels[1:].tolist(), camera)

    def cut_outs(self) -> Iterator[CutOut]:
        """The objects that are large, whole and in front."""
        metres, inside = Depth(self.levels, "log").metres(), np.ones((3, 3), np.uint8)
        for owner, label in enumerate(self.labels, start=1):
            own = self.owners == owner
            if own.sum() < _LEAST_PIXELS or own[:, [0, -1]].any() or own[[0, -1]].any():
                continue
            left, top, width, height = cv2.boundingRect(own.view(np.uint8))
            middle = float(np.median(metres[own]))
            around = metres[cv2.dilate(own.view(np.uint8), inside).view(bool) & ~own]
            if (around < 0.9 * middle).mean() > _MOST_HIDDEN or self.levels[own].min() <= 1:
                continue
            relief = np.where(own, metres - middle, np.nan)[top : top + height, left : left + width]
            pixel = middle / self.camera.focal
            clearance = self.camera.height - (top + height - self.camera.centre[1]) * pixel
            yield CutOut(label, relief.clip(-3, 6).astype(np.float32), pixel, clearance)


def read_backdrops(folder: Path) -> list[Backdrop]:
    if not (files := sorted((folder / "depth").glob("*.png"))):
        raise InputError(f"{folder}: expected PNG files in depth/, classes/ and objects/")
    return list(map(Backdrop.read, files))
