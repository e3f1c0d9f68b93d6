"""Model functions, as Armory calls them. Each returns an ART estimator of CARLA's classes."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from art.estimators.object_detection import PyTorchFasterRCNN, PyTorchObjectDetector
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from armory_clamp._support.devices import DeviceType
from armory_clamp._support.downloads import ARMORY_BUCKET, download
from armory_clamp._support.errors import InputError
from armory_clamp._support.settings import Settings, parse
from armory_clamp.classes import CARLA
from armory_clamp.datasets.releases import ReleaseName
from armory_clamp.models.bundled import bundled_detector
from armory_clamp.models.checkpoints import load_checkpoint
from armory_clamp.models.estimator import as_estimator
from armory_clamp.models.loading import DETECTORS, load_detector
from armory_clamp.models.relabelled import RelabelledDetector

Kwargs = dict[str, Any]

_IMAGENET_MEAN, _IMAGENET_DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_WEIGHTS_SUFFIXES = {"v1": "", "street": "_eval5", "overhead": "_eval7and8"}


def compact_detector(
    model_kwargs: Kwargs, wrapper_kwargs: Kwargs, weights_path: str | None = None
) -> PyTorchFasterRCNN:
    """The bundled detector. `bundled_detector` lists the settings."""
    return bundled_detector(weights_path, **model_kwargs | wrapper_kwargs)


def _model_function(name: str) -> Callable[..., PyTorchObjectDetector]:
    def build(
        model_kwargs: Kwargs, wrapper_kwargs: Kwargs, weights_path: str | None = None
    ) -> PyTorchObjectDetector:
        detector = DETECTORS[name](weights_path, **model_kwargs | wrapper_kwargs)
        if not detector.has_names:
            raise InputError("classes: name the detector's, so that they can be matched to CARLA's")
        return as_estimator(RelabelledDetector.by_name(detector, CARLA))

    build.__name__ = build.__qualname__ = name
    build.__doc__ = f"The {name} of docs/detectors.md, for NxHxWx3 or NxHxWx6 frames in 0-1."
    return build


art_detector = _model_function("art_detector")
custom_detector = _model_function("custom_detector")
depth_detector = _model_function("depth_detector")
darknet_detector = _model_function("darknet_detector")
huggingface_detector = _model_function("huggingface_detector")
torchvision_detector = _model_function("torchvision_detector")
ultralytics_detector = _model_function("ultralytics_detector")


class _OfficialSettings(Settings):
    release: ReleaseName = "v1"
    streams: Literal["rgb", "rgb+depth"] = "rgb"
    url: str | None = None
    sha256: str | None = None
    device_type: DeviceType = "gpu"


def official_detector(
    model_kwargs: Kwargs, wrapper_kwargs: Kwargs, weights_path: str | None = None
) -> PyTorchObjectDetector:
    """Armory's ResNet-50 Faster R-CNN for a release, set up as that release trained it."""
    chosen = parse(_OfficialSettings, model_kwargs | wrapper_kwargs, "detector")
    depth, overhead = chosen.streams == "rgb+depth", chosen.release == "overhead"
    classes = ["background", *CARLA.values()][: 3 if overhead else 4]
    mean, deviation = _IMAGENET_MEAN, _IMAGENET_DEVIATION
    if depth:
        # Later builders load v1's weights without complaint, but do not normalise depth.
        mean = mean + (mean if chosen.release == "v1" else [0.0] * 3)
        deviation = deviation + (deviation if chosen.release == "v1" else [1.0] * 3)
    model = FasterRCNN(
        _two_streams() if depth else resnet_fpn_backbone(backbone_name="resnet50", weights=None),
        num_classes=len(classes),
        image_mean=mean,
        image_std=deviation,
        **({"min_size": 960, "max_size": 1280} if overhead else {}),
    )
    load_checkpoint(model, Path(weights_path) if weights_path else _official_weights(chosen))
    return as_estimator(load_detector(model, classes=classes, device_type=chosen.device_type))


def _two_streams() -> nn.Module:
    from armory.baseline_models.pytorch.carla_multimodality_object_detection_frcnn import (
        MultimodalNaive,
    )

    return MultimodalNaive()


def _official_weights(chosen: _OfficialSettings) -> Path:
    kind = "rgb" if chosen.streams == "rgb" else "multimodal_naive"
    name = f"carla_{kind}_weights{_WEIGHTS_SUFFIXES[chosen.release]}.pt"
    folder = Path.home() / ".armory/saved_models"
    if "armory" in sys.modules:  # its settings, or its container, may name another folder
        from armory import paths

        folder = Path(paths.runtime_paths().saved_model_dir)
    if (folder / name).is_file() and not (chosen.url or chosen.sha256):
        return folder / name  # Armory fetched it
    return download(chosen.url or f"{ARMORY_BUCKET}/model-weights/{name}", chosen.sha256, folder)
