"""Seeded synthetic street scenes with depth, the three classes and a green screen."""

import hashlib
from collections.abc import Iterator

import cv2
import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from armory_clamp._support.settings import Settings
from armory_clamp.classes import CARLA
from armory_clamp.datasets import textures
from armory_clamp.datasets.raster import Canvas
from armory_clamp.depth import Depth
from armory_clamp.frame import Frame, Objects
from armory_clamp.site import PatchSite

SPLITS = ("dev", "train")
_SCREEN = 255  # the green screen's number in the owner buffer
_MIN_OBJECT_PIXELS = 60
_STREET_METRES = 150.0
_HALF_WIDTH = 11.0  # from the centre line to the house fronts
_KERB = 6.5
_LABELS = {name: label for label, name in CARLA.items()}


class StreetSettings(Settings):
    size: PositiveInt = 24
    seed: NonNegativeInt = 0
    width: int = Field(default=800, ge=160, le=4096)
    height: int = Field(default=600, ge=120, le=4096)


class SyntheticStreets:
    """Frame `i` depends on the seed, the split and `i` alone. The splits share no scene."""

    classes = CARLA

    def __init__(self, settings: StreetSettings | None = None, split: str = "dev") -> None:
        self.settings = settings or StreetSettings()
        self.split = split
        self.name = f"synthetic/{split}"

    def __len__(self) -> int:
        return self.settings.size

    def __iter__(self) -> Iterator[Frame]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Frame:
        index = range(len(self))[index]
        rng = np.random.default_rng([self.settings.seed, SPLITS.index(self.split), index])
        street = _Street(rng, self.settings.width, self.settings.height)
        return street.photograph(f"synthetic_{self.split}_{index:04d}")

    def rgb(self, index: int) -> np.ndarray:
        return self[index].rgb

    def rgb_digest(self) -> str:
        """A hash of the settings and, to notice a change in how scenes are drawn, of one frame."""
        recipe = f"{self.split} {self.settings.model_dump_json()}".encode()
        return hashlib.sha256(recipe + self.rgb(0).tobytes()).hexdigest()


