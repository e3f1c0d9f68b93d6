"""A small model of each family, and what its own library detects with it.

The weights are random, but scaled so that scores vary, and depend on the picture.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import pytest
import torch
from art.estimators.object_detection import (
    PyTorchDetectionTransformer,
    PyTorchFasterRCNN,
    PyTorchYolo,
)
from art.utils import non_maximum_suppression
from torch import nn
from torch.nn import functional
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import box_convert
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from armory_clamp.datasets.synthetic import StreetSettings, SyntheticStreets
from armory_clamp.models.bundled import bundled_detector
from armory_clamp.models.detector import Candidates, Detector
from armory_clamp.models.families.ultralytics_import import ultralytics_tasks
from tests.reference import darknet

NAMES = ["cat", "car", "person"]
LABELS = ["background", *NAMES]
SMALL = {"min_size": 96, "max_size": 128}
MEAN, DEVIATION = [0.4, 0.5, 0.3], [0.3, 0.2, 0.25]

RGB = SyntheticStreets(StreetSettings(width=400, height=300))[2].rgb[100:251, 90:293].copy()
X = torch.tensor(RGB).permute(2, 0, 1)[None] / 255
HEIGHT, WIDTH = RGB.shape[:2]


@dataclass
class Case:
    """`source` and `settings` are for `load_detector`. `theirs` holds boxes, labels and scores."""

    source: Any
    model: nn.Module | None
    theirs: dict[str, Any]
    settings: dict[str, Any] = field(default_factory=dict)


def lively(model, size, gain=1.0):
    """As initialised, batch norms let no signal through, and heads give every box one score."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.weight.requires_grad:
            calm = (
                0.05 if name.endswith("bbox_pred") else 1
            )  # so that boxes stay near their anchors
            nn.init.normal_(layer.weight, std=calm * gain * layer.weight[0].numel() ** -0.5)
            if layer.bias is not None:
                layer.bias.data.clamp_(min=-2)
    model.eval()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train()
            layer.momentum = 1.0
            # Nearly linear activations, or depth would magnify rounding into chaos.
            nn.init.constant_(layer.weight, 0.5), nn.init.constant_(layer.bias, 1)
    with torch.no_grad():
        frame = stretched(size)
        model(torch.cat([frame, frame.flip(2, 3), (frame + torch.rand_like(frame)) / 2]))
    return model.eval()


def stretched(size):
    return functional.interpolate(X, size, mode="bilinear")


def torchvision_model(kind):
    torch.manual_seed(0)
    backbone = partial(
        resnet_fpn_backbone, backbone_name="resnet18", weights=None, trainable_layers=5
    )
    if kind is detection.ssdlite320_mobilenet_v3_large:
        model = kind(weights_backbone=None, num_classes=4)
    elif kind in (detection.RetinaNet, detection.FCOS):
        levels = {"returned_layers": [2, 3, 4], "extra_blocks": LastLevelP6P7(256, 256)}
        model = kind(backbone(**levels), 4, **SMALL, score_thresh=0.01)
    else:
        model = kind(backbone(), 4, **SMALL, rpn_post_nms_top_n_test=30, box_detections_per_img=10)
    return lively(model, (96, 128))


def torchvision_case(kind, folder):
    model = torchvision_model(kind)
    return Case(model, model, model(X)[0], {"classes": LABELS})


def compact_case(folder):
    estimator = bundled_detector(device_type="cpu")
    return Case(estimator, estimator.model, estimator.predict(RGB[None] / np.float32(255))[0])


def normalised_case(folder):
    estimator = PyTorchFasterRCNN(
        torchvision_model(detection.FasterRCNN),
        clip_values=(0, 255),
        preprocessing=(MEAN, DEVIATION),
        device_type="cpu",
    )
    estimator.preprocessing._device = torch.device("cpu")  # ART ignores `device_type` there
    return Case(estimator, estimator.model, estimator.predict(X.numpy() * 255)[0])


