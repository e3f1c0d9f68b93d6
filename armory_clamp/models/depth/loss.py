"""The depth network's training loss."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import distance_box_iou_loss

from armory_clamp.datasets.rendered.crops import Crop
from armory_clamp.frame import box_areas
from armory_clamp.models.depth.network import STRIDES

_SIZES = np.array([(0, 72), (56, np.inf)])  # of the objects that each level reports, in pixels
_BOX_WEIGHT = 2.5


def training_loss(
    boxes: Tensor, logits: Tensor, cells: tuple[Tensor, Tensor], crops: Sequence[Crop]
) -> Tensor:
    """Plain cross-entropy on whether a cell's own box is right, so scores are probabilities."""
    centres, levels = (each.cpu().numpy() for each in cells)
    counted, owned = np.ones(logits.shape[:2], np.float32), []
    for index, crop in enumerate(crops):
        counted[index] = ~_near_centres(crop.ignored.boxes, centres, levels, 0.5).any(axis=0)
        order = np.argsort(box_areas(crop.objects.boxes))  # the smallest has the first claim
        truths, labels = crop.objects.boxes[order], crop.objects.labels[order]
        sizes = np.sqrt(box_areas(truths))[:, None]
        suits = (sizes >= _SIZES[:, 0]) & (sizes < _SIZES[:, 1])
        claims = _near_centres(truths, centres, levels, 0.2, 1.5) & suits[:, levels]
        (claimed,) = claims.any(axis=0).nonzero()
        owners = claims[:, claimed].argmax(axis=0) if len(claimed) else claimed
        counted[index, claimed] = 1
        owned.append(
            np.column_stack(
                [np.full_like(claimed, index), claimed, labels[owners] - 1, truths[owners]]
            )
        )
    table = logits.new_tensor(np.vstack(owned))
    (frames, claimed_cells, columns), true = table[:, :3].long().T, table[:, 3:]
    found, targets = boxes[frames, claimed_cells], torch.zeros_like(logits)
    targets[frames, claimed_cells, columns] = (
        (_paired_iou(found.detach(), true) - 0.3) / 0.45
    ).clamp(0.1, 1)
    weights = logits.new_tensor(counted)[..., None]
    scoring = functional.binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum")
    placing = distance_box_iou_loss(found, true, "sum")
    return (scoring + _BOX_WEIGHT * placing) / max(len(table), 8)


def _near_centres(
    boxes: np.ndarray, centres: np.ndarray, levels: np.ndarray, share: float, most: float = np.inf
) -> np.ndarray:
    """Boxes x cells: near its middle by `share` of its sides, but by `most` cells at most."""
    near = np.zeros((len(boxes), len(centres)), bool)
    for level, stride in enumerate(STRIDES):
        own = levels == level
        reach = (share * (boxes[:, 2:] - boxes[:, :2])).clip(0.7 * stride, most * stride)
        middle = (boxes[:, :2] + boxes[:, 2:]) / 2
        across, down = (
            abs(centres[own, k] - middle[:, k, None]) <= reach[:, k, None] for k in (0, 1)
        )
        near[:, own] = across & down
    return near


def _paired_iou(first: Tensor, second: Tensor) -> Tensor:
    sides = torch.minimum(first[:, 2:], second[:, 2:]) - torch.maximum(first[:, :2], second[:, :2])
    shared = sides.clamp(min=0).prod(dim=1)
    areas = [(each[:, 2:] - each[:, :2]).prod(dim=1) for each in (first, second)]
    return shared / (areas[0] + areas[1] - shared)
