"""The places in a frame that an attacker may choose from."""

from typing import Literal

import cv2
import numpy as np

from armory_clamp._support.settings import Settings
from armory_clamp.datasets.placement import object_pixels
from armory_clamp.frame import Frame, mean_in_boxes
from armory_clamp.site import SQUARE, PatchSite

Kind = Literal["surface", "object", "edge", "board"]
KINDS: tuple[Kind, ...] = ("surface", "object", "edge", "board")
WITHOUT_DEPTH: tuple[Kind, ...] = ("surface", "object")

ON_AN_OBJECT = 0.6  # the most of its shorter side, so that enough stays in view to be found
_STRIDE = 0.1  # of the patch's side
_LEAST_SHOWN = 0.5  # of the patch
_ACROSS_AN_EDGE = 0.5  # the length of depth edge under a patch, as a share of its side


class Place(Settings):
    """An upright square in a frame: its centre and its side, in pixels."""

    kind: Kind
    x: float
    y: float
    side: float

    def site(self, frame: Frame) -> PatchSite:
        """Unless it is on an object, objects stand in front of it, and the sky cuts it off."""
        corners = np.array([self.x, self.y]) + (self.side - 1) * SQUARE
        return PatchSite(corners, open_pixels(frame, self.kind))


def open_pixels(frame: Frame, kind: Kind) -> np.ndarray:
    """HxW bool: where a patch of this kind may show."""
    if kind == "object":
        return np.ones(frame.rgb.shape[:2], bool)
    free = ~object_pixels(frame)
    if frame.depth is None or kind == "board":
        return free
    sky = frame.depth.log_grey() == 255
    if frame.depth.encoding == "metres":
        sky &= frame.depth.values > 0  # a hole may be anything
    return free & ~sky


def squares_of(frame: Frame, kind: Kind, side: int) -> np.ndarray:
    """Nx4 (x1, y1, x2, y2) in whole pixels: every place of this kind, on a grid.

    Where the frame has none, those that come nearest.
    """
    if kind == "object" and len(frame.objects.boxes):
        return _on_objects(frame, side)
    height, width = frame.rgb.shape[:2]
    side = min(side, height, width)
    stride = max(1, round(side * _STRIDE))
    top, left = np.mgrid[: height - side + 1 : stride, : width - side + 1 : stride].reshape(2, -1)
    squares = np.column_stack([left, top, left + side, top + side])
    # A board may rise into the sky, but must stand on something.
    shown = mean_in_boxes(open_pixels(frame, "surface").view(np.uint8), squares)
    squares = squares[shown >= min(_LEAST_SHOWN, shown.max())]
    if frame.depth is None or kind not in ("surface", "edge"):
        return squares
    edges = depth_edges(frame) & open_pixels(frame, kind)
    length = mean_in_boxes(edges.view(np.uint8), squares) * side
    if kind == "edge":
        return squares[length >= min(_ACROSS_AN_EDGE, length.max())]
    return squares[length <= max(_ACROSS_AN_EDGE, length.min())]


def depth_edges(frame: Frame) -> np.ndarray:
    """HxW bool: thin lines where depth jumps."""
    assert frame.depth
    return cv2.Canny(frame.depth.log_grey(), 20, 40) > 0


def _on_objects(frame: Frame, side: int) -> np.ndarray:
    """Nine on each object: in its middle, and at its sides and corners."""
    starts, ends = frame.objects.boxes[:, None, :2], frame.objects.boxes[:, None, 2:]
    sides = np.rint((ON_AN_OBJECT * (ends - starts).min(axis=2, keepdims=True)).clip(2, side))
    shares = np.array([(x, y) for x in (0.5, 0.1, 0.9) for y in (0.5, 0.1, 0.9)])
    corners = np.rint(starts + shares * (ends - starts - sides))
    corners = corners.clip(0, np.array(frame.rgb.shape[1::-1]) - sides)
    return np.dstack([corners, corners + sides]).reshape(-1, 4).astype(int)
