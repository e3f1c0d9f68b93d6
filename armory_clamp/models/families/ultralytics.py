"""Ultralytics' YOLOs, from YOLOv5u on. The package is an optional extra, since it is AGPL."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torchvision.ops import box_convert

from armory_clamp._support.devices import private_copy
from armory_clamp._support.errors import InputError
from armory_clamp._support.files import reading
from armory_clamp._support.imports import blaming
from armory_clamp._support.seeds import seeded
from armory_clamp._support.settings import Settings, parse
from armory_clamp.frame import Detections
from armory_clamp.models.checkpoints import load_checkpoint
from armory_clamp.models.detector import Candidates, Detector
from armory_clamp.models.families.heads import (
    Names,
    best_per_box,
    detections_at,
    head_classes,
    named_columns,
)
from armory_clamp.models.families.resizing import Resize, rounded_up, size_of
from armory_clamp.models.families.ultralytics_import import ultralytics_tasks
from armory_clamp.models.families.windowable import Windowable

_GREY = 114 / 255  # of its letterbox
_HEADS = ("Detect", "v10Detect", "Segment", "Segment26", "Pose", "Pose26")
_ONE_TO_ONE = "one2one_"  # how the branches of the head that needs no NMS are named


class YoloSettings(Settings):
    """The defaults are those of Ultralytics' validation.

    size: the side that frames are scaled to fit; by default, that of its training, or 640.
    nms: false uses the end-to-end head of a model that has one, such as YOLOv10 or YOLO26.
    """

    size: PositiveInt | None = None
    nms: bool = True
    min_score: float = Field(default=0.001, ge=0, lt=1)
    nms_iou: float = Field(default=0.7, gt=0, le=1)


class UltralyticsYolo(Windowable):
    """A private copy of an Ultralytics `DetectionModel`. Its candidates are its anchor points."""

    is_deterministic = True
    max_detections = 300

    def __init__(self, model: Any, classes: Names | None, settings: YoloSettings) -> None:
        head = model.model[-1]
        if type(head).__name__ not in _HEADS or model.yaml.get("channels", 3) != 3:
            raise InputError(
                f"detector: an Ultralytics model with a {type(head).__name__} head is not "
                "supported; use a detection, segmentation or pose model for RGB"
            )
        self.model: Any = private_copy(_without_training_state(model)).float()
        self.uses_nms = _keep_one_head(self.model.model[-1], settings.nms)
        self.min_score, self.nms_iou = settings.min_score, settings.nms_iou
        self.stride = max(32, int(model.stride.max()))
        side = settings.size or int(np.max(dict(getattr(model, "args", {})).get("imgsz", 640)))
        self.size = rounded_up((side, side), self.stride)[0]
        own = model.names
        self.has_names = classes is not None or own[0] != "0"
        self.classes = head_classes(classes or (own if self.has_names else None), head.nc)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process must import Ultralytics our way before it meets the model's classes."""
        return _blank, (type(self),), vars(self)

    def candidates(self, x: Tensor) -> Candidates:
        resize = self.resize_for(x)
        boxes, logits = self.network(resize.pad(resize.scale(x), _GREY))
        boxes = resize.to_frame(box_convert(boxes.T, "cxcywh", "xyxy"))
        return Candidates(boxes, named_columns(logits[0].T, self.classes))

    @torch.no_grad()
    def detect(self, x: Tensor) -> Detections:
        found = self.candidates(x)
        if self.uses_nms:
            best = best_per_box(found, self.classes, self.min_score, self.nms_iou)
        else:
            order = found.logits.ravel().topk(min(self.max_detections, found.logits.numel()))[1]
            rows, columns = torch.unravel_index(order, found.logits.shape)
            best = detections_at(found, rows, columns, self.classes)
        best = best[best.scores > self.min_score][: self.max_detections]
        return replace(best, boxes=best.boxes.clip(0, np.array(size_of(x)[::-1] * 2, np.float32)))

    def resize_for(self, x: Tensor) -> Resize:
        """The longer side becomes `size`, and the other is padded to a multiple of the stride."""
        zoom = self.size / max(size_of(x))
        height, width = (max(1, round(side * zoom)) for side in size_of(x))
        return Resize.centred(size_of(x), (height, width), rounded_up((height, width), self.stride))

    def dense_network(self) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        return self._boxes_and_logits

    def _boxes_and_logits(self, canvas: Tensor) -> tuple[Tensor, Tensor]:
        # The head keeps the grid of its last frame, so each call gets a head of its own.
        model, (*layers, head) = copy.copy(self.model), self.model.model
        model._modules = {"model": nn.Sequential(*layers, copy.copy(head))}
        decoded, raw = model(canvas)
        if isinstance(decoded, tuple):  # with the prototypes of masks
            decoded = decoded[0]
        return decoded[0, :4], raw["scores"]


