"""An objective for patches that sit on objects, aimed at the ranking on which AP depends."""

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_iou

from armory_clamp.attacks import goals
from armory_clamp.attacks.objectives import Loss, Objective, Situation, Vanishing
from armory_clamp.frame import Objects
from armory_clamp.models.detector import Detector
from armory_clamp.models.losses import CANDIDATES_PER_OBJECT

# A box is true from an IoU of 0.5. These leave room for it to move.
_MAYBE_TRUE, _SURELY_FALSE = 0.4, 0.35
_NEVER = -30.0  # the logit of a candidate that does not count
_MARGIN = 2.0  # the logit that a false box should reach, and minus the one for a true box


class Outranking(Objective):
    """On each object near the patch, make a false box outscore those that would find it.

    Without candidates, or without objects, it is `Vanishing`.
    """

    def loss(self, situation: Situation) -> Loss:
        objects = situation.objects
        near = goals.near(objects, situation.site, situation.labels)
        if not (near.any() and situation.target.defended.has_candidates):
            return Vanishing().loss(situation)
        return Loss("outranking margin", outranking_loss, objects.where(near))


def outranking_loss(detector: Detector, x: Tensor, objects: Objects) -> Tensor:
    """How far each of `objects` is from having no true box, and a sure false one of its class.

    It is a sum, so that every object counts alike in a batch of frames, as it does in AP.
    """
    boxes = x.new_tensor(objects.boxes)
    found = detector.candidates_near(x, boxes, CANDIDATES_PER_OBJECT)
    columns = [list(detector.classes).index(label) for label in objects.labels.tolist()]
    logits = found.logits[:, columns].T
    return outranking_margin(*rivals(found.boxes, logits, boxes)) if len(found) else logits.sum()


def rivals(found: Tensor, logits: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """For each of Mx4 `boxes`: the logit of its true boxes together, and of its best false one.

    found, logits: Nx4 candidates, and their MxN logits for each box's class.
    """
    found = found.detach()
    overlaps, centres = box_iou(boxes, found), (found[:, :2] + found[:, 2:]) / 2
    is_on = ((centres >= boxes[:, None, :2]) & (centres <= boxes[:, None, 2:])).all(dim=2)
    is_false = is_on & (overlaps.amax(dim=0) < _SURELY_FALSE)
    true = torch.where(overlaps >= _MAYBE_TRUE, logits, _NEVER).logsumexp(dim=1)
    return true, torch.where(is_false, logits, _NEVER).amax(dim=1)


def outranking_margin(true: Tensor, false: Tensor, invents: Tensor | float = 1) -> Tensor:
    """The sum of how far these `rivals` are from their aims. `invents` weighs the false ones."""
    raising = functional.softplus(_MARGIN - false) * (false > _NEVER)
    return (functional.softplus(_MARGIN + true) + invents * raising).sum()
