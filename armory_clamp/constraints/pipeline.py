"""Running constraints in order on one 8-bit picture."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numba import njit

from armory_clamp.constraints.base import Constraint
from armory_clamp.depth import Depth

_LEVELS = np.arange(256, dtype=np.uint8)


@dataclass(frozen=True, eq=False)
class Replacement:
    """The pixels that one constraint flagged, as flat indices, with their Nx3 colours."""

    kind: str
    pixels: np.ndarray
    before: np.ndarray
    after: np.ndarray

    def changed(self) -> np.ndarray:
        """Blacking out a black pixel changes nothing."""
        return self.pixels[(self.before != self.after).any(axis=1)]


def clamp_in_place(
    constraints: Sequence[Constraint], rgb: np.ndarray, depth: Depth | None
) -> list[Replacement]:
    """Defend a contiguous HxWx3 uint8 picture. Each constraint sees the last one's result."""
    replacements = []
    colours = rgb.reshape(-1, 3)
    for constraint in constraints:
        pixels = np.flatnonzero(constraint.flag(rgb, depth))
        before = after = colours.take(pixels, axis=0)
        if len(pixels):
            after = constraint.replace(before)
            scatter(colours, pixels, after, _LEVELS)
        replacements.append(Replacement(constraint.kind, pixels, before, after))
    return replacements


def changed_pixels(replacements: Sequence[Replacement]) -> np.ndarray:
    """The flat indices of the pixels that any constraint changed."""
    changed = np.sort(np.concatenate([replacement.changed() for replacement in replacements]))
    return changed[np.diff(changed, prepend=-1) > 0]


@njit(cache=True, nogil=True)
def scatter(out: np.ndarray, pixels: np.ndarray, colours: np.ndarray, levels: np.ndarray) -> None:
    """Write Nx3 colours, as their `levels`, into rows of `out`: far faster than NumPy does."""
    for i in range(len(pixels)):
        for channel in range(3):
            out[pixels[i], channel] = levels[colours[i, channel]]
