"""Running constraints in order on one 8-bit picture."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numba import njit

from armory_clamp.constraints.base import Constraint, SmoothingConstraint
from armory_clamp.constraints.smoothing import SmoothField
from armory_clamp.depth import Depth

_LEVELS = np.arange(256, dtype=np.uint8)


@dataclass(frozen=True, eq=False)
class Replacement:
    """The pixels that one constraint flagged, as flat indices, with their Nx3 colours."""

    kind: str
    pixels: np.ndarray
    before: np.ndarray
    after: np.ndarray
    field: SmoothField | None = None

    def changed(self) -> np.ndarray:
        """Blacking out a black pixel changes nothing."""
        red, green, blue = (self.before != self.after).T
        return self.pixels[red | green | blue]


def clamp_in_place(
    constraints: Sequence[Constraint], rgb: np.ndarray, depth: Depth | None
) -> list[Replacement]:
    """Defend a contiguous HxWx3 uint8 picture. Each constraint sees the last one's result."""
    replacements = []
    colours = rgb.reshape(-1, 3)
    for constraint in constraints:
        mask, field = constraint.flag(rgb, depth), None
        pixels = np.flatnonzero(mask)
        before = after = _gather(colours, pixels)
        if len(pixels) and isinstance(constraint, SmoothingConstraint):
            field = constraint.field(mask)
            after = _gather(field.of(rgb).reshape(-1, 3), pixels)
        elif len(pixels):
            after = constraint.replace(before)
        scatter(colours, pixels, after, _LEVELS)
        replacements.append(Replacement(constraint.kind, pixels, before, after, field))
    return replacements


def changed_pixels(replacements: Sequence[Replacement]) -> np.ndarray:
    """The flat indices of the pixels that any constraint changed."""
    changed = np.concatenate([replacement.changed() for replacement in replacements])
    changed.sort(kind="stable")  # which merges the sorted runs
    return changed[np.diff(changed, prepend=-1) > 0]


def pull_back(replacements: Sequence[Replacement], gradient: np.ndarray) -> np.ndarray:
    """An HxWx3 gradient before the constraints: exact through smoothing, else the identity."""
    for replacement in reversed(replacements):
        if replacement.field:
            mask = np.zeros(gradient.shape[:2], np.uint8)
            mask.ravel()[replacement.pixels] = 1
            at_field = cv2.copyTo(gradient, mask)
            gradient = gradient - at_field + replacement.field.adjoint(at_field)
    return gradient


@njit(cache=True, nogil=True)
def _gather(colours: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    gathered = np.empty((len(pixels), 3), np.uint8)
    for i in range(len(pixels)):
        for channel in range(3):
            gathered[i, channel] = colours[np.uint64(pixels[i]), channel]
    return gathered


@njit(cache=True, nogil=True)
def scatter(out: np.ndarray, pixels: np.ndarray, colours: np.ndarray, levels: np.ndarray) -> None:
    """Write Nx3 colours, as their `levels`, into rows of `out`: far faster than NumPy does."""
    for i in range(len(pixels)):
        for channel in range(3):
            out[np.uint64(pixels[i]), channel] = levels[colours[i, channel]]
