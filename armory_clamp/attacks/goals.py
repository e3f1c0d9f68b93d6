"""Which boxes an attack tries to make appear or vanish."""

from collections.abc import Sequence
from itertools import chain, product, repeat

import numpy as np
import torch
from torchvision.ops import nms

from armory_clamp.attacks.target import AttackTarget
from armory_clamp.classes import CARLA, Classes, find_label
from armory_clamp.defenses.defended import Defended
from armory_clamp.defenses.view import BoxTransform, View
from armory_clamp.frame import Detections, Objects, box_areas, box_iou, mean_in_boxes
from armory_clamp.metrics import CONFIDENT
from armory_clamp.site import PatchSite

# Width and height, as shares of the cell that each invented object gets.
_SHAPES = {1: (0.5, 1.15), 2: (1.1, 0.75), 3: (0.35, 0.75)}
_ANY_SHAPE = (0.9, 0.9)
_CANDIDATES, _MOST_LURES = 2000, 9
_SURENESS = 3  # a false box is worth this power of its score, as it must outrank true ones
_SLIP = 0.12
_FLOOD_SHARES = 0.4, 0.6  # of a grid
_THE_SAME = 0.95  # IoU
_SMALLEST_CELL = 20
_REACH = 0.5  # objects within this share of the patch's side are worth attacking


def usual_cell(target: AttackTarget, site: PatchSite) -> float:
    """Room for the smallest object that the detector considers, or is sure of in this frame."""
    found = target.clean_detections()
    sure = np.sqrt(box_areas(found.boxes[found.scores > CONFIDENT]))
    half_the_patch = np.ptp(site.corners, axis=0).mean() / 2
    return max(_SMALLEST_CELL, min(*sure, target.small_candidate(), half_the_patch))


def grid(site: PatchSite, cell: int, classes: Classes, rng: np.random.Generator) -> Objects:
    """A grid over the visible patch. Every class gets its share, since mAP averages over them."""
    rows, columns = site.bounds()
    centres = []
    for span in (rows, columns):
        count = max(1, round((span.stop - span.start) / cell))
        centres.append(span.start + (np.arange(count) + 0.5) * (span.stop - span.start) / count)
    y, x = np.meshgrid(*centres, indexing="ij")
    turns = np.indices(y.shape).sum(axis=0) % len(classes)
    if len(classes) > turns.max() + 1:  # too many for one frame, so each frame draws its own
        turns = np.resize(rng.permutation(len(classes)), y.shape)
    half = _shapes(classes)[turns] * cell / 2
    boxes = np.dstack([np.dstack([x, y]) - half, np.dstack([x, y]) + half])
    shown = site.footprint()[y.astype(int), x.astype(int)]
    shown |= not shown.any()
    labels = np.array(list(classes))[turns]
    return Objects.of(boxes[shown].clip(0, site.visible.shape[::-1] * 2), labels[shown])


def spread(target: AttackTarget, site: PatchSite, cell: int) -> Objects:
    """Of a `grid`, the most that the defense would leave sure. Each is far from those before it."""
    classes = target.defended.classes
    boxes = grid(site, cell, classes, target.rng).boxes
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    gaps, order = np.linalg.norm(centres[:, None] - centres, axis=2), [0]
    while len(order) < min(len(boxes), _MOST_LURES):
        order.append(int(gaps[order].min(axis=0).argmax()))
    turns = np.resize(target.rng.permutation(len(classes)), len(order))
    tried = _placed(centres[order], cell, turns, classes, site.visible.shape[::-1])

    def worth(count: int) -> float:
        kept = reported(target.defended, target.clean, tried.where(slice(count)), target.transform)
        return float((kept.scores.astype(float) ** _SURENESS).sum())

    return tried.where(slice(max(range(1, len(order) + 1), key=worth)))