def transformers_model(kind):
    hub = pytest.importorskip("transformers")
    torch.manual_seed(0)
    stages = [4] if kind in ("Detr", "ConditionalDetr") else [2, 3, 4]
    settings = {
        "backbone_config": hub.ResNetConfig(
            embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1] * 4, out_indices=stages
        ),
        "d_model": 32,
        "num_queries": 12,
    }
    for half, layers in (("encoder", 1), ("decoder", 2)):
        sizes = {"layers": layers, "ffn_dim": 32, "attention_heads": 2}
        settings |= {f"{half}_{name}": size for name, size in sizes.items()}
    if kind in ("RTDetr", "DFine"):
        settings |= {"encoder_in_channels": [8, 16, 16], "decoder_in_channels": [32] * 3}
        settings |= {"encoder_hidden_dim": 32}
    if kind == "Yolos":
        settings = {"hidden_size": 32, "intermediate_size": 32, "num_detection_tokens": 12}
        settings |= {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": [64, 64]}
    config = getattr(hub, f"{kind}Config")(**settings, id2label=dict(enumerate(NAMES)))
    model = hub.AutoModelForObjectDetection.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith(("query_position_embeddings.weight", "detection_tokens")):
            nn.init.normal_(weight)
    return lively(model, (96, 128), gain=1 if kind == "DFine" else 1.5)


def transformers_case(kind, processor_kind, options, folder):
    model = transformers_model(kind)
    processor = getattr(pytest.importorskip("transformers"), f"{processor_kind}ImageProcessor")
    processor = processor(**{"size": {"shortest_edge": 96, "longest_edge": 160}} | options)
    # Given 8 bits, the libraries would round the resized picture to 8 bits again.
    inputs = processor(np.float32(RGB), return_tensors="pt")
    if kind == "Yolos":
        inputs.pop("pixel_mask", None)
    extent = HEIGHT, WIDTH
    if kind == "DFine":  # it ignores the mask, so its boxes are shares of the padded picture
        shown = inputs["pixel_mask"][0].nonzero().amax(dim=0) + 1
        extent = (torch.tensor(extent) * 128 / shown).tolist()
    (theirs,) = processor.post_process_object_detection(model(**inputs), 0.05, [extent])
    return Case(model, model, theirs, {"processor": processor})


def ultralytics_model(architecture):
    try:
        ultralytics_tasks()
    except ValueError:
        pytest.skip("ultralytics is not installed")
    from ultralytics import YOLO

    torch.manual_seed(0)
    yolo = YOLO(architecture)
    lively(yolo.model, (128, 160))
    yolo.model.names = {label: f"thing {label}" for label in yolo.model.names}
    return yolo


def ultralytics_case(architecture, nms, folder):
    yolo, threads = ultralytics_model(architecture), torch.get_num_threads()
    options = {"conf": 0.001, "imgsz": 160, "device": "cpu", "nms": None if nms else False}
    options |= {"iou": 0.7, "max_det": 300}  # as in its validation
    # It would round the resized picture to 8 bits, which random weights magnify.
    unrounded = "ultralytics.data.loaders.LoadPilAndNumpy._single_check"
    with mock.patch(unrounded, side_effect=lambda picture, *_, **__: picture):
        boxes = yolo.predict(np.float32(RGB[..., ::-1]), **options)[0].boxes
    torch.set_num_threads(threads)
    theirs = {"boxes": boxes.xyxy, "labels": boxes.cls, "scores": boxes.conf}
    return Case(yolo, yolo.model, theirs, {"size": 160, "nms": nms})


def darknet_case(name, folder):
    cfg = darknet.write_model(folder, name)
    return Case(cfg, None, darknet.detect(name, RGB), {"classes": NAMES})


class TinyYolo(nn.Module):
    """What ART's `PyTorchYolo` expects. It works only on 64x96 pictures."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(3, 8, 16, 16)

    def forward(self, x, targets=None):
        rows = (self.layer(x - 0.5) * 4).reshape(len(x), 8, 24).transpose(1, 2).sigmoid()
        cells = torch.cartesian_prod(torch.arange(4), torch.arange(6)).flip(1).to(x)
        centres, sizes = (cells + rows[..., :2]) * 16, 20 + rows[..., 2:4] * 30
        rows = torch.cat([centres, sizes, rows[..., 4:]], dim=2)
        if targets is None:
            return rows
        return {"loss_total": (rows[0, :, None, :2] / 96 - targets[:, 2:4]).square().sum()}


def art_yolo_case(folder):
    torch.manual_seed(0)
    model = TinyYolo()
    estimator = PyTorchYolo(
        model, (64, 96, 3), channels_first=False, attack_losses=("loss_total",), device_type="cpu"
    )
    (rows,) = model(stretched((64, 96))).detach()
    boxes = box_convert(rows[:, :4], "cxcywh", "xyxy").numpy()
    scores = (rows[:, 4:5] * rows[:, 5:]).numpy()
    kept = [
        non_maximum_suppression(
            {"boxes": boxes, "labels": np.full(24, label), "scores": scores[:, label]}, 0.5, 0.05
        )
        for label in range(3)
    ]
    theirs = {key: np.concatenate([each[key] for each in kept]) for key in kept[0]}
    theirs["boxes"] = theirs["boxes"].clip(0, [96, 64] * 2) * ([WIDTH / 96, HEIGHT / 64] * 2)
    return Case(estimator, model, theirs, {"classes": NAMES})


class _Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(3, 16, 16, 16)

    def forward(self, samples):
        return [type(samples)(self.layer(samples.tensors - 0.5), samples.mask)], [None]


class _Decoder(nn.Module):
    def forward(self, features, mask, queries, positions):
        return ((features.flatten(2).transpose(1, 2) * 4 + queries)[None],)


class TinyDetr(nn.Module):
    """The parts of the original DETR that ART calls. It works only on 64x96 pictures."""

    aux_loss = False

    def __init__(self, labels=3):
        super().__init__()
        self.backbone, self.transformer, self.input_proj = _Features(), _Decoder(), nn.Identity()
        self.query_embed = nn.Embedding(24, 16)
        self.class_embed, self.bbox_embed = nn.Linear(16, labels + 1), nn.Linear(16, 4)


def art_detr_case(folder):
    torch.manual_seed(0)
    estimator = PyTorchDetectionTransformer(TinyDetr(), (3, 64, 96), device_type="cpu")
    (theirs,) = estimator.predict(stretched((64, 96)).numpy())
    theirs["boxes"] *= [WIDTH / 64, HEIGHT / 96] * 2  # ART swaps the height and the width
    return Case(estimator, estimator.model, theirs, {"classes": NAMES})


class Squares(Detector):
    """A user's own: one box for each square of 32 pixels."""

    is_deterministic = True

    def __init__(self):
        self.classes, self.layer = LABELS, nn.Conv2d(3, 4, 32, 32)

    def candidates(self, x):
        logits = self.layer(x)[0].permute(1, 2, 0)
        corners = torch.ones_like(logits[..., 0]).nonzero().flip(1).to(x) * 32
        return Candidates(torch.cat([corners, corners + 32], dim=1), logits.flatten(0, 1))


def custom_case(folder):
    torch.manual_seed(0)
    own = Squares()
    found = own.candidates(X)
    theirs = {
        "boxes": found.boxes.repeat_interleave(3, dim=0),
        "labels": [1, 2, 3] * len(found),
        "scores": found.logits[:, 1:].sigmoid().ravel(),
    }
    return Case(own, own.layer, theirs)


_PADDED = {"do_pad": True, "pad_size": {"height": 128, "width": 128}}
_WITHIN = {"size": {"max_height": 128, "max_width": 128}}
_SQUARE = {"size": {"height": 128, "width": 128}}
CASES: dict[str, Callable[..., Case]] = {
    "compact": compact_case,
    "faster-rcnn": partial(torchvision_case, detection.FasterRCNN),
    "mask-rcnn": partial(torchvision_case, detection.MaskRCNN),
    "retinanet": partial(torchvision_case, detection.RetinaNet),
    "fcos": partial(torchvision_case, detection.FCOS),
    "ssdlite": partial(torchvision_case, detection.ssdlite320_mobilenet_v3_large),
    "detr-padded": partial(transformers_case, "Detr", "Detr", _PADDED | _WITHIN),
    "conditional-detr": partial(transformers_case, "ConditionalDetr", "ConditionalDetr", {}),
    "deformable-detr": partial(transformers_case, "DeformableDetr", "DeformableDetr", {}),
    "rt-detr": partial(transformers_case, "RTDetr", "RTDetr", _SQUARE),
    "d-fine-padded": partial(transformers_case, "DFine", "RTDetr", _PADDED | _WITHIN),
    "yolos": partial(transformers_case, "Yolos", "Yolos", {}),
    "yolo11": partial(ultralytics_case, "yolo11n.yaml", True),
    "yolo26-end-to-end": partial(ultralytics_case, "yolo26n.yaml", False),
    "darknet-yolo": partial(darknet_case, "yolo"),
    "darknet-region": partial(darknet_case, "region"),
    "art-normalised": normalised_case,
    "art-yolo": art_yolo_case,
    "art-detr": art_detr_case,
    "custom": custom_case,
}