class _Street:
    def __init__(self, rng: np.random.Generator, width: int, height: int) -> None:
        self.rng = rng
        horizon = height * rng.uniform(0.45, 0.58)
        self.canvas = Canvas(textures.sky(rng, width, height), rng.uniform(1.6, 2.4), horizon)
        self.labels: list[int] = []
        self._add_ground()
        for side in (-1, 1):
            self._add_houses_and_trees(side)
        self.corners = self._add_green_screen()
        for distance in np.arange(9, 50, 8):
            if rng.random() < 0.65:
                self._add_vehicle(rng.uniform(-5.5, 3.7), distance + rng.uniform(0, 3))
        for _ in range(rng.integers(2, 6)):
            self._add_pedestrian(rng.choice([-1, 1]) * rng.uniform(3, 9), rng.uniform(14, 36))
        for _ in range(rng.integers(1, 4)):
            self._add_traffic_light(rng.choice([-1, 1]), rng.uniform(18, 42))

    def photograph(self, name: str) -> Frame:
        canvas = self.canvas
        boxes, labels = [], []
        for owner, label in enumerate(self.labels, start=1):
            pixels = (canvas.owner == owner).view(np.uint8)
            if cv2.countNonZero(pixels) >= _MIN_OBJECT_PIXELS:
                x, y, width, height = cv2.boundingRect(pixels)
                boxes.append((x, y, x + width, y + height))
                labels.append(label)
        softened = cv2.GaussianBlur(canvas.rgb, (3, 3), 0.6)
        rgb = cv2.convertScaleAbs(softened, alpha=self.rng.uniform(0.7, 1.05))
        depth = Depth(Depth(canvas.metres, "metres").log_grey(), "log", canvas.focal)
        site = PatchSite(self.corners, canvas.owner == _SCREEN)
        return Frame(name, rgb, depth, Objects.of(boxes, labels), site=site)

    def _new_object(self, name: str) -> int:
        self.labels.append(_LABELS[name])
        return len(self.labels)

    def _stand(
        self, texture: np.ndarray, x: float, z: float, width: float, top: float, owner: int = 0
    ) -> None:
        """Draw `texture` facing the camera, from the ground up to `top`."""
        self.canvas.draw(texture, (x - width / 2, top, z), (width, 0, 0), (0, -top, 0), owner)

    def _add_ground(self) -> None:
        grass = textures.flat(textures.muted(self.rng, 85, 110, 2) * (0.9, 1.05, 0.75))
        self.canvas.draw(grass, (-600, -0.01, 900), (1200, 0, 0), (0, 0, -899))
        road = textures.road(self.rng, kerb=(1 - _KERB / _HALF_WIDTH) / 2)
        far_left = (-_HALF_WIDTH, 0, _STREET_METRES)
        self.canvas.draw(road, far_left, (2 * _HALF_WIDTH, 0, 0), (0, 0, 1 - _STREET_METRES))

    def _add_houses_and_trees(self, side: int) -> None:
        rng, z = self.rng, 14.0
        while z < _STREET_METRES:
            length, top = rng.uniform(10, 26), rng.uniform(6, 18)
            corner = (side * (_HALF_WIDTH + rng.uniform(0, 2)), top, z)
            if rng.random() < 0.8:
                front, gable = textures.facade(rng, length, top), textures.facade(rng, 14, top)
                self.canvas.draw(front, corner, (0, 0, length), (0, -top, 0))
                self.canvas.draw(gable, corner, (side * 14, 0, 0), (0, -top, 0))
            if rng.random() < 0.5:
                self._stand(textures.tree(rng), side * 10, z + 16, 4.5, rng.uniform(6, 8))
            z += length + rng.uniform(0, 3)

    def _add_green_screen(self) -> np.ndarray:
        """A hoarding by the road, turned a little, about an eighth of the frame's width across."""
        rng = self.rng
        z, size, turn = rng.uniform(19, 23), rng.uniform(2.6, 3.0), rng.uniform(-0.35, 0.35)
        x, clearance = rng.choice([-1, 1]) * rng.uniform(6.5, 7.3), rng.uniform(0.5, 1.2)
        origin = (x - size / 2, size + clearance, z)
        across, down = (size * np.cos(turn), 0, size * np.sin(turn)), (0, -size, 0)
        self._stand(textures.flat((70, 70, 72)), x, z + 0.8, 0.2, clearance + 1)
        self.canvas.draw(textures.flat(textures.GREEN_SCREEN), origin, across, down, _SCREEN)
        if rng.random() < 0.4:
            self._add_pedestrian((x + rng.uniform(-1, 1)) * 0.8, z * 0.8)
        return np.rint(self.canvas.project(origin, across, down))

    def _add_vehicle(self, x: float, z: float) -> None:
        rng, owner = self.rng, self._new_object("vehicle")
        paint = textures.muted(rng, 40, 200, 38)
        width, top, length = rng.uniform((1.7, 1.4, 3.8), (2.0, 1.9, 4.8))
        flank = textures.vehicle_side(rng, paint)
        if rng.random() < 0.25:
            self._stand(flank, x, z, rng.choice([-1, 1]) * length, top, owner)
            return
        self._stand(textures.vehicle_end(rng, paint), x + width / 2, z, width, top, owner)
        for edge in (x + 0.1, x + width - 0.1):
            self.canvas.draw(flank, (edge, top, z), (0, 0, length), (0, -top, 0), owner)
        roof = (x + 0.12 * width, top, z), (0.76 * width, 0, 0), (0, 0, 0.62 * length)
        self.canvas.draw(textures.flat(paint), *roof, owner)
        shadow = (x - 0.1, 0.02, z - 0.2), (width + 0.2, 0, 0), (0, 0, length)
        self.canvas.draw(textures.flat((42, 42, 45)), *shadow)

    def _add_pedestrian(self, x: float, z: float) -> None:
        top = self.rng.uniform(1.5, 1.9)
        figure = textures.pedestrian(self.rng)
        self._stand(figure, x, z, 0.375 * top, top, self._new_object("pedestrian"))

    def _add_traffic_light(self, side: int, z: float) -> None:
        steel, reach = textures.flat(textures.muted(self.rng, 80, 130, 2)), self.rng.uniform(0, 5)
        x = side * (_KERB + 0.3)
        self._stand(steel, x, z, 0.16, 5.6)
        self.canvas.draw(steel, (x, 5.6, z), (-side * reach, 0, 0), (0, -0.12, 0))
        housing = (x - side * reach - 0.22, 5.9, z - 0.3), (0.44, 0, 0), (0, -1.2, 0)
        lamps = textures.traffic_light(self.rng)
        self.canvas.draw(lamps, *housing, self._new_object("traffic_light"))
