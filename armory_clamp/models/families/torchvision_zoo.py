"""torchvision's detectors, from an architecture's name and a weights file."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeFloat
from torch import nn
from torchvision import models
from torchvision.models.detection.ssd import SSD
from torchvision.models.detection.ssdlite import SSDLiteFeatureExtractorMobileNet, SSDLiteHead
from torchvision.ops import FrozenBatchNorm2d

from armory_clamp._support.errors import InputError
from armory_clamp._support.imports import blaming
from armory_clamp._support.seeds import seeded
from armory_clamp._support.settings import Settings, parse, unknown_setting
from armory_clamp.models.checkpoints import load_state, read_state
from armory_clamp.models.detector import Detector
from armory_clamp.models.families.heads import COCO_91, Names
from armory_clamp.models.families.torchvision_models import adapt_torchvision

# torchvision runs the COCO_V1 weights of these with no epsilon in their batch norms.
_WITHOUT_EPSILON = [
    f"{head}_resnet50_fpn" for head in ("fasterrcnn", "maskrcnn", "keypointrcnn", "retinanet")
]
_SSD_OUTPUT = r"_head\.module_list\.0(\.1)?"
_CLASS_BIAS = rf"(cls_score|classification_head\.cls_logits|classification{_SSD_OUTPUT})\.bias$"
_BOX_BIAS = rf"(regression_head\.bbox_reg|regression{_SSD_OUTPUT})\.bias$"
_SSDLITE_TAIL = r"^backbone\.features\.1\.3\.1\.bias$"


class _ZooSettings(Settings):
    architecture: str
    builder_kwargs: dict[str, Any] = Field(default={})
    batch_norm_eps: NonNegativeFloat | None = None
    attack_losses: list[str] | None = None


def load_torchvision(weights: Path | None, classes: Names | None, **settings: Any) -> Detector:
    """An RGB detector with the state dict in the file `weights`. Nothing is downloaded.

    architecture: its builder's name, such as "retinanet_resnet50_fpn".
    builder_kwargs: more for the builder, such as `min_size`.
    batch_norm_eps: that of frozen batch norms, which no weights file records.
    """
    chosen = parse(_ZooSettings, settings, "detector")
    name, known = chosen.architecture, models.list_models(models.detection)
    if name not in known:
        raise InputError(f"detector: {unknown_setting(name, [*known, 'compact'], 'architecture')}")
    if weights is None:
        raise InputError(f"weights_file: {name} needs one")
    if classes is None:
        raise InputError(f'classes: name those of {name} by label, background first, or say "coco"')
    state = read_state(weights)
    size = _label_count(state)
    untrained = {"weights": None, "weights_backbone": None, "num_classes": size}
    with blaming("builder_kwargs"), seeded(0):
        model = models.get_model(name, **untrained, **chosen.builder_kwargs)
        if isinstance(model, SSD) and _length(state, _SSDLITE_TAIL) == 960:
            _restore_tail(model, size)
    eps = chosen.batch_norm_eps
    if eps is None and _is_coco_v1(name, weights, classes):
        eps = 0.0
    _freeze_batch_norms(model, state, eps)
    load_state(model, state, weights)
    return adapt_torchvision(model, classes, chosen.attack_losses)


def _label_count(state: dict[str, Any]) -> int:
    """How many labels the weights have. If they have no head, loading them will say so."""
    anchors = (_length(state, _BOX_BIAS) or 4) // 4
    return _length(state, _CLASS_BIAS) // max(1, anchors) or len(COCO_91)


def _length(state: dict[str, Any], pattern: str) -> int:
    return next((len(value) for key, value in state.items() if re.search(pattern, str(key))), 0)


def _restore_tail(model: SSD, labels: int) -> None:
    """SSDlite's builder halves the last channels, unless it downloads ImageNet's weights."""
    norm = partial(nn.BatchNorm2d, eps=0.001, momentum=0.03)
    features = models.mobilenet_v3_large(norm_layer=norm).features
    model.backbone = SSDLiteFeatureExtractorMobileNet(features, c4_pos=13, norm_layer=norm)
    anchors = model.anchor_generator.num_anchors_per_location()
    model.head = SSDLiteHead([672, 960, 512, 256, 256, 128], anchors, labels, norm)


def _is_coco_v1(architecture: str, weights: Path, classes: Names) -> bool:
    if architecture not in _WITHOUT_EPSILON:
        return False
    published = models.get_model_weights(architecture)["COCO_V1"].url
    return classes in ("coco", COCO_91) or weights.name == published.rpartition("/")[2]


def _freeze_batch_norms(model: nn.Module, state: dict[str, Any], eps: float | None) -> None:
    """The builders freeze them only when they download weights. A frozen one counts no batches."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.BatchNorm2d) and f"{name}.num_batches_tracked" not in state:
            frozen = FrozenBatchNorm2d(layer.num_features, layer.eps if eps is None else eps)
            model.set_submodule(name, frozen)
