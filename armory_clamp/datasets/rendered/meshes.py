"""Triangle meshes in metres, with x to the right, y up from the ground and z ahead."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

import numpy as np

from armory_clamp._support.files import reading

Vector = Sequence[float] | np.ndarray

_CORNERS = np.array(list(product((-0.5, 0.5), repeat=3)))
_SIDES = [(0, 1, 3, 2), (4, 5, 7, 6), (0, 1, 5, 4), (2, 3, 7, 6), (0, 2, 6, 4), (1, 3, 7, 5)]


@dataclass(frozen=True, eq=False)
class Mesh:
    """Vx3 vertices and Fx3 faces. A face's part is 0 for scenery, or else its object's number.

    windows: Kx8 prisms in which the first `shell` faces are not drawn. Each has the least and the
        most of x, y and z, and how far its two ends in z move with each metre down from its top.
    """

    vertices: np.ndarray
    faces: np.ndarray
    parts: np.ndarray
    windows: np.ndarray = field(default_factory=lambda: np.zeros((0, 8)))
    shell: int = 0

    @classmethod
    def of(cls, vertices: object, faces: object) -> Mesh:
        triangles = np.array(faces, np.int32).reshape(-1, 3)
        points = np.array(vertices, np.float64).reshape(-1, 3)
        return cls(points, triangles, np.zeros(len(triangles), np.int32))

    @classmethod
    def read(cls, path: Path) -> Mesh:
        import trimesh

        with reading(path, "mesh"):
            loaded = trimesh.load_mesh(path, process=False)
        return cls.of(loaded.vertices, loaded.faces)

    def moved(self, shift: Vector = (0, 0, 0), yaw: float = 0, scale: Vector | float = 1) -> Mesh:
        """Scaled, turned about the vertical, and then shifted."""
        return replace(self, vertices=(self.vertices * scale) @ turn(yaw).T + shift)

    def as_object(self, number: int = 1) -> Mesh:
        return replace(self, parts=np.full(len(self.faces), number, np.int32))


def turn(angle: float, axis: int = 1) -> np.ndarray:
    """The 3x3 rotation about x (0), y (1) or z (2)."""
    matrix, plane = np.eye(3), [other for other in range(3) if other != axis]
    matrix[np.ix_(plane, plane)] = [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
    return matrix


def joined(*meshes: Mesh) -> Mesh:
    """One mesh, with the windows of the first."""
    starts = np.cumsum([0, *(len(mesh.vertices) for mesh in meshes)]).tolist()
    return replace(
        meshes[0],
        vertices=np.vstack([mesh.vertices for mesh in meshes]),
        faces=np.vstack([mesh.faces + at for mesh, at in zip(meshes, starts, strict=False)]),
        parts=np.hstack([mesh.parts for mesh in meshes]),
    )


def block(centre: Vector, size: Vector) -> Mesh:
    return Mesh.of(_CORNERS * size + centre, np.array(_SIDES)[:, [0, 1, 2, 0, 2, 3]])


def loft(rings: Sequence[np.ndarray] | np.ndarray) -> Mesh:
    """A closed skin over R rings of N points each."""
    points = np.array(rings)
    index = np.arange(points.size // 3).reshape(points.shape[:2])
    beside = np.roll(index, -1, axis=1)
    skin = np.dstack([index[:-1], beside[:-1], beside[1:], index[:-1], beside[1:], index[1:]])
    ends = [np.column_stack([r[:1].repeat(len(r) - 2), r[1:-1], r[2:]]) for r in index[[0, -1]]]
    return Mesh.of(points, np.vstack([skin.reshape(-1, 3), *ends]))


def tube(path: Sequence[Vector] | np.ndarray, radii: Vector | float, sides: int = 6) -> Mesh:
    """A round bar through two or more points, with a radius at each."""
    points = np.array(path, np.float64)
    along = np.gradient(points, axis=0) + 1e-6
    first = np.cross(along, (0.3, 0.02, 1))
    axes = [
        each / np.linalg.norm(each, axis=1)[:, None] for each in (first, np.cross(along, first))
    ]
    angles = np.linspace(0, 2 * np.pi, sides, endpoint=False)[:, None]
    around = np.cos(angles) * axes[0][:, None] + np.sin(angles) * axes[1][:, None]
    return loft(points[:, None] + around * np.reshape(radii, (-1, 1, 1)))


def ball(centre: Vector, radii: Vector | float) -> Mesh:
    heights = np.array([-1, -0.8, -0.3, 0.3, 0.8, 1])
    sphere = tube(np.outer(heights, (0, 1, 0)), np.sqrt(1.03 - heights**2), 8)
    return sphere.moved(centre, scale=radii)


def leaves(centres: np.ndarray, size: float, rng: np.random.Generator) -> Mesh:
    """A triangle of about this size, turned at random, at each of Nx3 centres."""
    vertices = centres[:, None] + rng.normal(0, size / 2, (len(centres), 3, 3))
    return Mesh.of(vertices, np.arange(3 * len(centres)))
