"""Where a patch goes in a frame."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, get_args

import cv2
import numpy as np

from armory_clamp._support.errors import InputError

SQUARE = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2
"""The corners of an upright square of side 1 around the origin, clockwise from the top left."""

Outline = Literal["square", "disc", "diamond", "star"]
OUTLINES: tuple[Outline, ...] = get_args(Outline)


@dataclass(frozen=True, eq=False)
class PatchSite:
    """A quadrilateral in a frame, and what hides and lights it.

    corners: 4x2 pixel centres (x, y), clockwise from the top left.
    visible: HxW bool, false where something stands in front.
    colour_checker: a checker's Nx3 colours (0-255) as printed and as seen in the scene.
    depth_bound: how far, in metres, the dataset lets an attack move the surface.
    """

    corners: np.ndarray
    visible: np.ndarray
    colour_checker: tuple[np.ndarray, np.ndarray] | None = None
    depth_bound: float | None = None

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any], shape: tuple[int, ...]) -> Self:
        """Read Armory's `y_patch_metadata` for a frame of `shape` (height, width)."""
        if "gs_coords" not in metadata:
            raise InputError("y_patch_metadata has no 'gs_coords'")
        mask = metadata.get("mask")
        visible = np.ones(shape, bool) if mask is None else np.asarray(mask) != 0
        if visible.ndim == 3:
            visible = visible.any(axis=2)
        if visible.shape != tuple(shape):
            raise InputError(f"mask: its shape is {visible.shape}, but the frame's is {shape}")
        printed, seen = metadata.get("cc_ground_truth"), metadata.get("cc_scene")
        checker = None if printed is None or seen is None else _checker(printed, seen)
        bound = metadata.get("max_depth_perturb_meters")
        site = cls(
            _clockwise(metadata["gs_coords"]),
            visible,
            checker,
            None if bound is None else float(bound),
        )
        if np.ptp(site.corners, axis=0).max() > 4 * max(shape):
            raise InputError("gs_coords: the quadrilateral is over four times the frame's size")
        if not site._inside().any():
            raise InputError(f"gs_coords: {site.corners.tolist()} lies outside the frame")
        return site

    def to_metadata(self) -> dict[str, np.ndarray]:
        corners = self.corners
        if np.array_equal(corners, np.rint(corners)):
            corners = corners.astype(np.int64)  # Armory's attacks size arrays with them
        mask = np.repeat(self.footprint()[..., None], 3, axis=2) * np.uint8(255)
        metadata = {"gs_coords": corners, "mask": mask}
        if self.colour_checker:
            metadata["cc_ground_truth"], metadata["cc_scene"] = self.colour_checker
        if self.depth_bound is not None:
            metadata["max_depth_perturb_meters"] = np.array(self.depth_bound)
        return metadata

    def bounds(self) -> tuple[slice, slice]:
        """The rows and columns of the frame that hold the quadrilateral."""
        limit = self.visible.shape[::-1]
        left, top = np.clip(np.floor(self.corners.min(axis=0)), 0, limit).astype(int).tolist()
        right, bottom = np.clip(np.ceil(self.corners.max(axis=0)) + 1, 0, limit).astype(int)
        return slice(top, int(bottom)), slice(left, int(right))

    def footprint(self) -> np.ndarray:
        """HxW bool: the pixels that show the patch."""
        covered = np.zeros_like(self.visible)
        covered[self.bounds()] = self._inside() & self.visible[self.bounds()]
        return covered

    def parts(self) -> list[PatchSite]:
        """A site for each copy of the patch. Where they overlap, the first is in front."""
        return [self]

    def _inside(self) -> np.ndarray:
        """The pixels of `bounds` whose centre is within half a pixel of the quadrilateral."""
        y, x = np.ogrid[self.bounds()]
        inside = np.ones((y.size, x.size), bool)
        for start, (dx, dy) in zip(self.corners, _sides(self.corners), strict=True):
            inside &= dx * (y - start[1]) - dy * (x - start[0]) > -0.5 * np.hypot(dx, dy)
        return inside


