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
    logits = found.logits[:, columns].T  # objects x candidates
    if not len(found):
        return logits.sum()
    with torch.no_grad():
        overlaps = box_iou(boxes, found.boxes)
        centres = (found.boxes[:, :2] + found.boxes[:, 2:]) / 2
        is_on = ((centres >= boxes[:, None, :2]) & (centres <= boxes[:, None, 2:])).all(dim=2)
        is_false = is_on & (overlaps.amax(dim=0) < _SURELY_FALSE)
    true = logits.masked_fill(overlaps < _MAYBE_TRUE, _NEVER).logsumexp(dim=1)
    false = logits.masked_fill(~is_false, _NEVER).amax(dim=1)
    raising = functional.softplus(_MARGIN - false) * is_false.any(dim=1)
    return (functional.softplus(_MARGIN + true) + raising).sum()
