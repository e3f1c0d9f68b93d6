"""A Faster R-CNN's training loss, computed on windows."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.roi_heads import fastrcnn_loss

from armory_clamp.models.windowed.rcnn import Replay, WindowedRCNN

LOSSES = ("loss_classifier", "loss_box_reg", "loss_objectness", "loss_rpn_box_reg")


class WindowedTrainingLoss:
    """The losses of `model`, in training mode, less the terms that the windows cannot move.

    Proposals and samples are drawn afresh on every call, exactly as the model would draw them.
    """

    def __init__(self, rcnn: WindowedRCNN, model: GeneralizedRCNN, target: dict[str, Tensor]):
        self.rpn, self.heads, self.target = model.rpn, model.roi_heads, target
        _, self.resized = model.transform(rcnn.clean, [target])
        (self.anchor_labels,), (self.matched_boxes,) = self.rpn.assign_targets_to_anchors(
            [rcnn.anchors], self.resized
        )
        self.anchor_pools = self.rpn.fg_bg_sampler.pools(self.anchor_labels)

    def is_for(self, target: dict[str, Tensor]) -> bool:
        return all(torch.equal(values, target[key]) for key, values in self.target.items())

    def __call__(self, replay: Replay, names: Sequence[str]) -> Tensor:
        proposals = replay.proposals(self.rpn)
        losses = self._proposal_losses(replay) | self._box_losses(replay, proposals)
        return sum((losses[name] for name in names if name in losses), proposals.new_zeros(()))

    def _proposal_losses(self, replay: Replay) -> dict[str, Tensor]:
        rpn = self.rpn
        sampled = torch.cat(rpn.fg_bg_sampler.draw(*self.anchor_pools)).sort().values
        scores, offsets = replay.propose(sampled)
        wanted = rpn.box_coder.encode([self.matched_boxes[sampled]], [replay.anchors[sampled]])
        losses = rpn.compute_loss(scores, offsets, [self.anchor_labels[sampled]], wanted)
        return dict(zip(LOSSES[2:], losses, strict=True))

    def _box_losses(self, replay: Replay, proposals: Tensor) -> dict[str, Tensor]:
        (boxes,), _, (labels,), (wanted,) = self.heads.select_training_samples(
            [proposals], self.resized
        )
        if not len(kept := replay.changed(boxes)):
            return {}
        losses = fastrcnn_loss(*replay.classify(boxes[kept]), [labels[kept]], [wanted[kept]])
        share = len(kept) / len(boxes)
        return {name: loss * share for name, loss in zip(LOSSES[:2], losses, strict=True)}
