"""The gradient of torchvision's Faster R-CNN losses, computed on windows."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.roi_heads import RoIHeads, fastrcnn_loss
from torchvision.models.detection.rpn import (
    RegionProposalNetwork,
    RPNHead,
    concat_box_prediction_layers,
)
from torchvision.ops import MultiScaleRoIAlign

from armory_clamp.models.windowed.features import FeatureMap
from armory_clamp.models.windowed.rules import NotWindowable
from armory_clamp.models.windowed.tape import Tape
from armory_clamp.models.windowed.window import Box, Window, read

LOSSES = ("loss_classifier", "loss_box_reg", "loss_objectness", "loss_rpn_box_reg")
_MAX_SHARE = 0.5  # past this share of the frame, windows save nothing
_RGB = 3
# Recomputed and clean values round differently. With this margin, the max pooling of a ResNet's
# stem never compares the two where the gradient matters, and so breaks ties as the model does.
_TIE_MARGIN = 4


class WindowedRCNN:
    """Gradients near one clean frame (1xCxHxW), once `aim` has set the targets.

    `model` must be a private copy in training mode with `SeededSampler`s. Proposals and samples
    are drawn afresh on every call, exactly as the model itself would draw them.
    """

    def __init__(self, model: GeneralizedRCNN, clean: Tensor, losses: Sequence[str]) -> None:
        _check_is_standard(model)
        self.model, self.clean, self.losses = model, clean, losses
        self.images, _ = model.transform(clean)
        self.tape = self._record(_RGB)
        levels = self.tape.clean_outputs[: len(self.names)]
        self.features = dict(zip(self.names, levels, strict=True))
        self.anchors = model.rpn.anchor_generator(self.images, levels)[0]
        self.per_pixel = model.rpn.head.cls_logits.out_channels
        self.level_sizes = [self.per_pixel * level[0, 0].numel() for level in levels]
        # A first call makes the pooler work out its scales.
        model.roi_heads.box_roi_pool(self.features, [self.anchors[:1]], self.images.image_sizes)

    def detect(self) -> dict[str, Tensor]:
        """The model's detections in the clean frame, from the maps that were recorded."""
        model, sizes = self.model, self.images.image_sizes
        modes = {module: module.training for module in model.modules()}
        model.eval()
        proposals = self._propose(self.tape.clean_outputs[len(self.names) :])
        detections, _ = model.roi_heads(self.features, proposals, sizes)
        (detected,) = model.transform.postprocess(detections, sizes, [self.clean.shape[2:]])
        for module, training in modes.items():
            module.training = training
        return detected

    def aim(self, target: dict[str, Tensor]) -> None:
        """Set the boxes and labels that the losses are taken against."""
        rpn = self.model.rpn
        _, self.targets = self.model.transform(self.clean, [target])
        (self.anchor_labels,), (self.matched_boxes,) = rpn.assign_targets_to_anchors(
            [self.anchors], self.targets
        )
        self.anchor_pools = rpn.fg_bg_sampler.pools(self.anchor_labels)

    def gradient(self, x: Tensor, wanted: Box) -> Tensor | None:
        """The gradient at `x`, exact within `wanted`. None if `x` differs too widely from clean."""
        x = x.detach().requires_grad_()
        image = self.model.transform(x)[0].tensors
        differs = image.detach() != self.images.tensors
        box = self._resized(wanted, x).grown(_TIE_MARGIN).intersection(Box.whole(image))
        box = box.union(Box.around(differs[0].any(dim=0)))
        if box.area > _MAX_SHARE * image[0, 0].numel():
            return None
        if differs[:, self.tape.channels :].any():
            self.tape = self._record(image.shape[1])
        values = box.crop(image[:, : self.tape.channels])
        values = values.contiguous(memory_format=torch.channels_last)
        losses = self._losses(self.tape.replay(Window(values, box)))
        total = sum((losses[name] for name in self.losses if name in losses), 0 * values.sum())
        return torch.autograd.grad(total, x)[0]

    def _record(self, channels: int) -> Tape:
        def network(image: Tensor) -> list[Tensor]:
            features = self.model.backbone(image)
            named = {"0": features} if isinstance(features, Tensor) else features
            self.names = list(named)
            # Proposals need every score but no gradient; `_proposal_losses` supplies that.
            scores, offsets = self.model.rpn.head([level.detach() for level in named.values()])
            return [*named.values(), *scores, *offsets]

        return Tape(network, self.images.tensors, channels)

    def _resized(self, box: Box, x: Tensor) -> Box:
        """The pixels of the model's resized input that `box` can influence."""
        size = self.images.image_sizes[0]
        if tuple(size) == x.shape[2:]:
            return box
        zoom = [resized / length for resized, length in zip(size, x.shape[2:], strict=True)]
        edges = zip(box.grown(1), zoom * 2, strict=True)
        return Box(*(round(edge * factor) for edge, factor in edges)).grown(1)

    def _losses(self, windows: list[Window | None]) -> dict[str, Tensor]:
        """The model's losses, less terms that the windows cannot move."""
        outputs, count = list(zip(self.tape.clean_outputs, windows, strict=True)), len(self.names)
        levels = [FeatureMap(*output) for output in outputs[:count]]
        head = [read(clean, window, Box.whole(clean)) for clean, window in outputs[count:]]
        return self._proposal_losses(levels) | self._box_losses(levels, self._propose(head))

    def _propose(self, head: list[Tensor]) -> list[Tensor]:
        """As the model does, but decoding only the anchors that score well enough."""
        rpn, count = self.model.rpn, len(self.names)
        scores, offsets = concat_box_prediction_layers(head[:count], head[count:])
        best = rpn._get_top_n_idx(scores.T, self.level_sizes)[0]
        boxes = rpn.box_coder.decode(offsets[best], [self.anchors[best]]).view(1, -1, 4)
        counts = [min(rpn.pre_nms_top_n(), size) for size in self.level_sizes]
        return rpn.filter_proposals(boxes, scores[best], self.images.image_sizes, counts)[0]

    def _proposal_losses(self, levels: list[FeatureMap]) -> dict[str, Tensor]:
        """The loss reads a few sampled anchors, so the head runs on their surroundings alone."""
        rpn, radius = self.model.rpn, len(self.model.rpn.head.conv)
        sampled = torch.cat(rpn.fg_bg_sampler.draw(*self.anchor_pools)).sort().values
        parts, first = [], 0
        for level, size in zip(levels, self.level_sizes, strict=True):
            pixels = (
                sampled[(sampled >= first) & (sampled < first + size)] - first
            ) // self.per_pixel
            width, first = level.clean.shape[3], first + size
            parts.append(level.neighbourhoods(pixels // width, pixels % width, radius))
        hidden, on_map = (torch.cat(part) for part in zip(*parts, strict=True))
        for convolution, activation in rpn.head.conv:
            on_map = on_map[..., 1:-1, 1:-1]
            hidden = activation(functional.conv2d(hidden, convolution.weight, convolution.bias))
            hidden = hidden * on_map
        own = torch.arange(len(sampled), device=sampled.device), sampled % self.per_pixel
        scores = rpn.head.cls_logits(hidden).flatten(1)[own]
        offsets = rpn.head.bbox_pred(hidden).reshape(len(sampled), self.per_pixel, 4)[own]
        wanted = rpn.box_coder.encode([self.matched_boxes[sampled]], [self.anchors[sampled]])
        losses = rpn.compute_loss(scores, offsets, [self.anchor_labels[sampled]], wanted)
        return dict(zip(LOSSES[2:], losses, strict=True))

    def _box_losses(self, levels: list[FeatureMap], proposals: list[Tensor]) -> dict[str, Tensor]:
        """Only the sampled boxes that read a window have a gradient; the others are skipped."""
        heads, pool = self.model.roi_heads, self.model.roi_heads.box_roi_pool
        (boxes,), _, (labels,), (wanted,) = heads.select_training_samples(proposals, self.targets)
        pooled_levels = [
            level
            for name, level in zip(self.names, levels, strict=True)
            if name in pool.featmap_names
        ]
        level_of_box = pool.map_levels([boxes])
        pooled, chosen = [], []
        for index, (level, scale) in enumerate(zip(pooled_levels, pool.scales, strict=True)):
            own = ((level_of_box == index) & level.touches(boxes * scale)).nonzero().ravel()
            pooled.append(
                level.roi_align(boxes[own] * scale, pool.output_size, pool.sampling_ratio)
            )
            chosen.append(own)
        kept = torch.cat(chosen)
        if not len(kept):
            return {}
        predictions = heads.box_predictor(heads.box_head(torch.cat(pooled)))
        losses = fastrcnn_loss(*predictions, [labels[kept]], [wanted[kept]])
        share = len(kept) / len(boxes)
        return {name: loss * share for name, loss in zip(LOSSES[:2], losses, strict=True)}


def _check_is_standard(model: GeneralizedRCNN) -> None:
    """Any backbone can be recorded, but the heads must be those that this file follows."""
    if type(model).forward is not GeneralizedRCNN.forward:
        raise NotWindowable("it is not a torchvision Faster R-CNN")
    heads = model.roi_heads
    parts = [
        (model.rpn, RegionProposalNetwork),
        (getattr(model.rpn, "head", None), RPNHead),
        (heads, RoIHeads),
        (getattr(heads, "box_roi_pool", None), MultiScaleRoIAlign),
    ]
    for part, expected in parts:
        if type(part) is not expected:
            raise NotWindowable(f"its {expected.__name__} is not torchvision's")
    bypassed = [model, *model.rpn.modules(), heads, heads.box_roi_pool]
    if any(m._forward_hooks or m._forward_pre_hooks or "forward" in vars(m) for m in bypassed):
        raise NotWindowable("its heads have hooks")
    if any(m._backward_hooks or m._backward_pre_hooks for m in model.modules()):
        raise NotWindowable("it has backward hooks")
    if heads.has_mask() or heads.has_keypoint() or heads.box_roi_pool.sampling_ratio < 1:
        raise NotWindowable("it predicts masks or keypoints, or pools with adaptive sampling")
    if len(model.transform.min_size) > 1:
        raise NotWindowable("it resizes frames at random")
