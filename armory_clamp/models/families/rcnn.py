"""torchvision's Faster, Mask and Keypoint R-CNN."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork, concat_box_prediction_layers
from torchvision.ops import MultiScaleRoIAlign, box_iou, clip_boxes_to_image

from armory_clamp._support.devices import private_copy
from armory_clamp._support.errors import InputError
from armory_clamp.classes import Classes
from armory_clamp.frame import Detections, Objects
from armory_clamp.models.detector import Candidates, Detector, softmax_log_odds
from armory_clamp.models.families.heads import named_only
from armory_clamp.models.sampler import in_training
from armory_clamp.models.windowed.rcnn import WindowedRCNN
from armory_clamp.models.windowed.rules import NotWindowable
from armory_clamp.models.windowed.training_loss import LOSSES, WindowedTrainingLoss
from armory_clamp.models.windowed.window import Box, Windowing

_TRIAL_SIDE = 128
_PROPOSALS = 1000  # anchors that `candidates` takes to the second stage


class Stages(Protocol):
    """An R-CNN's two heads on one frame. Boxes are in pixels of the frame resized to `size`."""

    size: tuple[int, int]
    anchors: Tensor

    def propose(self, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """The Nx1 objectness logits and Nx4 offsets of some anchors, given as sorted indices."""

    def classify(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """The NxK class logits and Nx4K offsets of Nx4 proposals."""


class RCNN(Detector):
    """Any `GeneralizedRCNN`. Only its boxes are used, so masks and keypoints are not computed.

    classes: names by label, without the background.
    attack_losses: the terms of its training loss to use; by default all four.
    reads_depth: by default, whether the model normalises six channels.
    """

    has_training_loss = True
    is_deterministic = True

    def __init__(
        self,
        model: GeneralizedRCNN,
        classes: Classes,
        attack_losses: Sequence[str] | None = None,
        reads_depth: bool | None = None,
    ) -> None:
        self.model, self.classes = private_copy(model), dict(classes)
        self.attack_losses = tuple(attack_losses or LOSSES)
        # ART drops a misspelt loss silently, which would weaken the attack.
        if unknown := set(self.attack_losses) - {*LOSSES, "loss_mask", "loss_keypoint"}:
            raise InputError(f"attack_losses: unknown loss {min(unknown)!r}; choose from {LOSSES}")
        heads, transform = self.model.roi_heads, self.model.transform
        heads.mask_roi_pool = heads.keypoint_roi_pool = None
        if reads_depth is None:
            reads_depth = getattr(transform, "use_depth", len(transform.image_mean) == 6)
        self.reads_depth = bool(reads_depth)
        self.has_candidates = isinstance(heads, RoIHeads) and isinstance(
            self.model.rpn, RegionProposalNetwork
        )
        self._prepare_pooler()

    @torch.no_grad()
    def detect(self, x: Tensor) -> Detections:
        return named_only(Detections.of(self.model(self._checked(x))[0], self.classes))

    def candidates(self, x: Tensor) -> Candidates:
        stages = _DenseStages(self.model, self._checked(x))
        best = stages.objectness.ravel().topk(min(_PROPOSALS, len(stages.anchors))).indices
        return self._through_both_stages(stages, best.sort().values, x)

    def candidates_near(self, x: Tensor, boxes: Tensor, count: int) -> Candidates:
        stages = self._stages(x, Box.around_boxes(boxes))
        anchors, fit = self._anchors_at(stages, boxes * _zoom(stages, x), count > 1)
        if count > 1:
            with torch.no_grad():
                rank = fit + stages.propose(anchors)[0].ravel().sigmoid()
            anchors = anchors[rank.topk(min(count, len(anchors))).indices.unique()]
        return self._through_both_stages(stages, anchors, x)

    def training_loss(self, x: Tensor, objects: Objects) -> Tensor:
        losses = self._training_model(self._checked(x), [_target(objects, x)])
        return torch.stack([losses[name] for name in self.attack_losses if name in losses]).sum()

    def for_attack(
        self, clean: Tensor, region: Box, rng: np.random.Generator, windowed: Windowing = True
    ) -> Detector:
        return _AttackedRCNN(self, self._checked(clean), region, rng, windowed)

    @property
    def _training_model(self) -> GeneralizedRCNN:
        return in_training(self.model, None)

    def _checked(self, x: Tensor) -> Tensor:
        if x.shape[1] < len(self.model.transform.image_mean):
            raise InputError("the detector needs depth, but the frames have none")
        return x

    def _prepare_pooler(self) -> None:
        """Let the pooler work out its scales now, so that using the detector changes no state."""
        pooler = getattr(self.model.roi_heads, "box_roi_pool", None)
        if isinstance(pooler, MultiScaleRoIAlign) and pooler.scales is None:
            weight = next(self.model.parameters())
            channels = 6 if self.reads_depth else 3
            blank = weight.new_zeros(1, channels, _TRIAL_SIDE, _TRIAL_SIDE)
            x = self.model.transform(blank)[0].tensors[..., :_TRIAL_SIDE, :_TRIAL_SIDE]
            with torch.no_grad():
                features = self.model.backbone(x)
                features = {"0": features} if isinstance(features, Tensor) else features
                pooler(features, [x.new_zeros(0, 4)], [x.shape[2:]])

    def _stages(self, x: Tensor, read: Box | None = None) -> Stages:
        return _DenseStages(self.model, self._checked(x))

    def _anchors_at(self, stages: Stages, boxes: Tensor, loosely: bool) -> tuple[Tensor, Tensor]:
        """The anchors that fit a box best, or `loosely` half as well, and MxN which fit which."""
        around = torch.cat([boxes[:, :2].amin(dim=0), boxes[:, 2:].amax(dim=0)])
        near = box_iou(around[None], stages.anchors)[0].nonzero().ravel()
        overlaps = box_iou(boxes, stages.anchors[near])
        best, first = overlaps.max(dim=1, keepdim=True)
        fit = overlaps >= best / 2
        chosen = fit.any(dim=0).nonzero().ravel() if loosely else first.unique()
        return near[chosen], fit[:, chosen]

    def _through_both_stages(self, stages: Stages, anchors: Tensor, x: Tensor) -> Candidates:
        objectness, offsets = stages.propose(anchors)
        proposals = self.model.rpn.box_coder.decode_single(offsets, stages.anchors[anchors])
        regions = clip_boxes_to_image(proposals.detach(), stages.size)
        regions[:, 2:] = regions[:, 2:].maximum(regions[:, :2] + 1)
        logits, offsets = stages.classify(regions)
        labels = anchors.new_tensor(list(self.classes))
        logits = softmax_log_odds(logits)[:, labels]
        # Each class has a box of its own; a candidate's is that of its likeliest class.
        likeliest = torch.arange(len(anchors), device=x.device), labels[logits.argmax(dim=1)]
        offsets = offsets.unflatten(1, (-1, 4))[likeliest]
        boxes = self.model.roi_heads.box_coder.decode_single(offsets, regions)
        zoom = _zoom(stages, x)
        return Candidates(boxes / zoom, logits, proposals / zoom, objectness.ravel())


class _AttackedRCNN(RCNN):
    """`detector` during one attack: on windows where it can be, and with a seeded sampler."""

    def __init__(
        self,
        detector: RCNN,
        clean: Tensor,
        region: Box,
        rng: np.random.Generator,
        windowed: Windowing,
    ) -> None:
        vars(self).update(vars(detector))
        self._region, self._rng, self._cuts = region, rng, windowed == "cut"
        self._anchors: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}
        self._windows: WindowedRCNN | None = None
        self._loss: WindowedTrainingLoss | None = None
        self.gradient_path = "dense (windows are switched off)"
        if windowed:
            self._record(clean)

    def moved_to(self, clean: Tensor, region: Box, rng: np.random.Generator) -> Detector | None:
        if not (self._windows and torch.equal(self._windows.clean, self._checked(clean))):
            return None
        twin = copy.copy(self)
        vars(twin).pop("_training_model", None)  # it samples from the old generator
        twin._region, twin._rng, twin._anchors = region, rng, {}
        twin._windows, twin._loss = self._windows.forked(), None
        return twin

    def candidates(self, x: Tensor) -> Candidates:
        if self._windows:
            self.gradient_path = "dense (the objective reads every candidate)"
        return super().candidates(x)

    @torch.no_grad()
    def detect(self, x: Tensor) -> Detections:
        if self._windows and self._follows(x) and (found := self._windows.detect(x)):
            return named_only(Detections.of(found, self.classes))
        return super().detect(x)

    def training_loss(self, x: Tensor, objects: Objects) -> Tensor:
        stages = self._stages(x)
        if not self._windows or isinstance(stages, _DenseStages):
            return super().training_loss(x, objects)
        target = _target(objects, x)
        if not (self._loss and self._loss.is_for(target)):
            self._loss = WindowedTrainingLoss(self._windows, self._training_model, target)
        return self._loss(stages, self.attack_losses)  # type: ignore[arg-type]

    @cached_property
    def _training_model(self) -> GeneralizedRCNN:
        return in_training(self.model, self._rng)

    def _stages(self, x: Tensor, read: Box | None = None) -> Stages:
        if self._windows and self._follows(x):
            self.gradient_path = "windowed"
            focus = self._region.union(read) if self._cuts and x.requires_grad else None
            if stages := self._windows.replay(x, self._region, focus):
                return stages
            self._record(x.detach())
            if self._windows and (stages := self._windows.replay(x, self._region, focus)):
                self.gradient_path = "windowed (recorded anew, as most of the frame changed)"
                return stages
        return super()._stages(x)

    def _anchors_at(self, stages: Stages, boxes: Tensor, loosely: bool) -> tuple[Tensor, Tensor]:
        key = (stages.size, loosely, *boxes.ravel().tolist())
        if key not in self._anchors:
            self._anchors = {key: super()._anchors_at(stages, boxes, loosely)}
        return self._anchors[key]

    def _record(self, clean: Tensor) -> None:
        self._windows = self._loss = None  # frees the last recording first
        try:
            self._windows = WindowedRCNN(self.model, clean)
        except NotWindowable as reason:
            self._give_up(reason)

    def _follows(self, x: Tensor) -> bool:
        """Whether the recording can serve `x`. Changed depth may need layers that it refuses."""
        try:
            if self._windows:
                self._windows.follow_depth(x)
        except NotWindowable as reason:
            self._give_up(reason)
        return self._windows is not None

    def _give_up(self, reason: NotWindowable) -> None:
        self._windows, self.gradient_path = None, reason.path


class _DenseStages:
    def __init__(self, model: GeneralizedRCNN, x: Tensor) -> None:
        images, _ = model.transform(x)
        features = model.backbone(images.tensors)
        self._heads, self.size = model.roi_heads, images.image_sizes[0]
        self._features = {"0": features} if isinstance(features, Tensor) else features
        levels = list(self._features.values())
        (self.anchors,) = model.rpn.anchor_generator(images, levels)
        self.objectness, self._offsets = concat_box_prediction_layers(*model.rpn.head(levels))

    def propose(self, anchors: Tensor) -> tuple[Tensor, Tensor]:
        return self.objectness[anchors], self._offsets[anchors]

    def classify(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        pooled = self._heads.box_roi_pool(self._features, [boxes], [self.size])
        return self._heads.box_predictor(self._heads.box_head(pooled))


def _zoom(stages: Stages, x: Tensor) -> Tensor:
    """What takes a box from the frame's pixels to those of the resized frame."""
    return x.new_tensor([stages.size[1] / x.shape[3], stages.size[0] / x.shape[2]] * 2)


def _target(objects: Objects, x: Tensor) -> dict[str, Tensor]:
    return {key: torch.from_numpy(values).to(x.device) for key, values in vars(objects).items()}
