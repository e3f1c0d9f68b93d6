"""What an attack wants the detector to report."""

from typing import Literal

import numpy as np
import torch
from torchvision.ops import box_iou, nms

from armory_clamp.frame import CLASSES, Objects, mean_in_boxes
from armory_clamp.models.victim import Victim
from armory_clamp.site import PatchSite

Objective = Literal["detector", "hallucinate", "lure", "hide", "relabel"]

# Width and height, as shares of the cell that each invented object gets.
_SHAPES = {1: (0.5, 1.15), 2: (1.1, 0.75), 3: (0.35, 0.75)}
_CANDIDATES, _MOST_LURES = 2000, 9
_STRICT = 5  # a lure that misses its place is dropped
_SLIP = 0.12
_REACH = 0.5  # objects within this share of the patch's side are worth attacking


def aim(victim: Victim, objective: Objective, objects: Objects, site: PatchSite, cell: int) -> None:
    """Give the victim a loss to descend. `objects` are those in the clean frame."""
    labels = victim.known_labels()
    near = _near(objects, site)
    if objective in ("hallucinate", "lure") or not near.any():
        goal = _invented(site, cell, labels)
        if objective == "lure" and len((lures := _lures(victim, objects, site, cell)).labels):
            goal = lures
        boxes = np.vstack([objects.boxes, goal.boxes])
        scene = Objects(boxes, np.hstack([objects.labels, goal.labels]))
        victim.aim(vars(scene), vars(goal), strictness=_STRICT if objective == "lure" else 1)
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


def _lures(victim: Victim, objects: Objects, site: PatchSite, cell: int) -> Objects:
    """False boxes that the defense would believe, holding as much of the patch as they can."""
    footprint, rng = site.footprint(), victim.rng
    low, high = site.corners.min(axis=0), site.corners.max(axis=0)
    labels = rng.choice(victim.known_labels(), _CANDIDATES)
    centres = rng.uniform(low - cell / 2, high + cell / 2, (_CANDIDATES, 2))
    half = np.array([_SHAPES[label] for label in labels]) * cell / 2
    half *= np.exp(rng.uniform(-0.2, 1.8, (_CANDIDATES, 1)))
    boxes = np.hstack([centres - half, centres + half]).clip(0, footprint.shape[::-1] * 2)
    shares = mean_in_boxes(footprint.view(np.uint8), boxes.astype(int))
    boxes = boxes.astype(np.float32)
    true = box_iou(torch.from_numpy(boxes), torch.from_numpy(objects.boxes)) > 0.35
    chosen = np.flatnonzero((shares > 0.1) & ~true.any(dim=1).numpy())
    # The detector will not hit a box exactly, so one that only just passes is of no use.
    for slip in (0, _SLIP, -_SLIP):
        slipped = boxes[chosen] + slip * (np.roll(boxes[chosen], 2, axis=1) - boxes[chosen])
        tried = {"boxes": slipped, "labels": labels[chosen], "index": chosen}
        believed = victim.chain.believed(victim.clean, tried)["index"]
        chosen = believed if len(believed) or not slip else chosen
    # Ranked within each class, or the widest shape would take every place.
    ahead = (shares[chosen] > shares[chosen, None]) & (labels[chosen] == labels[chosen, None])
    apart = nms(torch.from_numpy(boxes[chosen]), -torch.from_numpy(ahead.sum(axis=1)).float(), 0.25)
    chosen = chosen[apart[:_MOST_LURES].numpy()]
    return Objects.of(boxes[chosen], labels[chosen])


def _near(objects: Objects, site: PatchSite) -> np.ndarray:
    """The objects that the patch may influence: those close by, or else the closest."""
    low, high = site.corners.min(axis=0), site.corners.max(axis=0)
    gaps = np.maximum(objects.boxes[:, :2] - high, low - objects.boxes[:, 2:]).max(axis=1)
    gaps[~np.isin(objects.labels, list(CLASSES.values()))] = np.inf
    return np.isfinite(gaps) & (gaps <= max(_REACH * (high - low).max(), gaps.min(initial=np.inf)))