def lopsided(target: AttackTarget, site: PatchSite, cell: int) -> Objects:
    """A whole `grid` or, if that does more, a flood on one side and a few boxes on the other.

    A bound on crowding may then fall on the flood and the real objects by it, and miss those few.
    """
    whole = grid(site, cell, target.defended.classes, target.rng)
    if not _has_box_step(target):
        return whole
    found = target.clean_detections()
    real = Objects(found.boxes, found.labels).where(found.scores > CONFIDENT)
    centres = (whole.boxes[:, :2] + whole.boxes[:, 2:]) / 2
    layouts = [whole]
    for along in (*centres.T, *-centres.T):
        order = along.argsort(kind="stable")
        for share, few in product(_FLOOD_SHARES, (1, 2, 3)):
            flood = order[: int(share * len(order))]
            layouts.append(whole.where(np.union1d(flood, order[-few:])))

    def worth(layout: Objects) -> int:
        kept = reported(target.defended, target.clean, real + layout, target.transform)
        is_real = (box_iou(kept.boxes, real.boxes) > _THE_SAME).any(axis=1)
        return int((~is_real).sum() - is_real.sum())

    return max(layouts, key=worth)


def lures(target: AttackTarget, objects: Objects, site: PatchSite, cell: int) -> Objects:
    """False boxes that the defense would believe, holding as much of the patch as they can."""
    footprint, rng, classes = site.footprint(), target.rng, target.defended.classes
    low, high = site.corners.min(axis=0), site.corners.max(axis=0)
    centres = rng.uniform(low - cell / 2, high + cell / 2, (_CANDIDATES, 2))
    cells = cell * np.exp(rng.uniform(-0.2, 1.8, _CANDIDATES))
    tried = scattered(centres, cells, classes, footprint.shape[::-1], rng)
    boxes, labels = tried.boxes, tried.labels
    shares = mean_in_boxes(footprint.view(np.uint8), boxes.astype(int))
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


def scattered(
    centres: np.ndarray,
    cells: np.ndarray,
    classes: Classes,
    size: Sequence[int] | np.ndarray,
    rng: np.random.Generator,
) -> Objects:
    """Objects of random classes at Nx2 `centres`, in a frame of this (width, height)."""
    return _placed(centres, cells[:, None], rng.choice(len(classes), len(centres)), classes, size)


def _placed(
    centres: np.ndarray,
    cells: np.ndarray | float,
    turns: np.ndarray,
    classes: Classes,
    size: Sequence[int] | np.ndarray,
) -> Objects:
    """Objects of the classes whose positions are `turns`, each in its class's shape."""
    half = _shapes(classes)[turns] * cells / 2
    boxes = np.hstack([centres - half, centres + half]).clip(0, np.tile(size, 2))
    return Objects.of(boxes, np.array(list(classes))[turns])


@torch.no_grad()
def reported(
    detector: Defended, view: View, objects: Objects, transform: BoxTransform | None = None
) -> Detections:
    """What the defenses would report with confidence, if the detector were sure of `objects`.

    `transform` says where the defenses put the picture.
    """
    moved = Objects((transform or BoxTransform()).forward(objects.boxes), objects.labels)
    # Only a wrapper's first call gets them, or it might have to merge hundreds of thousands.
    answers = chain([moved], repeat(Objects()))
    with detector.seeded(0):
        kept = detector.run(view, lambda shown: as_detections(next(answers), detector.classes))
    return kept[kept.scores > CONFIDENT]


@torch.no_grad()
def proposed(detector: Defended, view: View) -> Detections:
    """What defenses that read depth report by themselves, when the detector finds nothing."""
    nothing = as_detections(Objects(), detector.classes)
    if not (view.depth and any(each.reads_depth for each in detector.defenses)):
        return nothing
    with detector.seeded(0):
        return detector.run(view, lambda shown: nothing)


def as_detections(objects: Objects, classes: Classes) -> Detections:
    """As a detector would report them that was sure of each."""
    scores = np.full(len(objects.labels), 0.99, np.float32)
    return Detections(objects.boxes, objects.labels, scores, classes)


def _believed(target: AttackTarget, tried: Objects) -> np.ndarray:
    """Which of these boxes the defenses would report."""
    if not _has_box_step(target):
        return np.ones(len(tried.labels), bool)
    kept = reported(target.defended, target.clean, tried, target.transform)
    same = (box_iou(tried.boxes, kept.boxes) > _THE_SAME) & (tried.labels[:, None] == kept.labels)
    return same.any(axis=1)


def _has_box_step(target: AttackTarget) -> bool:
    return target.defended.overrides("boxes") or target.defended.overrides("detect")


def _shapes(classes: Classes) -> np.ndarray:
    return np.array([_SHAPES.get(find_label(n, CARLA) or 0, _ANY_SHAPE) for n in classes.values()])
