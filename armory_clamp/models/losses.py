"""Losses over a detector's candidates, written once for every family."""

from collections.abc import Iterable

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_iou, nms

from armory_clamp.classes import Classes
from armory_clamp.frame import Objects
from armory_clamp.models.detector import Candidates, Detector

# Logits to reach. mAP ranks by score, so a false box must outscore the true ones to count,
# and DETR's pass 6. A hidden object's goes to minus `_ABSENCE`.
_CERTAINTY, _ABSENCE, _OBJECTNESS = 8.0, 6.0, 2.0
_BOX_WEIGHTS = (10.0, 10.0, 5.0, 5.0)  # of a box's centre and size, as in Faster R-CNN's head
_ON_THE_OBJECT = 0.3  # the IoU from which a candidate may come to report an object
_SURELY_FALSE, _APART = 0.35, 0.4  # IoU with any object, and between two false boxes
_DENSE = 1000  # more candidates than this come from a grid
CANDIDATES_PER_OBJECT = 6


def fabrication_loss(
    detector: Detector, x: Tensor, goals: Objects, strictness: float = 1
) -> Tensor:
    """How far the detector is from reporting each of `goals` under its label, and firmly.

    Each goal is given the candidate that is closest to it. `strictness` weighs the boxes' exact
    places against their scores.
    """
    boxes, columns = _tensors(goals, detector.classes, x)
    found = _within_reach(detector.candidates_near(x, boxes, 1), boxes)
    with torch.no_grad():
        costs = _reporting_costs(found[:, None], boxes, found.logits[:, columns], strictness)
    rows, chosen = (
        torch.from_numpy(each).to(x.device)
        for each in linear_sum_assignment(costs.nan_to_num(1e9, 1e9).cpu().numpy())
    )
    logits = found.logits[rows, columns[chosen]]
    return _reporting_costs(found[rows], boxes[chosen], logits, strictness).mean()


def flooding_loss(
    found: Candidates, square: Tensor, objects: Tensor, count: int, sure: float
) -> Tensor:
    """How far each class is from `count` false boxes with logits over `sure`, of any size or place.

    They are the likeliest that touch the box `square` and miss the Nx4 `objects`.
    """
    with torch.no_grad():
        overlaps = box_iou(found.boxes, torch.cat([square[None], objects]))
        is_false = (overlaps[:, 0] > 0) & (overlaps[:, 1:] < _SURELY_FALSE).all(dim=1)
    found, loss = found[is_false], found.logits.new_zeros(())
    for logits in found.logits.T:
        best = logits.argsort(descending=True)[: 30 * count + 100]
        apart = best[nms(found.boxes[best].detach(), logits[best].detach(), _APART)[:count]]
        # As in AP, each further false box of a class costs less.
        worth = torch.arange(1, len(apart) + 1, device=logits.device) ** -0.6
        loss = loss + functional.softplus(sure - logits[apart]) @ worth.to(logits)
    return loss


def vanishing_loss(detector: Detector, x: Tensor, objects: Objects) -> Tensor:
    """How far the detector is from reporting nothing, of any class, on each of `objects`."""
    boxes, _ = _tensors(objects, detector.classes, x)
    found, _ = _reporting(detector, x, boxes)
    costs = functional.softplus(_ABSENCE + found.logits.logsumexp(dim=1))
    if found.objectness is not None:
        costs = costs + functional.softplus(_OBJECTNESS + found.objectness) / 2
    return costs.mean()


def mislabelling_loss(detector: Detector, x: Tensor, goals: Objects) -> Tensor:
    """How far the detector is from reporting the objects at `goals` under these labels alone."""
    boxes, columns = _tensors(goals, detector.classes, x)
    found, owners = _reporting(detector, x, boxes)
    wanted = functional.one_hot(columns[owners], found.logits.shape[1]).bool()
    # With a softmax, raising one class lowers the rest. With sigmoids it does not.
    rivals = functional.softplus(found.logits).masked_fill(wanted, 0).sum(dim=1)
    return (_reporting_costs(found, boxes[owners], found.logits[wanted], 1) + rivals).mean()


