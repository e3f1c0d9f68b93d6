"""Hugging Face's DETR and its kin."""

from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d, box_convert

from armory_clamp._support.devices import fast_precision, private_copy
from armory_clamp._support.errors import InputError
from armory_clamp._support.imports import blaming
from armory_clamp._support.settings import Settings, parse
from armory_clamp.frame import Detections, Objects
from armory_clamp.models.detector import Candidates, Detector, copy_traits, softmax_log_odds
from armory_clamp.models.families.heads import Names, head_classes, named_columns, named_only
from armory_clamp.models.families.resizing import Resize, rounded_up, size_of, xyxy
from armory_clamp.models.families.windowable import Windowable, with_part
from armory_clamp.models.windowed.window import Box, Windowing

_BICUBIC = 3  # Pillow's number for it, which processors use


class _Architecture(NamedTuple):
    processor: str  # for a model that comes without one
    multiple: int = 1  # what the sides of its input must divide by
    masks_padding: bool = True  # if so, its boxes are shares of the picture, not of the canvas
    adds_hooks: bool = False  # to itself, when it runs


_REAL_TIME = _Architecture("RTDetrImageProcessor", 32, masks_padding=False)
_ARCHITECTURES = {
    "conditional_detr": _Architecture("ConditionalDetrImageProcessor"),
    "d_fine": _REAL_TIME,
    "dab-detr": _Architecture("ConditionalDetrImageProcessor"),
    "deformable_detr": _Architecture("DeformableDetrImageProcessor"),
    "deimv2": _REAL_TIME,
    "detr": _Architecture("DetrImageProcessor"),
    "lw_detr": _Architecture("DeformableDetrImageProcessor", 64, adds_hooks=True),
    "rf_detr": _Architecture("RfDetrImageProcessor", adds_hooks=True),
    "rt_detr": _REAL_TIME,
    "rt_detr_v2": _REAL_TIME,
    "table-transformer": _Architecture("DetrImageProcessor"),
    "yolos": _Architecture("YolosImageProcessor", 16, masks_padding=False),
}


class Detr(Windowable):
    """A private copy of a `transformers` detector. Its candidates are its queries.

    Frames are resized, normalised and padded as `processor` would, but differentiably.
    With `resize` false, they keep their size and are only padded as far as the model needs.
    With `bfloat16`, an attack's candidates are computed in that precision, where it is faster.
    """

    has_training_loss = True
    is_deterministic = True

    def __init__(
        self,
        model: Any,
        processor: Any,
        classes: Names | None = None,
        resize: bool = True,
        bfloat16: bool = False,
    ) -> None:
        self.architecture = _architecture(model.config)
        self.model: Any = _with_frozen_norms(_without_hooks(private_copy(model).float()))
        self.processor, self.resize = private_copy(processor), resize
        self.bfloat16 = bfloat16
        parts = [name for name, each in self.model.named_modules() if _wraps_a_backbone(each)]
        is_plain = len(parts) == 1 and not self.architecture.adds_hooks
        self._backbone = f"{parts[0]}.model" if is_plain else ""
        own = model.config.id2label
        self.has_names = classes is not None or own.get(0) != "LABEL_0"
        self.classes = head_classes(classes or (own if self.has_names else None), len(own))

    def candidates(self, x: Tensor) -> Candidates:
        resize = self.resize_for(x)
        outputs = self._run(x, resize)
        logits, labels = outputs.logits[0].float(), self.model.config.num_labels
        if logits.shape[1] > labels:  # a softmax, with "no object" last
            logits = softmax_log_odds(logits)[:, :labels]
        boxes = box_convert(outputs.pred_boxes[0].float(), "cxcywh", "xyxy")
        return Candidates(boxes * self._extent(resize, x), named_columns(logits, self.classes))

    @torch.no_grad()
    def detect(self, x: Tensor) -> Detections:
        resize = self.resize_for(x)
        outputs = self._run(x, resize)
        (found,) = self.processor.post_process_object_detection(outputs, self.min_score)
        found["boxes"] = found["boxes"] * self._extent(resize, x)
        return named_only(Detections.of(found, self.classes))

    def training_loss(self, x: Tensor, objects: Objects) -> Tensor:
        resize = self.resize_for(x)
        boxes = box_convert(x.new_tensor(objects.boxes) / self._extent(resize, x), "xyxy", "cxcywh")
        target = {"class_labels": torch.tensor(objects.labels, device=x.device), "boxes": boxes}
        return self._run(x, resize, labels=[target]).loss

    def for_attack(
        self, clean: Tensor, region: Box, rng: np.random.Generator, windowed: Windowing = True
    ) -> Detector:
        exact = super().for_attack(clean, region, rng, windowed)
        if not self.bfloat16:
            return exact
        with fast_precision(clean.device):
            return _InBfloat16(exact, super().for_attack(clean, region, rng, windowed))

    def dense_network(self) -> nn.Module | None:
        """Its convolutional backbone."""
        return self.model.get_submodule(self._backbone) if self._backbone else None

    def resize_for(self, x: Tensor) -> Resize:
        scaled = canvas = size_of(x)
        if self.resize:
            blank = np.zeros((*scaled, 3), np.uint8)
            options = {"do_pad": False, "input_data_format": "channels_last"}
            scaled = canvas = tuple(self.processor(blank, **options)["pixel_values"][0].shape[1:])
            if self.processor.do_pad and (padded := self.processor.pad_size):
                canvas = max(scaled[0], padded["height"]), max(scaled[1], padded["width"])
        return Resize(size_of(x), scaled, rounded_up(canvas, self.architecture.multiple))

    def _extent(self, resize: Resize, like: Tensor) -> Tensor:
        """The box coordinates, in the frame's pixels, that the model calls 1."""
        size = resize.scaled if self.architecture.masks_padding else resize.canvas
        return resize.to_frame(xyxy(size, like))

    def _run(self, x: Tensor, resize: Resize, **inputs: Any) -> Any:
        processor = self.processor
        mode = "bicubic" if processor.resample == _BICUBIC else "bilinear"
        x = resize.scale(x, mode=mode, antialias=True)
        x = x * (255 * processor.rescale_factor if processor.do_rescale else 255)
        if processor.do_normalize:
            both = x.new_tensor([processor.image_mean, processor.image_std])
            mean, deviation = both.reshape(2, -1, 1, 1)
            x = (x - mean) / deviation
        if self.architecture.masks_padding:
            inputs["pixel_mask"] = resize.pad(torch.ones_like(x[:, 0]), 0).long()
        model = private_copy(self.model) if self.architecture.adds_hooks else self.model
        model = with_part(model, self._backbone, self._windows) if self._windows else model
        return model(resize.pad(x, 0), **inputs)


