"""A pinhole camera over flat ground, and the z-buffer that it draws meshes into."""

from dataclasses import dataclass

import numpy as np
from numba import njit
from scipy import ndimage

from armory_clamp.datasets.rendered.meshes import Mesh, Vector, turn
from armory_clamp.depth import FAR_METRES
from armory_clamp.frame import Objects
from armory_clamp.ground import Ground

_NEAREST = 0.3  # metres


@dataclass(frozen=True, eq=False)
class Camera:
    """`centre` is the principal point, which a crop may not hold. A positive `pitch` looks down."""

    focal: float
    centre: tuple[float, float]
    height: float
    pitch: float = 0
    roll: float = 0

    def matrix(self) -> np.ndarray:
        """3x4: from the world to (column * z, row * z, z)."""
        lens = np.array([[self.focal, 0, self.centre[0]], [0, -self.focal, self.centre[1]]])
        view = np.vstack([lens, (0, 0, 1)]) @ turn(self.roll, 2) @ turn(self.pitch, 0)
        return np.column_stack([view, -view[:, 1] * self.height])

    def ground(self) -> Ground:
        return Ground(*(-np.linalg.inv(self.matrix()[:, :3])[1] / self.height))


class DepthBuffer:
    """HxW inverse depth, and each pixel's owner: 0, or one more than an index into `labels`."""

    def __init__(self, camera: Camera, shape: tuple[int, int]) -> None:
        self.camera, self.matrix = camera, camera.matrix()
        self.rays = np.linalg.inv(self.matrix[:, :3])
        rows, columns = np.ogrid[: shape[0], : shape[1]]
        ground = camera.ground().inverse_metres(columns, rows)
        self.inverse = np.maximum(ground, 1 / FAR_METRES).astype(np.float32)
        self.owners = np.zeros(shape, np.int32)
        self.labels: list[int] = []

    def point(self, column: float, row: float, metres: float) -> np.ndarray:
        """Where in the world a pixel's ray is at this depth."""
        return self.rays @ (column, row, 1) * metres + (0, self.camera.height, 0)

    def draw(
        self,
        mesh: Mesh,
        place: Vector = (0, 0, 0),
        yaw: float = 0,
        scale: Vector | float = 1,
        label: int = 0,
        see_through: bool = True,
    ) -> None:
        """Each of the mesh's objects gets `label`."""
        to_pixels = self.matrix[:, :3] @ (turn(yaw) * scale)
        shift = self.matrix[:, :3] @ place + self.matrix[:, 3]
        back = np.linalg.inv(to_pixels)
        _rasterise(
            mesh.vertices @ to_pixels.T + shift,
            mesh.faces,
            np.where(mesh.parts > 0, mesh.parts + len(self.labels), 0).astype(np.int32),
            mesh.shell * see_through,
            mesh.windows,
            np.column_stack([back, -back @ shift]),
            self.inverse,
            self.owners,
        )
        self.labels += [label] * int(mesh.parts.max())

    def paste(self, inverse: np.ndarray, left: int, top: int, label: int = 0) -> None:
        """Draw hxw inverse depth, which is 0 where there is nothing, as an object or as scenery."""
        height, width = self.inverse.shape
        part = inverse[max(0, -top) : max(0, height - top), max(0, -left) : max(0, width - left)]
        top, left = max(0, top), max(0, left)
        area = np.s_[top : top + part.shape[0], left : left + part.shape[1]]
        nearer = part > self.inverse[area]
        self.labels += [label] if label else []
        self.inverse[area][nearer] = part[nearer]
        self.owners[area][nearer] = len(self.labels) if label else 0

    def objects(self) -> tuple[Objects, np.ndarray]:
        """The box around what shows of each object, and how many pixels that is."""
        spans = {at: span for at, span in enumerate(ndimage.find_objects(self.owners)) if span}
        boxes = [(x.start, y.start, x.stop, y.stop) for y, x in spans.values()]
        pixels = [np.count_nonzero(self.owners[span] == at + 1) for at, span in spans.items()]
        return Objects.of(boxes, [self.labels[at] for at in spans]), np.array(pixels, int)


@njit(cache=True, nogil=True, error_model="numpy")
def _rasterise(
    points: np.ndarray,
    faces: np.ndarray,
    face_owners: np.ndarray,
    shell: int,
    windows: np.ndarray,
    to_mesh: np.ndarray,
    inverse: np.ndarray,
    owners: np.ndarray,
) -> None:
    """In homogeneous coordinates, so that no face needs clipping where it passes the camera."""
    height, width = inverse.shape
    columns, rows = points[:, 0] / points[:, 2], points[:, 1] / points[:, 2]
    edges = np.empty((3, 3))
    for face in range(len(faces)):
        a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
        if max(points[a, 2], points[b, 2], points[c, 2]) < _NEAREST:
            continue
        left, right, top, bottom = 0.0, width - 1.0, 0.0, height - 1.0
        if min(points[a, 2], points[b, 2], points[c, 2]) > _NEAREST:
            left = max(left, np.ceil(min(columns[a], columns[b], columns[c])))
            right = min(right, np.floor(max(columns[a], columns[b], columns[c])))
            top = max(top, np.ceil(min(rows[a], rows[b], rows[c])))
            bottom = min(bottom, np.floor(max(rows[a], rows[b], rows[c])))
        if left > right or top > bottom:
            continue
        for edge in range(3):
            p, q = faces[face, (edge + 1) % 3], faces[face, (edge + 2) % 3]
            for axis in range(3):
                i, j = (axis + 1) % 3, (axis + 2) % 3
                edges[edge, axis] = points[p, i] * points[q, j] - points[p, j] * points[q, i]
        volume = edges[0, 0] * points[a, 0] + edges[0, 1] * points[a, 1]
        volume += edges[0, 2] * points[a, 2]
        if abs(volume) < 1e-9:
            continue
        for y in range(int(top), int(bottom) + 1):
            # The three edge functions are positive inside, and sum to the inverse depth.
            start, stop, slope, offset = left, right, 0.0, 0.0
            for edge in range(3):
                rise, at_zero = edges[edge, 0] / volume, (edges[edge, 1] * y + edges[edge, 2])
                at_zero /= volume
                slope, offset = slope + rise, offset + at_zero
                if rise > 0:
                    start = max(start, np.ceil(-at_zero / rise - 1e-6))
                elif rise < 0:
                    stop = min(stop, np.floor(-at_zero / rise + 1e-6))
                elif at_zero < 0:
                    stop = -1.0
            if start > stop:
                continue
            for x in range(int(start), int(stop) + 1):
                nearness = slope * x + offset
                if not inverse[y, x] < nearness < 1 / _NEAREST:
                    continue
                if face >= shell or not _is_glass(windows, to_mesh, x, y, 1 / nearness):
                    inverse[y, x], owners[y, x] = nearness, face_owners[face]


@njit(cache=True, nogil=True, inline="always")
def _is_glass(windows: np.ndarray, m: np.ndarray, column: int, row: int, metres: float) -> bool:
    x = (m[0, 0] * column + m[0, 1] * row + m[0, 2]) * metres + m[0, 3]
    y = (m[1, 0] * column + m[1, 1] * row + m[1, 2]) * metres + m[1, 3]
    z = (m[2, 0] * column + m[2, 1] * row + m[2, 2]) * metres + m[2, 3]
    for k in range(len(windows)):
        if windows[k, 2] < y < windows[k, 3] and windows[k, 0] < x < windows[k, 1]:
            down = windows[k, 3] - y
            if windows[k, 4] + down * windows[k, 6] < z < windows[k, 5] + down * windows[k, 7]:
                return True
    return False
