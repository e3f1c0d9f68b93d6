"""How many pixels each constraint changes, inside the patch and outside it."""

from collections.abc import Sequence

import numpy as np

from armory_clamp._support.settings import Settings
from armory_clamp.constraints.pipeline import Replacement, changed_pixels, differing

ALL = "all"


class PixelsChanged(Settings):
    inside_patch: float
    outside_patch: float


def count_changes(
    replacements: Sequence[Replacement], footprint: np.ndarray
) -> dict[str, PixelsChanged]:
    """By kind of constraint, and under `ALL` by any. A pixel that two change counts in both."""
    groups = {r.kind: [same for same in replacements if same.kind == r.kind] for r in replacements}
    groups[ALL] = list(replacements)
    return {kind: _counted(changed_pixels(group), footprint) for kind, group in groups.items()}


def count_differences(
    before: np.ndarray, after: np.ndarray, footprint: np.ndarray
) -> dict[str, PixelsChanged]:
    """For a defense that does not say what it replaced."""
    return {ALL: _counted(differing(before, after), footprint)}


def mean_changes(frames: Sequence[dict[str, PixelsChanged]]) -> dict[str, PixelsChanged]:
    return {
        kind: PixelsChanged(
            inside_patch=float(np.mean([frame[kind].inside_patch for frame in frames])),
            outside_patch=float(np.mean([frame[kind].outside_patch for frame in frames])),
        )
        for kind in frames[0]
        if all(kind in frame for frame in frames)
    }


def _counted(changed: np.ndarray, footprint: np.ndarray) -> PixelsChanged:
    inside, anywhere = (int(np.count_nonzero(each)) for each in (changed & footprint, changed))
    return PixelsChanged(inside_patch=inside, outside_patch=anywhere - inside)