class _InBfloat16(Detector):
    """Detects as `exact` does, and takes its candidates from `rough` in reduced precision."""

    def __init__(self, exact: Detector, rough: Detector) -> None:
        copy_traits(exact, self)
        self._exact, self._rough, self.gradient_path = exact, rough, rough.gradient_path

    def candidates(self, x: Tensor) -> Candidates:
        with fast_precision(x.device):
            return self._rough.candidates(x)

    def detect(self, x: Tensor) -> Detections:
        return self._exact.detect(x)

    def training_loss(self, x: Tensor, objects: Objects) -> Tensor:
        return self._exact.training_loss(x, objects)

    def moved_to(self, clean: Tensor, region: Box, rng: np.random.Generator) -> Detector | None:
        exact, rough = (each.moved_to(clean, region, rng) for each in (self._exact, self._rough))
        return exact and rough and _InBfloat16(exact, rough)


class _Options(Settings):
    resize: bool = True
    bfloat16: bool = False


class _ModelSettings(_Options):
    processor: Any = None


class _HubSettings(_Options):
    model: str = "facebook/detr-resnet-50"
    revision: str = "main"


def is_huggingface(model: object) -> bool:
    """Whether `model` is one of `transformers`'s, without importing that."""
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


def adapt_huggingface(model: Any, classes: Names | None = None, **settings: Any) -> Detector:
    """A Detector with a private copy of a `transformers` detection model.

    processor: its image processor. By default, the one from where the model was loaded, or else
        the usual one for its architecture.
    resize, bfloat16: as for `Detr`.
    """
    chosen = parse(_ModelSettings, settings, "detector")
    usual, processor = _architecture(model.config).processor, chosen.processor
    if not any(kind.__name__.endswith("ForObjectDetection") for kind in type(model).__mro__):
        raise InputError(f"detector: {type(model).__name__} has no head for object detection")
    if processor is None and model.name_or_path:
        with blaming("detector: give its `processor`"):
            processor = _from_hub("AutoImageProcessor", model.name_or_path)
    processor = processor or getattr(_transformers(), usual)()
    return Detr(model, processor, classes, chosen.resize, chosen.bfloat16)


def load_huggingface(weights: Path | None, classes: Names | None, **settings: Any) -> Detector:
    """model: a name on the hub, or a folder. resize, bfloat16: as for `Detr`."""
    chosen = parse(_HubSettings, settings, "detector")
    if weights:
        raise InputError("weights_file: must be null; `model_kwargs.model` may name a folder")
    with blaming("detector"):
        model: nn.Module = _from_hub("AutoModelForObjectDetection", chosen.model, chosen.revision)
        processor = _from_hub("AutoImageProcessor", chosen.model, chosen.revision)
    return Detr(model, processor, classes, chosen.resize, chosen.bfloat16)


def hub_classes(model: str) -> list[str]:
    """A model's class names, without fetching its weights."""
    with blaming("detector"):
        return list(_from_hub("AutoConfig", model).id2label.values())


def _architecture(config: Any) -> _Architecture:
    return _ARCHITECTURES.get(config.model_type, _ARCHITECTURES["detr"])


def _wraps_a_backbone(module: nn.Module) -> bool:
    return type(module).__name__.endswith("ConvEncoder") and hasattr(module, "model")


def _with_frozen_norms(model: nn.Module) -> nn.Module:
    """With its batch norms as plain arithmetic.

    On a CPU, torch 2.14's own gives a wrong gradient if its output is flattened and transposed,
    as in RT-DETR and D-FINE.
    """
    for name, part in list(model.named_modules()):
        if type(part) is nn.BatchNorm2d and part.affine and part.track_running_stats:
            frozen = FrozenBatchNorm2d(part.num_features, part.eps).to(part.weight.device).eval()
            frozen.load_state_dict(part.state_dict())
            model.set_submodule(name, frozen)
    return model


def _without_hooks(model: nn.Module) -> nn.Module:
    """Take out the hooks that `transformers` adds to record layers, which cannot be pickled."""
    for part in model.modules():
        vars(part).pop("_output_capturing_hooks_installed", None)
        for key, hook in list(part._forward_hooks.items()):
            if getattr(hook, "__module__", "").startswith("transformers."):
                del part._forward_hooks[key]
    return model


def _from_hub(loader: str, model: str, revision: str = "main") -> Any:
    kind = getattr(_transformers(), loader)
    return kind.from_pretrained(model, revision=revision, trust_remote_code=False)


def _transformers() -> ModuleType:
    try:
        import transformers
    except ImportError:
        raise InputError("detector: needs the extra: pip install '.[huggingface]'") from None
    return transformers
