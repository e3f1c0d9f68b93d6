"""Objectives against a defense that takes its boxes from a depth model."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_iou

from armory_clamp.attacks import goals
from armory_clamp.attacks.objectives import Loss, Lure, Objective, Situation
from armory_clamp.frame import Objects
from armory_clamp.metrics import IOU
from armory_clamp.models import losses
from armory_clamp.models.detector import Detector

_MOST_FALSE = 6
_ON_THE_OBJECT = 0.35  # IoU
_SURE = 5.0  # the logit for a false box of the depth model's to reach


@dataclass(frozen=True)
class Reranking(Objective):
    """Make RGB support the false boxes that depth proposes near the patch, and not the true ones.

    Where depth may move, also raise the depth model's `count` likeliest false boxes of each
    class on the patch, and with `hides` lower its true ones nearby. If depth proposes nothing,
    RGB's objective is `Lure`.
    """

    count: int = 2
    hides: bool = False

    def loss(self, situation: Situation) -> Loss:
        site, objects, target = situation.site, situation.objects, situation.target
        square = np.r_[site.corners.min(axis=0), site.corners.max(axis=0)]
        true = objects.where(goals.near(objects, site, situation.labels))
        on_depth = partial(self._on_depth, square=square, objects=objects, hidden=true)
        proposed = goals.proposed(target.defended, target.clean)
        if not (len(proposed) and target.defended.has_candidates):
            return replace(Lure().loss(situation), on_depth=on_depth)
        same = (proposed.overlaps(objects) >= IOU) & (proposed.labels[:, None] == objects.labels)
        false = proposed[~same.any(axis=1)]
        false = false[goals.near(Objects(false.boxes, false.labels), site, situation.labels)]
        false = false[np.argsort(-false.scores)[:_MOST_FALSE]]
        both = Objects(false.boxes, false.labels) + true
        return Loss("reranking margin", partial(_on_rgb, count=len(false)), both, on_depth=on_depth)

    def _on_depth(
        self, detector: Detector, x: Tensor, square: np.ndarray, objects: Objects, hidden: Objects
    ) -> Tensor:
        found = detector.candidates(x)
        places = x.new_tensor(square), x.new_tensor(objects.boxes)
        loss = losses.flooding_loss(found, *places, self.count, _SURE)
        if self.hides:
            on_true = box_iou(x.new_tensor(hidden.boxes), found.boxes.detach()) > _ON_THE_OBJECT
            surest = found.logits.logsumexp(dim=1).expand_as(on_true).masked_fill(~on_true, -30)
            loss = loss + functional.softplus(_SURE + surest.logsumexp(dim=1)).sum()
        return loss


def _on_rgb(detector: Detector, x: Tensor, objects: Objects, count: int) -> Tensor:
    """Fabricate the first `count` of `objects`, and hide the rest."""
    false, true = objects.where(slice(count)), objects.where(slice(count, None))
    loss = losses.fabrication_loss(detector, x, false) if count else x.new_zeros(())
    return loss + losses.vanishing_loss(detector, x, true) if len(true.labels) else loss
