"""torchvision's Faster R-CNN on frames near a recorded one, computed on windows."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork, RPNHead
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import MultiScaleRoIAlign

from armory_clamp.models.compact import NativeSize
from armory_clamp.models.windowed.features import FeatureMap
from armory_clamp.models.windowed.proposals import propose
from armory_clamp.models.windowed.rules import NotWindowable
from armory_clamp.models.windowed.tape import Tape
from armory_clamp.models.windowed.window import Box, Window

_MAX_SHARE = 0.5  # past this share of the frame, recording anew is cheaper
_RGB = 3
# Recomputed and clean values round differently. With this margin, the max pooling of a ResNet's
# stem never compares the two where the gradient matters, and so breaks ties as the model does.
_TIE_MARGIN = 4


@dataclass(eq=False)
class Replay:
    """The pyramid's levels, then the proposal head's scores and offsets, for one input window."""

    window: Window
    levels: list[FeatureMap]
    head: list[FeatureMap]
    proposals: Tensor | None = None


class Loss(Protocol):
    """`reads` holds the part of each of the tape's outputs that it needs, or is None for all."""

    reads: list[Box | None] | None

    def __call__(self, replay: Replay) -> Tensor: ...


class WindowedRCNN:
    """`model` near the frame `clean` (1xCxHxW). It must be a private copy in training mode."""

    def __init__(self, model: GeneralizedRCNN, clean: Tensor) -> None:
        _check_is_standard(model)
        self.model, self.clean = model, clean
        self.images, _ = model.transform(clean)
        self.size = self.images.image_sizes[0]
        self._normalises_only = (
            type(model.transform) in (GeneralizedRCNNTransform, NativeSize)
            and tuple(self.size) == clean.shape[2:]
            and not _is_hooked(model.transform)
        )
        self.tape = self._record(_RGB)
        self.maps = self.tape.clean_outputs[: len(self.names)]
        self.anchors = model.rpn.anchor_generator(self.images, self.maps)[0]
        self.per_pixel = model.rpn.head.cls_logits.out_channels
        self._last: tuple[object, Replay] | None = None
        # A first call makes the pooler work out its scales.
        features = dict(zip(self.names, self.maps, strict=True))
        model.roi_heads.box_roi_pool(features, [self.anchors[:1]], [self.size])

    @torch.no_grad()
    def detect(self, x: Tensor) -> dict[str, Tensor] | None:
        """The model's detections in `x`. None if `x` differs too widely from the clean frame."""
        if not (window := self._window(x, Box(0, 0, 0, 0))):
            return None
        model, replay = self.model, self._replay(window, None)
        features = {n: level.whole() for n, level in zip(self.names, replay.levels, strict=True)}
        modes = {module: module.training for module in model.modules()}
        model.eval()
        found, _ = model.roi_heads(features, [self.proposals(replay)], [self.size])
        (detected,) = model.transform.postprocess(found, [self.size], [x.shape[2:]])
        for module, training in modes.items():
            module.training = training
        return detected

    def gradient(self, x: Tensor, wanted: Box, loss: Loss) -> tuple[Tensor, float] | None:
        """The gradient at `x`, exact within `wanted`, and the loss. None as for `detect`."""
        x = x.detach().requires_grad_()
        if not (window := self._window(x, wanted)):
            return None
        # A defense that erases the patch hands over the same frame on every step.
        if not (self._last and self._last[0] is loss.reads and self._last[1].window.equals(window)):
            self._last = None  # frees the last graph first
            leaf = Window(window.values.detach().requires_grad_(), window.box)
            self._last = loss.reads, self._replay(leaf, loss.reads)
        replay = self._last[1]
        total = loss(replay) + 0 * replay.window.values.sum()
        (at_window,) = torch.autograd.grad(total, replay.window.values, retain_graph=True)
        return torch.autograd.grad(window.values, x, at_window)[0], total.item()

    def proposals(self, replay: Replay) -> Tensor:
        if replay.proposals is None:
            head = [output.whole() for output in replay.head]
            replay.proposals = propose(self.model.rpn, head, self.anchors, self.size)
        return replay.proposals

    def objectness(self) -> Tensor:
        """Every anchor's score in the clean frame."""
        scores = self.tape.clean_outputs[len(self.names) : 2 * len(self.names)]
        return torch.cat([level.permute(0, 2, 3, 1).ravel() for level in scores])

    def regions_under(self, around: Tensor, anchors: Tensor, boxes: Tensor) -> list[Box | None]:
        """What `head_at` reads for `anchors`, and `classify` for about `boxes`, within `around`."""
        pool, sizes = self.model.roi_heads.box_roi_pool, [m[0, 0].numel() for m in self.maps]
        ends = torch.tensor(sizes, device=anchors.device).cumsum(0) * self.per_pixel
        used = {self.names[level] for level in torch.bucketize(anchors, ends, right=True)}
        pooled = [name for name in self.names if name in pool.featmap_names]
        used |= {pooled[level] for level in pool.map_levels([boxes * 0.6, boxes * 1.6]).unique()}
        regions: list[Box | None] = [None] * len(self.tape.clean_outputs)
        for index, (name, level) in enumerate(zip(self.names, self.maps, strict=True)):
            scale = level.shape[3] / self.images.tensors.shape[3]
            left, top, right, bottom = (around * scale).long().tolist()
            region = Box(top, left, bottom + 1, right + 1).grown(len(self.model.rpn.head.conv) + 2)
            regions[index] = region.intersection(Box.whole(level)) if name in used else None
        return regions

    def head_at(self, levels: list[FeatureMap], anchors: Tensor) -> tuple[Tensor, Tensor]:
        """The scores and offsets of a few anchors (sorted indices), from their surroundings."""
        head, parts, first = self.model.rpn.head, [], 0
        for level in levels:
            height, width = level.clean.shape[2:]
            size = height * width * self.per_pixel
            own = anchors[(anchors >= first) & (anchors < first + size)]
            pixels, first = (own - first) // self.per_pixel, first + size
            parts.append(level.neighbourhoods(pixels // width, pixels % width, len(head.conv)))
        hidden, on_map = (torch.cat(part) for part in zip(*parts, strict=True))
        for convolution, activation in head.conv:
            on_map = on_map[..., 1:-1, 1:-1]
            hidden = activation(functional.conv2d(hidden, convolution.weight, convolution.bias))
            hidden = hidden * on_map
        rows = torch.arange(len(anchors), device=anchors.device), anchors % self.per_pixel
        offsets = head.bbox_pred(hidden).reshape(len(anchors), self.per_pixel, 4)
        return head.cls_logits(hidden).flatten(1)[rows], offsets[rows]

    def classify(self, levels: list[FeatureMap], boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Which of the boxes read a window, and the box head's logits and offsets for those."""
        heads, pool = self.model.roi_heads, self.model.roi_heads.box_roi_pool
        named = zip(self.names, levels, strict=True)
        pooled_levels = [level for name, level in named if name in pool.featmap_names]
        level_of_box = pool.map_levels([boxes])
        pooled, chosen = [], []
        for index, (level, scale) in enumerate(zip(pooled_levels, pool.scales, strict=True)):
            own = ((level_of_box == index) & level.touches(boxes * scale)).nonzero().ravel()
            pooled.append(
                level.roi_align(boxes[own] * scale, pool.output_size, pool.sampling_ratio)
            )
            chosen.append(own)
        logits, offsets = heads.box_predictor(heads.box_head(torch.cat(pooled)))
        return torch.cat(chosen), logits, offsets

    def _window(self, x: Tensor, wanted: Box) -> Window | None:
        """The model's input for `x`, in a box that holds `wanted` and all that differs."""
        if x.shape != self.clean.shape:
            return None
        transform = self.model.transform
        image = x if self._normalises_only else transform(x)[0].tensors
        clean = self.clean if self._normalises_only else self.images.tensors
        changed = Box.around_differences(image.detach(), clean)
        if changed and changed.area > _MAX_SHARE * image[0, 0].numel():
            return None
        if wanted.area:
            box = self._resized(wanted, x).grown(_TIE_MARGIN).union(changed)
        else:
            box = changed or Box(0, 0, 1, 1)
        box = box.intersection(Box.whole(image))
        values = box.crop(image)
        if self._normalises_only:
            values = transform.normalize(values[0])[None]
        fixed = slice(self.tape.channels, None)
        if not torch.equal(values[:, fixed], box.crop(self.images.tensors[:, fixed])):
            self.follow_depth()
        values = values[:, : self.tape.channels].contiguous(memory_format=torch.channels_last)
        return Window(values, box)

    def follow_depth(self) -> None:
        """From now on, recompute the depth stream too."""
        if self.tape.channels < self.images.tensors.shape[1]:
            self.tape, self._last = self._record(self.images.tensors.shape[1]), None

    def _replay(self, window: Window, reads: list[Box | None] | None) -> Replay:
        windows = self.tape.replay(window, reads)
        maps = [FeatureMap(*pair) for pair in zip(self.tape.clean_outputs, windows, strict=True)]
        return Replay(window, maps[: len(self.names)], maps[len(self.names) :])

    def _record(self, channels: int) -> Tape:
        def network(image: Tensor) -> list[Tensor]:
            features = self.model.backbone(image)
            named = {"0": features} if isinstance(features, Tensor) else features
            self.names = list(named)
            # Proposals need every score but no gradient; `head_at` supplies that.
            scores, offsets = self.model.rpn.head([level.detach() for level in named.values()])
            return [*named.values(), *scores, *offsets]

        return Tape(network, self.images.tensors, channels)

    def _resized(self, box: Box, x: Tensor) -> Box:
        """The pixels of the model's resized input that `box` can influence."""
        if tuple(self.size) == x.shape[2:]:
            return box
        zoom = [resized / length for resized, length in zip(self.size, x.shape[2:], strict=True)]
        edges = zip(box.grown(1), zoom * 2, strict=True)
        return Box(*(round(edge * factor) for edge, factor in edges)).grown(1)


def _is_hooked(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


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
    if any(map(_is_hooked, bypassed)):
        raise NotWindowable("its heads have hooks")
    if any(m._backward_hooks or m._backward_pre_hooks for m in model.modules()):
        raise NotWindowable("it has backward hooks")
    if heads.has_mask() or heads.has_keypoint() or heads.box_roi_pool.sampling_ratio < 1:
        raise NotWindowable("it predicts masks or keypoints, or pools with adaptive sampling")
    if len(model.transform.min_size) > 1:
        raise NotWindowable("it resizes frames at random")
