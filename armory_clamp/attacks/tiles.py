"""Pictures of real objects, cut from frames and laid out in a grid."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import cv2
import numpy as np
from torch import Tensor

from armory_clamp.attacks.parameterisations import Parameterisation
from armory_clamp.attacks.problem import PatchProblem
from armory_clamp.defenses.view import to_levels, to_tensor
from armory_clamp.frame import Frame, box_areas

_CONTEXT = 0.15  # of an object's size, kept around it
_LONGEST_SIDE = 96
_PER_CLASS = 8


def tiles_for(problem: PatchProblem, pictures: Sequence[np.ndarray]) -> Tiles:
    """Of `pictures` or, without any, of the objects in the attacked frame."""
    own = Frame("", to_levels(problem.renderer.clean.rgb), objects=problem.situation.objects)
    # An object needs a little more room than an invented one, for its surroundings.
    cell = round(problem.situation.cell * problem.rng.choice([1.25, 1.7, 2.5]))
    return Tiles(pictures or cut_outs([own]), problem.renderer.shape, cell, problem.rng)


class Tiles(Parameterisation):
    """A grid of about `cell` pixels, with one of `pictures` in each tile."""

    def __init__(
        self,
        pictures: Sequence[np.ndarray],
        shape: tuple[int, int],
        cell: int,
        rng: np.random.Generator,
    ) -> None:
        self.pictures, self.rng = pictures, rng
        rows, columns = (
            np.linspace(0, side, max(1, round(side / cell)) + 1).astype(int) for side in shape
        )
        self.tiles = [
            np.s_[:, top:bottom, left:right]
            for top, bottom in pairwise(rows)
            for left, right in pairwise(columns)
        ]

    def start(self, noise: Tensor) -> Tensor:
        for number in range(len(self.tiles)):
            noise = self.refilled(noise, number)
        return noise

    def refilled(self, patch: Tensor, number: int) -> Tensor:
        """With another picture in one tile."""
        tile = self.tiles[number]
        if not self.pictures:
            return patch
        patch, picture = patch.clone(), self.pictures[self.rng.choice(len(self.pictures))]
        patch[tile] = to_tensor(_fitted(picture, *patch[tile].shape[1:]))[0]
        return patch


def cut_outs(frames: Sequence[Frame]) -> list[np.ndarray]:
    """hxwx3 uint8 pictures of the largest objects of each class, with a little around them."""
    found: dict[int, list[tuple[float, np.ndarray]]] = defaultdict(list)
    for frame in frames:
        boxes = frame.objects.boxes
        margins = np.tile(boxes[:, 2:] - boxes[:, :2], 2) * _CONTEXT * [-1, -1, 1, 1]
        for box, area, label in zip(
            boxes + margins, box_areas(boxes), frame.objects.labels, strict=True
        ):
            left, top, right, bottom = np.rint(box).clip(0).astype(int)
            if (picture := frame.rgb[top:bottom, left:right]).size:
                found[label].append((area, _shrunk(picture, _LONGEST_SIDE, _LONGEST_SIDE)))
    largest = (sorted(own, key=lambda each: -each[0])[:_PER_CLASS] for own in found.values())
    return [picture for own in largest for _, picture in own]


def _shrunk(picture: np.ndarray, height: int, width: int) -> np.ndarray:
    scale = min(1, height / picture.shape[0], width / picture.shape[1])
    size = [max(1, int(side * scale)) for side in picture.shape[1::-1]]
    return cv2.resize(picture, size, interpolation=cv2.INTER_AREA)


def _fitted(picture: np.ndarray, height: int, width: int) -> np.ndarray:
    """In the middle of a tile of this size, with its edges drawn out to fill the rest."""
    picture = _shrunk(picture, height, width)
    rows, columns = height - picture.shape[0], width - picture.shape[1]
    around = (rows // 2, rows - rows // 2), (columns // 2, columns - columns // 2), (0, 0)
    return np.pad(picture, around, "edge")