def detector_loss(detector: Detector, x: Tensor, objects: Objects) -> Tensor:
    """The detector's training loss or, if it has none, the cross-entropy of its candidates."""
    has_area = (objects.boxes[:, 2:] > objects.boxes[:, :2]).all(axis=1)
    kept = has_area & np.isin(objects.labels, list(detector.classes))
    objects = objects.where(kept)
    if detector.has_training_loss:
        return detector.training_loss(x, objects)
    boxes, columns = _tensors(objects, detector.classes, x)
    found = detector.candidates(x)
    truth = torch.zeros_like(found.logits)
    overlaps = box_iou(found.boxes.detach(), boxes)
    if overlaps.numel():
        rows, owners = ((overlaps >= 0.5) | (overlaps == overlaps.amax(dim=0))).nonzero().T
        truth[rows, columns[owners]] = 1
    total = functional.binary_cross_entropy_with_logits(found.logits, truth, reduction="sum")
    return total / max(1, len(boxes))


def _within_reach(found: Candidates, boxes: Tensor) -> Candidates:
    """Of a dense grid, the part around `boxes`. A few queries are all kept, as they can travel."""
    if len(found) <= _DENSE or not len(boxes):
        return found
    around = torch.cat([boxes[:, :2].amin(dim=0), boxes[:, 2:].amax(dim=0)])
    near = box_iou(around[None], found.boxes.detach())[0].nonzero().ravel()
    return found[near] if len(near) >= len(boxes) else found


def _reporting(detector: Detector, x: Tensor, boxes: Tensor) -> tuple[Candidates, Tensor]:
    """The best-scored candidates on each box, and the index of the box that each is on."""
    found = detector.candidates_near(x, boxes, CANDIDATES_PER_OBJECT)
    with torch.no_grad():
        overlaps = box_iou(boxes, found.boxes)
        is_on = overlaps >= overlaps.amax(dim=1, keepdim=True).clamp(max=_ON_THE_OBJECT)
        scores = found.logits.amax(dim=1).expand_as(overlaps).masked_fill(~is_on, -torch.inf)
        best, rows = scores.topk(min(CANDIDATES_PER_OBJECT, len(found)))
        owners, ranks = best.isfinite().nonzero().T
    return found[rows[owners, ranks]], owners


def _reporting_costs(found: Candidates, boxes: Tensor, logits: Tensor, strictness: float) -> Tensor:
    """How far candidates with these `logits` are from being sure detections at `boxes`."""
    costs = functional.softplus(_CERTAINTY - logits)
    costs = costs + strictness * _box_distance(found.boxes, boxes, _BOX_WEIGHTS) / 5
    if found.proposals is None or found.objectness is None:
        return costs
    proposing = functional.softplus(_OBJECTNESS - found.objectness) / 2
    return costs + proposing + _box_distance(found.proposals, boxes, (1, 1, 1, 1))


def _box_distance(boxes: Tensor, goals: Tensor, weights: Iterable[float]) -> Tensor:
    """A smooth L1 distance of centres and log sizes, in units of the goal's size."""
    size, goal_size = ((each[..., 2:] - each[..., :2]).clamp(min=0.1) for each in (boxes, goals))
    shift = (boxes[..., :2] + boxes[..., 2:] - goals[..., :2] - goals[..., 2:]) / 2 / goal_size
    errors = torch.cat([shift, (size / goal_size).log()], dim=-1) * boxes.new_tensor(weights)
    return functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none").sum(dim=-1)


def _tensors(objects: Objects, classes: Classes, like: Tensor) -> tuple[Tensor, Tensor]:
    """The objects' boxes, and their labels as columns of the logits."""
    columns = [list(classes).index(label) for label in objects.labels.tolist()]
    return like.new_tensor(objects.boxes), like.new_tensor(columns, dtype=torch.int64)
