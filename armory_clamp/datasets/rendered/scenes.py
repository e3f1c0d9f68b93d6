"""Putting people, vehicles, lights and scenery in front of a camera."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator

from armory_clamp.classes import CARLA
from armory_clamp.datasets.rendered.backdrops import Backdrop, CutOut
from armory_clamp.datasets.rendered.camera import Camera, DepthBuffer
from armory_clamp.datasets.rendered.meshes import Mesh, ball, block, tube, turn
from armory_clamp.datasets.rendered.stock import Stock
from armory_clamp.depth import INVERSE_METRES

PEDESTRIAN, VEHICLE, LIGHT = CARLA
_MOUND, _KERB = ball((0, 0, 0), 1), block((0, 0.075, 0), (1, 0.15, 1))
_POST = tube([(0, 0, 0), (0, 1, 0)], 0.07)


class Scene:
    """One crop of a camera's view, drawn into `buffer`. Call one of the three views, once.

    `see_through` says whether depth passes through vehicles' windows.
    """

    buffer: DepthBuffer

    def __init__(
        self, stock: Stock, shape: tuple[int, int], rng: Generator, see_through: bool = True
    ) -> None:
        self.stock, self.shape, self.rng, self.see_through = stock, shape, rng, see_through
        self._taken: list[tuple[float, float, float]] = []  # circles on the ground
        self._heading = rng.normal(0, 0.08) if rng.random() < 0.6 else rng.uniform(-np.pi, np.pi)

    def street(self, cut_outs: Sequence[CutOut] = ()) -> None:
        """From a vehicle, or from a post."""
        rng = self.rng
        focal, height = rng.triangular(380, 780, 1250), rng.triangular(0.9, 1.4, 2.6)
        pitch = rng.normal(0, 0.02)
        if rng.random() < 0.08:
            height, pitch = rng.uniform((2.5, 0), (8, 0.4))
        centre = (self._centre_column(focal), self._horizon() + focal * np.tan(pitch) * 0.7)
        self.buffer = DepthBuffer(
            Camera(focal, centre, height, pitch, rng.normal(0, 0.012)), self.shape
        )
        self._town()
        self._people_it(self.shape[1] / 400, cut_outs)

    def recorded(self, backdrop: Backdrop, cut_outs: Sequence[CutOut] = ()) -> None:
        """Part of a recorded view, zoomed and perhaps mirrored, with more things in it."""
        rng, camera = self.rng, backdrop.camera
        size, whole = np.array(self.shape[::-1]), np.array(backdrop.levels.shape[::-1])
        zoom = max(rng.triangular(500, 800, 1200) / camera.focal, *(size / whole))
        left = rng.uniform(0, max(0, whole[0] * zoom - size[0]))
        top = np.clip(camera.centre[1] * zoom - self._horizon(), 0, whole[1] * zoom - size[1])
        matrix = np.array([[zoom, 0, -left], [0, zoom, -top]])
        if rng.random() < 0.5:
            matrix[0] = -zoom, 0, left + size[0] - 1
        levels, owners = (
            cv2.warpAffine(
                each, matrix, size.tolist(), None, cv2.INTER_NEAREST, cv2.BORDER_REPLICATE
            )
            for each in (backdrop.levels, backdrop.owners)
        )
        # The same view of a slightly larger or smaller world.
        shift = int(rng.integers(-7, 6))
        shifted = np.r_[0, 1, (np.arange(2, 255) + shift).clip(1, 254), 255]
        scale = float(INVERSE_METRES[100] / INVERSE_METRES[100 + shift])
        centre = tuple((matrix @ (*camera.centre, 1)).tolist())
        camera = replace(
            camera, focal=camera.focal * zoom, centre=centre, height=camera.height * scale
        )
        self.buffer = buffer = DepthBuffer(camera, self.shape)
        buffer.inverse = cv2.LUT(levels, INVERSE_METRES[shifted])
        buffer.owners, buffer.labels = owners, list(backdrop.labels)
        self._people_it(self.shape[1] / 400 * rng.uniform(0.1, 1), cut_outs)

    def overhead(self) -> None:
        """From a drone or a tower, looking steeply or straight down."""
        rng, (height, width) = self.rng, self.shape
        focal, pitch = rng.uniform(500, 900), rng.choice([np.pi / 2, rng.uniform(0.8, np.pi / 2)])
        centre = (width / 2 + rng.uniform(-450, 450), height / 2 + rng.uniform(-300, 300))
        self.buffer = DepthBuffer(Camera(focal, centre, rng.uniform(16, 55), pitch), self.shape)
        for _ in range(rng.integers(3)):
            self.buffer.draw(_KERB, self._spot(), self._heading, (rng.uniform(3, 12), 1, 60))
        if rng.random() < 0.3:
            tallest = (1, min(1, self.buffer.camera.height / 45), 1)
            self.buffer.draw(self._any(self.stock.buildings), self._spot(), self._heading, tallest)
        self._people_it(height * width / 70_000, ())

    def _horizon(self) -> float:
        """Its row. Low crops would seldom hold the near road, unless it may lie above them."""
        if self.shape[0] < 190 and self.rng.random() < 0.3:
            return self.rng.uniform(-110, 30)
        return self.shape[0] * self.rng.triangular(0.2, 0.7, 1)

    def _centre_column(self, focal: float) -> float:
        return self.shape[1] / 2 + self.rng.triangular(-1, 0, 1) * min(focal, 800)

    def _town(self) -> None:
        rng, buffer, stock = self.rng, self.buffer, self.stock
        street = turn(self._heading)
        for side in (-1, 1):
            kerb, walk = rng.uniform((3, 2), (14, 12))
            buffer.draw(_KERB, street @ (side * (kerb + 20), 0, 0), self._heading, (40, 1, 400))
            is_built = rng.random() < 0.65
            for ahead in np.cumsum(rng.uniform(8, 32, 7)) - 20:
                place = street @ (side * (kerb + walk + rng.uniform(0, 4)), 0, ahead)
                if self._is_in_view(place, 15):
                    yaw = self._heading + np.pi * (side > 0)
                    buffer.draw(self._any(stock.buildings if is_built else stock.trees), place, yaw)
        for _ in range(rng.integers(5)):
            self.buffer.draw(self._any(stock.buildings), self._spot(25, 200), self._yaw())
        for _ in range(rng.integers(7)):
            self.buffer.draw(
                self._any(stock.trees), self._spot(30, 200), self._yaw(), rng.uniform(1, 2)
            )
        if rng.random() < 0.3:
            buffer.draw(
                _MOUND, self._spot(70, 300), self._yaw(), rng.uniform((30, 2, 20), (200, 25, 50))
            )

    def _people_it(self, density: float, cut_outs: Sequence[CutOut]) -> None:
        rng, stock = self.rng, self.stock

        size: np.ndarray | float

        def times(mean: float) -> range:
            return range(rng.poisson(mean * density))

        for _ in times(2.2):
            place, yaw = self._spot(1500 / self.shape[0], 100), self._yaw()
            for _ in range(rng.choice([1, 1, 1, 2, 4])):  # parked, or in a queue
                self._stand(self._any(stock.cars), place, yaw, rng.uniform(0.9, 1.1, 3), VEHICLE, 2)
                place = place + turn(yaw) @ (rng.normal(0, 0.3), 0, rng.uniform(5.5, 10))
        for _ in times(0.6):
            size = rng.uniform(0.92, 1.08)
            self._stand(
                self._any(stock.two_wheelers), self._spot(5, 60), self._yaw(), size, VEHICLE
            )
        for _ in times(3):
            place = self._spot(rng.choice([3.5, 7, 7]), 80)
            for _ in range(rng.choice([1, 1, 1, 2, 3])):
                size = rng.uniform(0.88, 1.08) if rng.random() < 0.88 else rng.uniform(0.6, 0.8)
                size *= rng.uniform((0.9, 1, 0.9), (1.3, 1, 1.3))
                self._stand(self._any(stock.people), place, rng.uniform(0, 7), size, PEDESTRIAN)
                place = place + rng.normal(0, (1, 0, 1.5))
        for _ in times(2):
            size = rng.uniform(0.9, 1.15)
            self._stand(
                self._any(stock.lights),
                self._spot(rng.choice([4.5, 11, 11]), 85),
                self._yaw(),
                size,
                LIGHT,
            )
        for _ in times(7):
            size = rng.uniform(0.8, 1.2, 3)
            self._stand(
                self._any(stock.scenery), self._spot(rng.choice([3.5, 6, 8]), 90), self._yaw(), size
            )
        for _ in times(0.8):
            self._stand(self._any(stock.trees), self._spot(10, 90), self._yaw(), 1)
        for _ in times(2 * bool(cut_outs)):
            self._paste(cut_outs[int(rng.integers(len(cut_outs)))])

    def _stand(
        self,
        mesh: Mesh,
        place: np.ndarray,
        yaw: float,
        scale: np.ndarray | float,
        label: int = 0,
        radius: float = 0.3,
    ) -> None:
        x, _, z = place.tolist()
        if any((x - a) ** 2 + (z - b) ** 2 < (radius + r) ** 2 for a, b, r in self._taken):
            return
        if self.buffer.camera.height < 3 and x**2 + z**2 < (2 * radius) ** 2:
            return
        self._taken.append((x, z, radius))
        if label == LIGHT:  # with its first head, not its post, at that place
            head = mesh.vertices[mesh.faces[mesh.parts.argmax(), 0]]
            place = place - turn(yaw) @ (head * (1, 0, 1))
        is_open = self.see_through and self.rng.random() < 0.92
        self.buffer.draw(mesh, place, yaw, scale, label, is_open)

    def _paste(self, cut_out: CutOut) -> None:
        rng, buffer = self.rng, self.buffer
        size = rng.uniform(0.88, 1.12)
        nearest = cut_out.pixel * size * buffer.camera.focal / 1.25  # enlarged, it turns blocky
        place = self._spot(nearest, max(nearest + 1, 80))
        place[1] += cut_out.clearance * (cut_out.label == LIGHT)
        column, row, metres = buffer.matrix @ (*place, 1)
        zoom = cut_out.pixel * size * buffer.camera.focal / metres
        height, width = np.maximum(np.multiply(cut_out.relief.shape, zoom), 1).astype(int)
        width = max(1, round(width * rng.uniform(0.85, 1.15)))
        relief = cv2.resize(cut_out.relief, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
        inverse = np.nan_to_num(1 / (metres + relief[:, :: rng.choice([-1, 1])]).clip(1))
        left, top = int(column / metres - width / 2), int(row / metres - height)
        buffer.paste(inverse, left, top, cut_out.label)
        if cut_out.label == LIGHT and cut_out.clearance < 4:
            buffer.draw(_POST, place * (1, 0, 1) + (0, 0, 0.4), 0, (1, max(0.1, place[1] + 0.3), 1))
        elif cut_out.label == LIGHT:
            arm = tube([(-rng.uniform(0, 8), 0, 0.4), (rng.uniform(1, 8), 0.2, 0.4)], 0.09)
            buffer.draw(arm, place + np.array([0, rng.uniform(0.5, 1.1), 0]))

    def _spot(self, nearest: float = 0, farthest: float = np.inf) -> np.ndarray:
        """A place on the ground that is in view, and mostly in front of what is already there."""
        rng, buffer, (height, width) = self.rng, self.buffer, self.shape
        column, camera = rng.uniform(-0.05, 1.05) * width, buffer.camera
        if camera.pitch > 0.5:
            row = rng.uniform(0, height)
            return buffer.point(
                column, row, 1 / max(camera.ground().inverse_metres(column, row), 0.01)
            )
        horizon = camera.centre[1] - camera.focal * np.tan(camera.pitch)
        ray = np.clip([horizon + 4, column], 0, [height - 1, width - 1]).astype(int).tolist()
        behind = 1 / buffer.inverse[*ray]
        if behind > 2 * nearest and not buffer.owners[*ray] and rng.random() < 0.85:
            farthest = min(farthest, behind)
        metres = nearest * (farthest / nearest) ** (rng.random() ** 0.62)
        if rng.random() < 0.1:  # close to a wall
            metres = max(nearest, farthest - rng.uniform(0.5, 3))
        place = buffer.point(column, horizon, metres)
        place[1] = 0.15 * (rng.random() < 0.4) + max(0, rng.normal(0, 0.003 * metres))
        return place

    def _is_in_view(self, place: np.ndarray, radius: float) -> bool:
        column, _, metres = self.buffer.matrix @ (*place, 1)
        slack = radius * 2 * self.buffer.camera.focal
        return bool(metres > -radius and -slack < column < self.shape[1] * metres + slack)

    def _yaw(self) -> float:
        """Mostly along the street or across it."""
        rng = self.rng
        if rng.random() < 0.25:
            return rng.uniform(0, 2 * np.pi)
        return self._heading + np.pi / 2 * (0, 0, 2, 2, 1, 3)[rng.integers(6)] + rng.normal(0, 0.06)

    def _any(self, meshes: list[Mesh]) -> Mesh:
        return meshes[self.rng.integers(len(meshes))]
