"""Losses on a replayed Faster R-CNN."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.models.detection.roi_heads import fastrcnn_loss

from armory_clamp.models.windowed.rcnn import Replay, WindowedRCNN
from armory_clamp.models.windowed.window import Box

LOSSES = ("loss_classifier", "loss_box_reg", "loss_objectness", "loss_rpn_box_reg")


class TrainingLoss:
    """The model's own losses against `target`, less the terms that the windows cannot move.

    Proposals and samples are drawn afresh on every call, exactly as the model would draw them.
    """

    reads: list[Box | None] | None = None

    def __init__(self, rcnn: WindowedRCNN, target: dict[str, Tensor], names: Sequence[str]) -> None:
        self.rcnn, self.names, rpn = rcnn, names, rcnn.model.rpn
        _, self.targets = rcnn.model.transform(rcnn.clean, [target])
        (self.anchor_labels,), (self.matched_boxes,) = rpn.assign_targets_to_anchors(
            [rcnn.anchors], self.targets
        )
        self.anchor_pools = rpn.fg_bg_sampler.pools(self.anchor_labels)

    def __call__(self, replay: Replay) -> Tensor:
        losses = self._proposal_losses(replay) | self._box_losses(replay)
        zero = replay.window.values.new_zeros(())
        return sum((losses[name] for name in self.names if name in losses), zero)

    def _proposal_losses(self, replay: Replay) -> dict[str, Tensor]:
        rpn = self.rcnn.model.rpn
        sampled = torch.cat(rpn.fg_bg_sampler.draw(*self.anchor_pools)).sort().values
        scores, offsets = self.rcnn.head_at(replay.levels, sampled)
        wanted = rpn.box_coder.encode([self.matched_boxes[sampled]], [self.rcnn.anchors[sampled]])
        losses = rpn.compute_loss(scores, offsets, [self.anchor_labels[sampled]], wanted)
        return dict(zip(LOSSES[2:], losses, strict=True))

    def _box_losses(self, replay: Replay) -> dict[str, Tensor]:
        heads, proposals = self.rcnn.model.roi_heads, self.rcnn.proposals(replay)
        (boxes,), _, (labels,), (wanted,) = heads.select_training_samples([proposals], self.targets)
        kept, *predictions = self.rcnn.classify(replay.levels, boxes)
        if not len(kept):
            return {}
        losses = fastrcnn_loss(*predictions, [labels[kept]], [wanted[kept]])
        share = len(kept) / len(boxes)
        return {name: loss * share for name, loss in zip(LOSSES[:2], losses, strict=True)}