@dataclass(frozen=True, eq=False)
class RepeatedSite(PatchSite):
    """Any number of quadrilaterals that each show the same patch. `corners` encloses them all.

    quadrilaterals: Nx4x2, each like a site's `corners`. Where they overlap, the first is in front.
    """

    quadrilaterals: np.ndarray = field(default_factory=lambda: np.zeros((0, 4, 2)))

    @classmethod
    def of(cls, quadrilaterals: Sequence[np.ndarray] | np.ndarray, visible: np.ndarray) -> Self:
        """With `corners` as the smallest upright rectangle around them."""
        stacked = np.array(quadrilaterals, np.float64).reshape(-1, 4, 2)
        points = stacked.reshape(-1, 2) if len(stacked) else SQUARE + 0.5
        return cls(enclosing(points), visible, quadrilaterals=stacked)

    def parts(self) -> list[PatchSite]:
        return [PatchSite(corners, self.visible) for corners in self.quadrilaterals]

    def footprint(self) -> np.ndarray:
        covered = np.zeros_like(self.visible)
        for part in self.parts():
            covered[part.bounds()] |= part._inside()
        return covered & self.visible


def enclosing(points: np.ndarray) -> np.ndarray:
    """The 4x2 corners of the smallest upright rectangle around Nx2 points."""
    return np.where(SQUARE < 0, points.min(axis=0), points.max(axis=0))


def opacity(shape: tuple[int, ...], outline: Outline, feather: float = 0) -> np.ndarray:
    """hxw float32 in 0-1: a patch cut to `outline`. It fades out over the share `feather` of it."""
    y, x = ((np.arange(side, dtype=np.float32) * 2 + 1) / side - 1 for side in shape)
    y = y[:, None]
    match outline:
        case "square":
            radius = np.maximum(abs(x), abs(y))
        case "disc":
            radius = np.hypot(x, y)
        case "diamond":
            radius = abs(x) + abs(y)
        case "star":
            radius = np.hypot(x, y) / (0.85 + 0.2 * np.cos(5 * np.arctan2(x, -y)))
    return ((1 - radius) / max(feather, 1e-6)).clip(0, 1)


def _sides(corners: np.ndarray) -> np.ndarray:
    return np.roll(corners, -1, axis=0) - corners


def _clockwise(given: Any) -> np.ndarray:
    """Corners in clockwise order. Those that already are keep their first, and so their turn."""
    try:
        corners = np.array(given, np.float64)
    except TypeError, ValueError:
        corners = np.empty(0)
    if corners.shape != (4, 2) or not np.isfinite(corners).all():
        raise InputError("gs_coords: expected four finite (x, y) corners")
    x, y = (corners - corners.mean(axis=0)).T
    around = corners[np.argsort(np.arctan2(y, x))]
    for candidate in (corners, np.roll(around, -around.sum(axis=1).argmin(), axis=0)):
        (dx, dy), (next_dx, next_dy) = _sides(candidate).T, np.roll(_sides(candidate), -1, 0).T
        convex = (dx * next_dy - dy * next_dx > 0).all()
        if convex and min(cv2.minAreaRect(candidate.astype(np.float32))[1]) >= 1:
            return candidate
    raise InputError(
        f"gs_coords: {corners.tolist()} is degenerate: "
        "it must be a convex quadrilateral at least a pixel across"
    )


def _checker(printed: Any, seen: Any) -> tuple[np.ndarray, np.ndarray]:
    printed, seen = np.asarray(printed, np.float64), np.asarray(seen, np.float64)
    if printed.shape != seen.shape or printed.shape[1:] != (3,) or len(printed) < 4:
        raise InputError("cc_ground_truth, cc_scene: expected the same four or more RGB colours")
    if not all(((colours >= 0) & (colours <= 255)).all() for colours in (printed, seen)):
        raise InputError("cc_ground_truth, cc_scene: colours must lie in 0-255")
    return printed, seen
