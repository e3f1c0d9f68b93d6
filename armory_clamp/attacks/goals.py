"""Which boxes an attack tries to make appear or vanish."""

import numpy as np
import torch
from torchvision.ops import nms

from armory_clamp.attacks.target import AttackTarget
from armory_clamp.classes import CARLA, Classes, find_label
from armory_clamp.frame import Detections, Objects, box_iou, mean_in_boxes
from armory_clamp.metrics import CONFIDENT
from armory_clamp.site import PatchSite

# Width and height, as shares of the cell that each invented object gets.
_SHAPES = {1: (0.5, 1.15), 2: (1.1, 0.75), 3: (0.35, 0.75)}
_ANY_SHAPE = (0.9, 0.9)
_CANDIDATES, _MOST_LURES = 2000, 9
_SLIP = 0.12
_REACH = 0.5  # objects within this share of the patch's side are worth attacking


def grid(site: PatchSite, cell: int, classes: Classes) -> Objects:
    """A grid over the visible patch. Every class gets its share, since mAP averages over them."""
    rows, columns = site.bounds()
    centres = []
    for span in (rows, columns):
        count = max(1, round((span.stop - span.start) / cell))
        centres.append(span.start + (np.arange(count) + 0.5) * (span.stop - span.start) / count)
    y, x = np.meshgrid(*centres, indexing="ij")
    turns = np.indices(y.shape).sum(axis=0) % len(classes)
    half = _shapes(classes)[turns] * cell / 2
    boxes = np.dstack([np.dstack([x, y]) - half, np.dstack([x, y]) + half])
    shown = site.footprint()[y.astype(int), x.astype(int)]
    shown |= not shown.any()
    labels = np.array(list(classes))[turns]
    return Objects.of(boxes[shown].clip(0, site.visible.shape[::-1] * 2), labels[shown])


def lures(target: AttackTarget, objects: Objects, site: PatchSite, cell: int) -> Objects:
    """False boxes that the defense would believe, holding as much of the patch as they can."""
    footprint, rng, classes = site.footprint(), target.rng, target.defended.classes
    low, high = site.corners.min(axis=0), site.corners.max(axis=0)
    turns = rng.choice(len(classes), _CANDIDATES)
    labels = np.array(list(classes))[turns]
    centres = rng.uniform(low - cell / 2, high + cell / 2, (_CANDIDATES, 2))
    half = _shapes(classes)[turns] * cell / 2 * np.exp(rng.uniform(-0.2, 1.8, (_CANDIDATES, 1)))
    boxes = np.hstack([centres - half, centres + half]).clip(0, footprint.shape[::-1] * 2)
    shares = mean_in_boxes(footprint.view(np.uint8), boxes.astype(int))
    boxes = boxes.astype(np.float32)
    chosen = np.flatnonzero((shares > 0.1) & ~(box_iou(boxes, objects.boxes) > 0.35).any(axis=1))
    # The detector will not hit a box exactly, so one that only just passes is of no use.
    for slip in (0, _SLIP, -_SLIP):
        slipped = boxes[chosen] + slip * (np.roll(boxes[chosen], 2, axis=1) - boxes[chosen])
        believed = chosen[_believed(target, Objects.of(slipped, labels[chosen]))]
        chosen = believed if len(believed) or not slip else chosen
    # Ranked within each class, or the widest shape would take every place.
    ahead = (shares[chosen] > shares[chosen, None]) & (labels[chosen] == labels[chosen, None])
    apart = nms(torch.from_numpy(boxes[chosen]), -torch.from_numpy(ahead.sum(axis=1)).float(), 0.25)
    chosen = chosen[apart[:_MOST_LURES].numpy()]
    return Objects.of(boxes[chosen], labels[chosen])


def near(objects: Objects, site: PatchSite, labels: list[int]) -> np.ndarray:
    """Which objects with these labels the patch may influence: those close by, or the closest."""
    low, high = site.corners.min(axis=0), site.corners.max(axis=0)
    gaps = np.maximum(objects.boxes[:, :2] - high, low - objects.boxes[:, 2:]).max(axis=1)
    gaps[~np.isin(objects.labels, labels)] = np.inf
    return np.isfinite(gaps) & (gaps <= max(_REACH * (high - low).max(), gaps.min(initial=np.inf)))


def _believed(target: AttackTarget, tried: Objects) -> np.ndarray:
    """Which of these boxes the box steps would keep, if they were sure detections."""
    scores = np.full(len(tried.labels), 0.99, np.float32)
    found = Detections(tried.boxes, tried.labels, scores, target.defended.classes)
    with torch.no_grad(), target.defended.seeded(0):
        kept = target.defended.filter_boxes(found, target.clean)
    survivors = set(map(tuple, kept.boxes[kept.scores > CONFIDENT].tolist()))
    return np.array([tuple(box) in survivors for box in tried.boxes.tolist()], bool)


def _shapes(classes: Classes) -> np.ndarray:
    return np.array([_SHAPES.get(find_label(n, CARLA) or 0, _ANY_SHAPE) for n in classes.values()])
