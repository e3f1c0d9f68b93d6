"""Model functions, as Armory calls them."""

from pathlib import Path
from typing import Any, Literal

from armory import paths
from armory.baseline_models.pytorch.carla_multimodality_object_detection_frcnn import (
    MultimodalNaive,
)
from art.estimators.object_detection import PyTorchFasterRCNN
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from armory_clamp._support.components import Component
from armory_clamp._support.downloads import ARMORY_BUCKET, download
from armory_clamp._support.errors import InputError
from armory_clamp._support.settings import Settings, parse
from armory_clamp.datasets.releases import ReleaseName
from armory_clamp.frame import CLASSES
from armory_clamp.models import huggingface, torchvision_zoo
from armory_clamp.models.adapted import Adaptation, AdaptedDetector
from armory_clamp.models.bundled import bundled_detector
from armory_clamp.models.checkpoints import load_checkpoint

Kwargs = dict[str, Any]

_IMAGENET_MEAN, _IMAGENET_DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_WEIGHTS_SUFFIXES = {"v1": "", "street": "_eval5", "overhead": "_eval7and8"}


def compact_detector(
    model_kwargs: Kwargs, wrapper_kwargs: Kwargs, weights_path: str | None = None
) -> PyTorchFasterRCNN:
    """The bundled detector. `bundled_detector` lists the settings."""
    return bundled_detector(weights_path, **model_kwargs | wrapper_kwargs)


def torchvision_detector(
    model_kwargs: Kwargs, wrapper_kwargs: Kwargs, weights_path: str | None = None
) -> AdaptedDetector:
    return torchvision_zoo.torchvision_detector(weights_path, **model_kwargs | wrapper_kwargs)


def huggingface_detector(
    model_kwargs: Kwargs, wrapper_kwargs: Kwargs, weights_path: str | None = None
) -> AdaptedDetector:
    if weights_path:
        raise InputError("weights_file: must be null; `model_kwargs.model` may name a folder")
    return huggingface.huggingface_detector(**model_kwargs | wrapper_kwargs)


class _ArtSettings(Adaptation, Component):
    pass


def art_detector(
    model_kwargs: Kwargs, wrapper_kwargs: Kwargs, weights_path: str | None = None
) -> AdaptedDetector:
    """The ART object detector that a function or class of the user's returns."""
    chosen = parse(_ArtSettings, model_kwargs | wrapper_kwargs, "detector")
    inner = chosen.build("detector", **({"weights_path": weights_path} if weights_path else {}))
    if not all(hasattr(inner, method) for method in ("predict", "loss_gradient")):
        raise InputError(f"detector: {chosen.name} returned no ART object detector")
    return AdaptedDetector(inner, chosen)


class _OfficialSettings(Settings):
    release: ReleaseName = "v1"
    streams: Literal["rgb", "rgb+depth"] = "rgb"
    url: str | None = None
    sha256: str | None = None
    device_type: Literal["cpu", "gpu"] = "gpu"


def official_detector(
    model_kwargs: Kwargs, wrapper_kwargs: Kwargs, weights_path: str | None = None
) -> AdaptedDetector:
    """Armory's ResNet-50 Faster R-CNN for a release, set up as that release trained it."""
    chosen = parse(_OfficialSettings, model_kwargs | wrapper_kwargs, "detector")
    depth, overhead = chosen.streams == "rgb+depth", chosen.release == "overhead"
    classes = ["background", *CLASSES][: 3 if overhead else 4]
    mean, deviation = _IMAGENET_MEAN, _IMAGENET_DEVIATION
    if depth:
        # Later builders load v1's weights without complaint, but do not normalise depth.
        mean = mean + (mean if chosen.release == "v1" else [0.0] * 3)
        deviation = deviation + (deviation if chosen.release == "v1" else [1.0] * 3)
    model = FasterRCNN(
        MultimodalNaive() if depth else resnet_fpn_backbone(backbone_name="resnet50", weights=None),
        num_classes=len(classes),
        image_mean=mean,
        image_std=deviation,
        **({"min_size": 960, "max_size": 1280} if overhead else {}),
    )
    load_checkpoint(model, Path(weights_path) if weights_path else _official_weights(chosen))
    inner = PyTorchFasterRCNN(
        model, clip_values=(0.0, 1.0), channels_first=False, device_type=chosen.device_type
    )
    return AdaptedDetector(inner, Adaptation(classes=classes, depth=depth))


def _official_weights(chosen: _OfficialSettings) -> Path:
    kind = "rgb" if chosen.streams == "rgb" else "multimodal_naive"
    name = f"carla_{kind}_weights{_WEIGHTS_SUFFIXES[chosen.release]}.pt"
    folder = Path(paths.runtime_paths().saved_model_dir)
    if (folder / name).is_file() and not (chosen.url or chosen.sha256):
        return folder / name  # Armory fetched it
    return download(chosen.url or f"{ARMORY_BUCKET}/model-weights/{name}", chosen.sha256, folder)
