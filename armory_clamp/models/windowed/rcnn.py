"""torchvision's Faster R-CNN on frames near a recorded one, computed on windows."""

import copy
from collections import deque
from functools import reduce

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
from armory_clamp.models.windowed.tape import MAX_SHARE, TIE_MARGIN, Tape
from armory_clamp.models.windowed.window import Box, Window

_RGB = 3
_REMEMBERED_READS = 16

Reads = list[Box | None]  # the part of each of the tape's outputs that is needed


class WindowedRCNN:
    """`model` near the frame `clean` (1xCxHxW). It must be a private copy in evaluation mode."""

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
        self.recent_reads: deque[Reads] = deque(maxlen=_REMEMBERED_READS)

    def forked(self) -> WindowedRCNN:
        """The same recording, for an attack that reads other places."""
        twin = copy.copy(self)
        twin.recent_reads = deque(maxlen=_REMEMBERED_READS)
        return twin

    def replay(self, x: Tensor, wanted: Box, focus: Box | None = None) -> Replay | None:
        """The model on `x`, with a gradient that is exact within `wanted`.

        With a `focus`, changes are followed only near that and what differs from the clean frame.
        None if `x` differs too widely.
        """
        if not (window := self._window(x, wanted)):
            return None
        return Replay(self, window, focus and self._resized(focus, x).union(window.box))

    def detect(self, x: Tensor) -> dict[str, Tensor] | None:
        """The model's detections in `x`. None as for `replay`."""
        if not (replay := self.replay(x, Box(0, 0, 0, 0))):
            return None
        model, proposals = self.model, replay.proposals(self.model.rpn)
        features = {n: level.whole() for n, level in zip(self.names, replay.levels, strict=True)}
        found, _ = model.roi_heads(features, [proposals], [self.size])
        return model.transform.postprocess(found, [self.size], [x.shape[2:]])[0]

    def follow_depth(self, x: Tensor) -> None:
        """If `x` has other depth than the clean frame, recompute the depth stream from now on."""
        channels = self.images.tensors.shape[1]
        if self.tape.channels < channels and not torch.equal(x[:, _RGB:], self.clean[:, _RGB:]):
            self.tape = self._record(channels)

    def _window(self, x: Tensor, wanted: Box) -> Window | None:
        """The model's input for `x`, in a box that holds `wanted` and all that differs."""
        if x.shape != self.clean.shape:
            return None
        transform = self.model.transform
        image = x if self._normalises_only else transform(x)[0].tensors
        clean = self.clean if self._normalises_only else self.images.tensors
        changed = Box.around_differences(image.detach(), clean)
        if changed and changed.area > MAX_SHARE * image[0, 0].numel():
            return None
        if wanted.area:
            box = self._resized(wanted, x).grown(TIE_MARGIN).union(changed)
        else:
            box = changed or Box(0, 0, 1, 1)
        box = box.intersection(Box.whole(image))
        values = box.crop(image)
        if self._normalises_only:
            values = transform.normalize(values[0])[None]
        values = values[:, : self.tape.channels].contiguous(memory_format=torch.channels_last)
        return Window(values, box)

    def _record(self, channels: int) -> Tape:
        def network(image: Tensor) -> list[Tensor]:
            features = self.model.backbone(image)
            named = {"0": features} if isinstance(features, Tensor) else features
            self.names = list(named)
            # Proposals need every score but no gradient; `Replay.propose` supplies that.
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


