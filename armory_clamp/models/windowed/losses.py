"""Losses on a replayed Faster R-CNN."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection.roi_heads import fastrcnn_loss
from torchvision.ops import box_iou, clip_boxes_to_image

from armory_clamp.models.windowed.rcnn import Replay, WindowedRCNN
from armory_clamp.models.windowed.window import Box

LOSSES = ("loss_classifier", "loss_box_reg", "loss_objectness", "loss_rpn_box_reg")
# Logits to reach. mAP ranks by score, so a false box must outscore the true ones to count.
_OBJECTNESS, _CERTAINTY = 2.0, 6.0
_ANCHORS_PER_OBJECT = 6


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


class MarginLoss:
    """How far the model is from reporting each of the goal's boxes under its label, and firmly.

    Label 0 asks for no detection there. Nothing is sampled, and only the features under the boxes
    are computed. With `seen`, the boxes are objects that the model already proposes.
    `strictness` weighs the boxes' exact places against their scores.
    """

    def __init__(
        self, rcnn: WindowedRCNN, goal: dict[str, Tensor], seen: bool = False, strictness: float = 1
    ) -> None:
        self.rcnn, self.strictness = rcnn, strictness
        _, (resized,) = rcnn.model.transform(rcnn.clean, [goal])
        boxes = resized["boxes"]
        around = torch.cat([boxes[:, :2].amin(dim=0), boxes[:, 2:].amax(dim=0)])
        near = box_iou(around[None], rcnn.anchors)[0].nonzero().ravel()
        rank = box_iou(boxes, rcnn.anchors[near])
        if seen:
            rank = (rank >= 0.5 * rank.amax(dim=1, keepdim=True)) + rcnn.objectness()[
                near
            ].sigmoid()
        per_box = min(_ANCHORS_PER_OBJECT if seen else 1, len(near))
        self.anchors, order = near[rank.topk(per_box).indices].ravel().sort()
        self.boxes, self.labels = boxes[order // per_box], goal["labels"][order // per_box]
        self.reads: list[Box | None] | None = rcnn.regions_under(around, self.anchors, boxes)

    def __call__(self, replay: Replay) -> Tensor:
        rcnn, rpn, wanted = self.rcnn, self.rcnn.model.rpn, self.labels > 0
        anchors = rcnn.anchors[self.anchors]
        scores, offsets = rcnn.head_at(replay.levels, self.anchors)
        proposing = functional.softplus(_OBJECTNESS - torch.where(wanted, scores, -scores))
        placing = _distance(offsets, rpn.box_coder.encode_single(self.boxes, anchors))
        proposals = rpn.box_coder.decode_single(offsets.detach(), anchors)
        proposals = clip_boxes_to_image(proposals, rcnn.size)
        proposals[:, 2:] = proposals[:, 2:].maximum(proposals[:, :2] + 1)

        kept, logits, offsets = rcnn.classify(replay.levels, proposals)
        own = torch.arange(len(kept), device=kept.device), self.labels[kept]
        rivals = logits.index_put(own, logits.new_tensor(-torch.inf)).logsumexp(dim=1)
        naming = functional.softplus(_CERTAINTY - (logits[own] - rivals))
        exact = rcnn.model.roi_heads.box_coder.encode_single(self.boxes[kept], proposals[kept])
        refining = _distance(offsets.unflatten(1, (-1, 4))[own], exact) * wanted[kept]
        total = naming.sum() + proposing.sum() / 2 + (placing * wanted).sum()
        return (total + self.strictness * refining.sum() / 5) / len(anchors)


def _distance(offsets: Tensor, wanted: Tensor) -> Tensor:
    return functional.smooth_l1_loss(offsets, wanted, reduction="none").sum(dim=1)
