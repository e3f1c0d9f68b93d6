"""What an attack wants the detector to report."""

from typing import Literal

import numpy as np

from armory_clamp.frame import CLASSES, Objects
from armory_clamp.models.victim import Victim
from armory_clamp.site import PatchSite

Objective = Literal["detector", "hallucinate", "hide", "relabel"]

# Width and height, as shares of the cell that each invented object gets.
_SHAPES = {1: (0.5, 1.15), 2: (1.1, 0.75), 3: (0.35, 0.75)}
_REACH = 0.5  # objects within this share of the patch's side are worth attacking


def aim(victim: Victim, objective: Objective, objects: Objects, site: PatchSite, cell: int) -> None:
    """Give the victim a loss to descend. `objects` are those in the clean frame."""
    labels = victim.known_labels()
    near = _near(objects, site)
    if objective == "hallucinate" or not near.any():
        goal = _invented(site, cell, labels)
        boxes = np.vstack([objects.boxes, goal.boxes])
        scene = Objects(boxes, np.hstack([objects.labels, goal.labels]))
        victim.aim(vars(scene), vars(goal), seen=False)
        return
    new = objects.labels.copy()
    following = dict(zip(labels, np.roll(labels, -1), strict=True))
    new[near] = 0 if objective == "hide" else [following.get(old, labels[0]) for old in new[near]]
    scene = Objects(objects.boxes[new > 0], new[new > 0])
    victim.aim(vars(scene), vars(Objects(objects.boxes[near], new[near])), seen=True)


def _invented(site: PatchSite, cell: int, labels: list[int]) -> Objects:
    """A grid over the visible patch. Every class gets its share, since mAP averages over them."""
    rows, columns = site.bounds()
    centres = []
    for span in (rows, columns):
        count = max(1, round((span.stop - span.start) / cell))
        centres.append(span.start + (np.arange(count) + 0.5) * (span.stop - span.start) / count)
    y, x = np.meshgrid(*centres, indexing="ij")
    kinds = np.array(labels)[np.indices(y.shape).sum(axis=0) % len(labels)]
    half = np.array([[_SHAPES[kind] for kind in row] for row in kinds]) * cell / 2
    boxes = np.dstack([np.dstack([x, y]) - half, np.dstack([x, y]) + half])
    shown = site.footprint()[y.astype(int), x.astype(int)]
    shown |= not shown.any()
    return Objects.of(boxes[shown].clip(0, site.visible.shape[::-1] * 2), kinds[shown])


def _near(objects: Objects, site: PatchSite) -> np.ndarray:
    """The objects that the patch may influence: those close by, or else the closest."""
    low, high = site.corners.min(axis=0), site.corners.max(axis=0)
    gaps = np.maximum(objects.boxes[:, :2] - high, low - objects.boxes[:, 2:]).max(axis=1)
    gaps[~np.isin(objects.labels, list(CLASSES.values()))] = np.inf
    return np.isfinite(gaps) & (gaps <= max(_REACH * (high - low).max(), gaps.min(initial=np.inf)))
