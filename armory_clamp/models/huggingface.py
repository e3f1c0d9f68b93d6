"""Hugging Face's object detectors, such as DETR."""

from types import ModuleType
from typing import Any, Literal, Self

import numpy as np
import torch
from art.estimators.object_detection import PyTorchObjectDetector
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import box_convert

from armory_clamp._support.errors import InputError
from armory_clamp._support.imports import blaming
from armory_clamp._support.settings import Settings, parse
from armory_clamp.classes import ClassMap
from armory_clamp.models.adapted import Adaptation, AdaptedDetector

_MIN_SCORE = 0.05  # torchvision's


class _HubSettings(Settings):
    model: str = "facebook/detr-resnet-50"
    revision: str = "main"
    resize: bool = True
    class_map: ClassMap = Field(default={})
    device_type: Literal["cpu", "gpu"] = "gpu"


class HubNetwork(nn.Module):
    """A `transformers` detector that behaves as torchvision's do, and resizes differentiably."""

    def __init__(self, network: nn.Module, processor: Any, resize: bool) -> None:
        super().__init__()
        self.network, self.processor, self.resize = network.eval(), processor, resize

    def train(self, mode: bool = True) -> Self:
        """ART asks for training mode to get losses. It would switch dropout on."""
        self.training = mode
        return self

    def forward(self, images: Tensor, targets: list[dict[str, Tensor]] | None = None) -> Any:
        height, width = images.shape[2:]
        if targets is None:
            outputs, sizes = self.network(self._prepare(images)), [(height, width)] * len(images)
            return self.processor.post_process_object_detection(outputs, _MIN_SCORE, sizes)
        extent = images.new_tensor([width, height] * 2)
        labels = [
            {
                "class_labels": target["labels"],
                "boxes": box_convert(target["boxes"] / extent, "xyxy", "cxcywh"),
            }
            for target in targets
        ]
        return {"loss": self.network(self._prepare(images), labels=labels).loss}

    def _prepare(self, images: Tensor) -> Tensor:
        processor = self.processor
        if self.resize:
            blank = np.zeros((*images.shape[2:], 3), np.uint8)
            size = processor(blank, do_pad=False)["pixel_values"][0].shape[1:]
            images = functional.interpolate(images, size, mode="bilinear", antialias=True)
        if not processor.do_normalize:
            return images
        mean, deviation = images.new_tensor([processor.image_mean, processor.image_std])
        return (images - mean[:, None, None]) / deviation[:, None, None]


def huggingface_detector(**settings: Any) -> AdaptedDetector:
    """model: a name on the hub, or a folder. resize: `false` keeps the frames' own size."""
    chosen = parse(_HubSettings, settings, "detector")
    hub = _transformers()
    source = {"revision": chosen.revision, "trust_remote_code": False}
    with blaming("detector"), torch.no_grad():
        network = hub.AutoModelForObjectDetection.from_pretrained(chosen.model, **source)
        processor = hub.AutoImageProcessor.from_pretrained(chosen.model, **source)
    inner = PyTorchObjectDetector(
        HubNetwork(network, processor, chosen.resize),
        clip_values=(0.0, 1.0),
        attack_losses=("loss",),
        device_type=chosen.device_type,
    )
    classes = network.config.id2label
    return AdaptedDetector(inner, Adaptation(classes=classes, class_map=chosen.class_map))


def hub_classes(model: str) -> list[str]:
    """A model's class names, without fetching its weights."""
    with blaming("detector"):
        config = _transformers().AutoConfig.from_pretrained(model, trust_remote_code=False)
    return list(config.id2label.values())


def _transformers() -> ModuleType:
    try:
        import transformers
    except ImportError:
        raise InputError("detector: needs the extra: pip install '.[huggingface]'") from None
    return transformers
