"""Choosing a patch site in a frame that has no green screen.

Published figures depend on this choice, so it is frozen, and a test pins it.
"""

import logging
import zlib

import cv2
import numpy as np

from armory_clamp._support.errors import InputError
from armory_clamp.depth import Depth
from armory_clamp.frame import Frame, mean_in_boxes
from armory_clamp.site import PatchSite

log = logging.getLogger(__name__)

_TILT = 0.04  # each corner moves by up to this share of the side
_CLEARANCE = 4  # pixels kept free around the quadrilateral, half a DCT window
_EDGE_LEVELS = 3  # a step of more log-grey levels (7%) between neighbours is a depth edge
_SKY_LEVEL = 254
_GRID = 4
_NEARBY = 0.25  # sites within this share of the side of the nearest one are as good

_reported: set[tuple[int, str]] = set()  # the first frame with each fault stands for the rest


def choose_site(frame: Frame, size: int = 100, seed: int = 0) -> PatchSite:
    """A slightly tilted square near the objects, off them, and on a surface with no depth edge.

    Every frame gets one: where no such place exists, the one with the fewest faults is taken,
    and objects that it overlaps stay in front of it.
    """
    height, width = frame.rgb.shape[:2]
    if size > min(height, width):
        raise InputError(f"patch_size: {size} px does not fit in {frame.name} ({width}x{height})")
    rng = np.random.default_rng([seed, zlib.crc32(frame.name.encode())])
    room = (min(height, width) - size) // 2
    tilt = min(round(size * _TILT), room)
    margin = min(tilt + _CLEARANCE, room)
    side = size + 2 * margin
    top, left = np.mgrid[0 : height - side + 1 : _GRID, 0 : width - side + 1 : _GRID].reshape(2, -1)

    boxes = np.vstack([frame.objects.boxes, frame.crowds.boxes])
    on_object = object_pixels(frame)
    faults = {"covers an object": on_object}
    if frame.depth is not None:
        faults["has a depth edge or sky"] = _not_a_surface(frame.depth)
    for fault, pixels in faults.items():
        squares = np.column_stack([left, top, left + side, top + side])
        share = mean_in_boxes(pixels.view(np.uint8), squares)
        if share.min():
            level = logging.DEBUG if (size, fault) in _reported else logging.INFO
            log.log(level, "%s: every %d px site %s; taking the least bad", frame.name, size, fault)
            _reported.add((size, fault))
        top, left = top[share == share.min()], left[share == share.min()]

    gap = np.full(len(top), np.inf)
    for x1, y1, x2, y2 in boxes if len(boxes) else [(width / 2, height / 2) * 2]:
        across = np.maximum(x1 - left - side, left - x2).clip(0)
        down = np.maximum(y1 - top - side, top - y2).clip(0)
        gap = np.minimum(gap, np.hypot(across, down))
    chosen = rng.choice(np.flatnonzero(gap <= gap.min() + _NEARBY * size))
    square = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * (size - 1) + margin
    corners = square + np.array([left[chosen], top[chosen]]) + rng.integers(-tilt, tilt + 1, (4, 2))
    return PatchSite(corners.astype(np.float64), ~on_object)


def object_pixels(frame: Frame) -> np.ndarray:
    """HxW bool: what the boxes of objects and crowds cover."""
    boxes = np.vstack([frame.objects.boxes, frame.crowds.boxes])
    covered = np.zeros(frame.rgb.shape[:2], bool)
    for x1, y1, x2, y2 in np.hstack([np.floor(boxes[:, :2]), np.ceil(boxes[:, 2:])]).astype(int):
        covered[y1:y2, x1:x2] = True
    return covered


def _not_a_surface(depth: Depth) -> np.ndarray:
    levels = depth.log_grey()
    step = cv2.morphologyEx(levels, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8))
    return (step > _EDGE_LEVELS) | (levels >= _SKY_LEVEL)