class Replay:
    """Both stages on one frame. Feature maps are computed only where the stages read them."""

    def __init__(self, rcnn: WindowedRCNN, window: Window, focus: Box | None) -> None:
        self.size, self.anchors = rcnn.size, rcnn.anchors
        self._rcnn, self._window, self._focus = rcnn, window, focus
        self._head, self._pool = rcnn.model.rpn.head, rcnn.model.roi_heads.box_roi_pool
        self._outputs: list[FeatureMap] = []
        self._computed: Reads = [None] * len(rcnn.tape.clean_outputs)

    @property
    def levels(self) -> list[FeatureMap]:
        """The pyramid's levels, as far as they have been read."""
        return self._outputs[: len(self._rcnn.names)]

    def proposals(self, rpn: RegionProposalNetwork) -> Tensor:
        """The proposals that `rpn` would make. They depend on the whole of every map."""
        self._compute([Box.whole(output) for output in self._rcnn.tape.clean_outputs])
        head = [output.whole() for output in self._outputs[len(self.levels) :]]
        return propose(rpn, head, self.anchors, self.size)

    def propose(self, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """The scores and offsets of a few anchors (sorted indices), from their surroundings."""
        head, per_pixel = self._head, self._head.cls_logits.out_channels
        radius, places, first = len(head.conv), [], 0
        for level in self._rcnn.maps:
            height, width = level.shape[2:]
            size = height * width * per_pixel
            own = anchors[(anchors >= first) & (anchors < first + size)]
            pixels, first = (own - first) // per_pixel, first + size
            places.append((pixels // width, pixels % width))
        self._read([_around(torch.stack([x, y, x, y], dim=1), radius) for y, x in places])
        parts = [
            level.neighbourhoods(rows, columns, radius)
            for level, (rows, columns) in zip(self.levels, places, strict=True)
        ]
        hidden, on_map = (torch.cat(part) for part in zip(*parts, strict=True))
        for convolution, activation in head.conv:
            on_map = on_map[..., 1:-1, 1:-1]
            hidden = activation(functional.conv2d(hidden, convolution.weight, convolution.bias))
            hidden = hidden * on_map
        rows = torch.arange(len(anchors), device=anchors.device), anchors % per_pixel
        offsets = head.bbox_pred(hidden).reshape(len(anchors), per_pixel, 4)
        return head.cls_logits(hidden).flatten(1)[rows], offsets[rows]

    def classify(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """The box head's logits and offsets."""
        groups, reads = self._by_level(boxes), self._no_reads()
        for level, scale, own in groups:
            reads[level] = _around(boxes[own] * scale, 2)  # interpolation reads a little further
        self._read(reads)
        pooled = [
            self.levels[level].roi_align(
                boxes[own] * scale, self._pool.output_size, self._pool.sampling_ratio
            )
            for level, scale, own in groups
        ]
        order = torch.cat([own for *_, own in groups]).argsort()
        heads = self._rcnn.model.roi_heads
        logits, offsets = heads.box_predictor(heads.box_head(torch.cat(pooled)))
        return logits[order], offsets[order]

    def changed(self, boxes: Tensor) -> Tensor:
        """The indices of the boxes that may read a changed feature. Call `proposals` first."""
        groups = self._by_level(boxes)
        return torch.cat([own[self.levels[k].touches(boxes[own] * s)] for k, s, own in groups])

    def _by_level(self, boxes: Tensor) -> list[tuple[int, float, Tensor]]:
        """For each level that is pooled from: its index, its scale and the indices of its boxes."""
        pool, level_of_box = self._pool, self._pool.map_levels([boxes])
        pooled = [at for at, name in enumerate(self._rcnn.names) if name in pool.featmap_names]
        return [
            (level, scale, (level_of_box == index).nonzero().ravel())
            for index, (level, scale) in enumerate(zip(pooled, pool.scales, strict=True))
        ]

    def _no_reads(self) -> Reads:
        return [None] * len(self._computed)

    def _read(self, needed: Reads) -> None:
        """Compute what is `needed`, and with it what recent steps went on to need."""
        outputs = self._rcnn.tape.clean_outputs
        needed = [
            box and box.intersection(Box.whole(output))
            for box, output in zip(needed + self._no_reads(), outputs, strict=False)
        ]
        self._rcnn.recent_reads.append(needed)
        if not self._outputs or _joined(self._computed, needed) != self._computed:
            self._compute(reduce(_joined, self._rcnn.recent_reads, self._computed))

    def _compute(self, reads: Reads) -> None:
        if not self._outputs or reads != self._computed:
            tape, self._computed = self._rcnn.tape, reads
            with torch.set_grad_enabled(self._window.values.requires_grad):
                windows = tape.replay(self._window, reads, self._focus)
            self._outputs = list(map(FeatureMap, tape.clean_outputs, windows, strict=True))


def _around(boxes: Tensor, margin: int) -> Box | None:
    box = Box.around_boxes(boxes)
    return box and box.grown(margin)


def _joined(first: Reads, second: Reads) -> Reads:
    return [one.union(other) if one else other for one, other in zip(first, second, strict=True)]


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
    if heads.box_roi_pool.sampling_ratio < 1:
        raise NotWindowable("it pools with adaptive sampling")