def is_ultralytics(model: object) -> bool:
    """Whether `model` is one of Ultralytics', without importing that."""
    return any(kind.__module__.startswith("ultralytics.") for kind in type(model).__mro__)


def adapt_ultralytics(model: Any, classes: Names | None = None, **settings: Any) -> Detector:
    """A Detector with a private copy of a `YOLO` or `DetectionModel`. See `YoloSettings`."""
    chosen = parse(YoloSettings, settings, "detector")
    network = model.model if hasattr(model, "predictor") else model
    if not isinstance(network, ultralytics_tasks().BaseModel):
        raise InputError("detector: an exported Ultralytics model has no gradients; give its .pt")
    return UltralyticsYolo(network, classes, chosen)


def load_ultralytics(
    weights: Path | None, classes: Names | None, model: str | None = None, **settings: Any
) -> Detector:
    """The model in Ultralytics' own `.pt` file `weights`, which is a pickle and runs code.

    model: a `.yaml` architecture. `weights` is then a state dict, and runs no code.
    """
    parse(YoloSettings, settings, "detector", ["model"])
    if model:
        return adapt_ultralytics(_from_architecture(model, weights, classes), classes, **settings)
    if not weights:
        raise InputError("weights_file: an Ultralytics detector needs its .pt file")
    if not weights.is_file():
        raise InputError(f"{weights}: no such file; Ultralytics' weights are not downloaded")
    if not _names_ultralytics(weights):
        raise InputError(
            f"{weights}: holds no model of the ultralytics package; for a state dict, name its "
            "architecture as the detector, and give this file as the weights"
        )
    with blaming(str(weights)):
        network, _ = ultralytics_tasks().load_checkpoint(weights.resolve())
    return adapt_ultralytics(network, classes, **settings)


def _from_architecture(model: str, weights: Path | None, classes: Names | None) -> nn.Module:
    if "://" in model:
        raise InputError(f"{model}: expected a .yaml file, not an address")
    count = len(classes) if weights and isinstance(classes, list) else None
    with blaming(model), seeded(0):
        network = ultralytics_tasks().DetectionModel(model, nc=count, verbose=False)
    if weights:
        load_checkpoint(network, weights)
    else:
        warnings.warn(f"{model} was given no weights, so they are random", stacklevel=1)
    return network


def _names_ultralytics(weights: Path) -> bool:
    """Whether a checkpoint refers to Ultralytics' classes. This runs none of its code."""
    with reading(weights, "torch checkpoint"):
        try:
            names = torch.serialization.get_unsafe_globals_in_checkpoint(weights)
        except RuntimeError as error:
            raise ValueError(str(error).partition(".")[0]) from None
    return any(name.startswith("ultralytics.") for name in names)


def _without_training_state(model: Any) -> Any:
    """Without the loss, which may not copy, or the paths, which should not change a hash."""
    bare = copy.copy(model)
    for name in ("criterion", "args", "pt_path", "yaml"):
        vars(bare).pop(name, None)
    return bare


def _keep_one_head(head: Any, nms: bool) -> bool:
    """Make `head` a plain one of the branches in use. Returns whether those need NMS."""
    spares = {name: part for name, part in head.named_children() if name.startswith(_ONE_TO_ONE)}
    if not (nms or spares):
        raise InputError("nms: this model has no end-to-end head, so it needs NMS")
    nms = nms and head.cv2 is not None  # fusing may have left only the end-to-end head
    for name, part in spares.items():
        setattr(head, name, None)
        if not nms:
            setattr(head, name.removeprefix(_ONE_TO_ONE), part)
    head.shape, head.export, head.xyxy = None, False, False
    head.anchors = head.strides = None
    return nms


def _blank(kind: type) -> Any:
    ultralytics_tasks()
    return object.__new__(kind)
