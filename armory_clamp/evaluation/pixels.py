"""How many pixels a defense changes, inside the patch and outside it."""

from collections.abc import Mapping, Sequence

import numpy as np

from armory_clamp._support.settings import Settings


class PixelsChanged(Settings):
    """Counts in one frame, or their means over many."""

    inside_patch: float
    outside_patch: float


def count_changes(
    masks: Mapping[str, np.ndarray], footprint: np.ndarray
) -> dict[str, PixelsChanged]:
    """From HxW bool masks of changed pixels, by the defense's part, and that of the patch."""
    counts = {}
    for part, changed in masks.items():
        inside, anywhere = (int(np.count_nonzero(each)) for each in (changed & footprint, changed))
        counts[part] = PixelsChanged(inside_patch=inside, outside_patch=anywhere - inside)
    return counts


def mean_changes(frames: Sequence[dict[str, PixelsChanged]]) -> dict[str, PixelsChanged]:
    """Per frame, for the parts that every frame has."""
    return {
        part: PixelsChanged(
            inside_patch=float(np.mean([frame[part].inside_patch for frame in frames])),
            outside_patch=float(np.mean([frame[part].outside_patch for frame in frames])),
        )
        for part in frames[0]
        if all(part in frame for frame in frames)
    }
