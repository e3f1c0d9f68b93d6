"""How many pixels each constraint changes, inside the patch and outside it."""

from collections.abc import Sequence

import numpy as np

from armory_clamp.constraints.pipeline import Replacement, changed_pixels
from armory_clamp.settings import Settings

ALL = "all"


class PixelsChanged(Settings):
    inside_patch: float
    outside_patch: float


def count_changes(
    replacements: Sequence[Replacement], footprint: np.ndarray
) -> dict[str, PixelsChanged]:
    """By kind of constraint, and under `ALL` by any. A pixel that two change counts in both."""
    groups = {r.kind: [same for same in replacements if same.kind == r.kind] for r in replacements}
    counts = {}
    for kind, group in (groups | {ALL: list(replacements)}).items():
        inside = footprint.ravel()[changed_pixels(group)]
        counts[kind] = PixelsChanged(inside_patch=inside.sum(), outside_patch=(~inside).sum())
    return counts


def count_differences(
    before: np.ndarray, after: np.ndarray, footprint: np.ndarray
) -> dict[str, PixelsChanged]:
    """For a defense that does not say what it replaced."""
    inside = footprint[(before != after).any(axis=2)]
    return {ALL: PixelsChanged(inside_patch=inside.sum(), outside_patch=(~inside).sum())}


def mean_changes(frames: Sequence[dict[str, PixelsChanged]]) -> dict[str, PixelsChanged]:
    return {
        kind: PixelsChanged(
            inside_patch=float(np.mean([frame[kind].inside_patch for frame in frames])),
            outside_patch=float(np.mean([frame[kind].outside_patch for frame in frames])),
        )
        for kind in frames[0]
        if all(kind in frame for frame in frames)
    }
