"""The things that scenes are put together from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.random import Generator

from armory_clamp._support.errors import InputError
from armory_clamp.datasets.rendered import furniture, vehicles
from armory_clamp.datasets.rendered.meshes import Mesh, block, joined
from armory_clamp.datasets.rendered.people import person

_FOLDERS = ("pedestrian", "vehicle", "bicycle", "traffic_light", "building", "other")


@dataclass(frozen=True)
class Stock:
    """Meshes of each kind. Making them is slow, so each is drawn many times, turned and scaled."""

    people: list[Mesh]
    cars: list[Mesh]
    two_wheelers: list[Mesh]
    lights: list[Mesh]
    scenery: list[Mesh]
    trees: list[Mesh]
    buildings: list[Mesh]

    @classmethod
    def make(cls, rng: Generator, folder: Path | None = None, count: int = 300) -> Self:
        """`count` of each kind. Some are from `folder`, which has a folder of meshes for a kind."""
        given = {
            kind: [Mesh.read(file) for file in sorted((folder / kind).glob("*.ply"))]
            if folder
            else []
            for kind in _FOLDERS
        }
        if folder and not any(given.values()):
            raise InputError(f"{folder}: expected PLY files in any of {', '.join(_FOLDERS)}")

        def some(kind: str, share: float) -> list[Mesh | None]:
            return [
                given[kind][rng.integers(len(given[kind]))]
                if given[kind] and rng.random() < share
                else None
                for _ in range(count)
            ]

        return cls(
            [(each or person(rng)).as_object() for each in some("pedestrian", 0.35)],
            [
                vehicles.glazed(each, rng).as_object() if each else vehicles.car(rng)
                for each in some("vehicle", 0.4)
            ],
            [vehicles.two_wheeler(rng, each) for each in some("bicycle", 0.4)],
            [furniture.traffic_lights(rng, each) for each in some("traffic_light", 0.1)],
            [each or furniture.scenery(rng) for _ in range(3) for each in some("other", 0.08)],
            [furniture.tree(rng) for _ in range(count // 2 + 1)],
            [
                _set_back(each) if each else furniture.building(rng)
                for each in some("building", 0.12)
            ],
        )


def _set_back(building: Mesh) -> Mesh:
    """With its front at x = 0, and a core, since some are only shells."""
    turned = building.moved(yaw=np.pi / 2)
    size = np.ptp(turned.vertices, axis=0)
    return joined(turned, block((0, size[1] / 3, 0), size * 0.6)).moved((-size[0] / 2, 0, 0))
