"""torchvision's detectors, by name."""

from pathlib import Path
from typing import Any, Literal

from art.estimators.object_detection import PyTorchObjectDetector
from pydantic import Field
from torchvision import models
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

from armory_clamp._support.errors import InputError
from armory_clamp._support.imports import blaming
from armory_clamp._support.settings import Settings, parse, unknown_setting
from armory_clamp.classes import ClassMap
from armory_clamp.models.adapted import Adaptation, AdaptedDetector
from armory_clamp.models.checkpoints import load_checkpoint

COCO_CLASSES = models.detection.FasterRCNN_ResNet50_FPN_Weights.DEFAULT.meta["categories"]
_ONE_STAGE_LOSSES = ("classification", "bbox_regression", "bbox_ctrness")


class _ZooSettings(Settings):
    architecture: str
    classes: Literal["coco"] | list[str]
    class_map: ClassMap = Field(default={})
    builder_kwargs: dict[str, Any] = Field(default={})
    device_type: Literal["cpu", "gpu"] = "gpu"


def torchvision_detector(weights: str | Path | None, **settings: Any) -> AdaptedDetector:
    """An RGB detector with the weights in the file `weights`. Nothing is downloaded.

    architecture: its builder's name, such as "retinanet_resnet50_fpn".
    classes: its class names by label, background first, or "coco".
    builder_kwargs: more for the builder, such as `min_size`.
    """
    chosen = parse(_ZooSettings, settings, "detector")
    known = models.list_models(models.detection)
    if chosen.architecture not in known:
        fault = unknown_setting(chosen.architecture, known, "architecture")
        raise InputError(f"detector: {fault}")
    if weights is None:
        raise InputError(f"weights_file: {chosen.architecture} needs one")
    classes = COCO_CLASSES if chosen.classes == "coco" else chosen.classes
    untrained = {"weights": None, "weights_backbone": None, "num_classes": len(classes)}
    with blaming("builder_kwargs"):
        model = models.get_model(chosen.architecture, **untrained, **chosen.builder_kwargs)
    load_checkpoint(model, Path(weights))
    wrapper: dict[str, Any] = {"attack_losses": _ONE_STAGE_LOSSES}
    if isinstance(model, GeneralizedRCNN):
        # Only boxes are scored, and these heads' losses would need masks and keypoints.
        model.roi_heads.mask_roi_pool = model.roi_heads.keypoint_roi_pool = None
        wrapper = {}
    inner = PyTorchObjectDetector(
        model, clip_values=(0.0, 1.0), device_type=chosen.device_type, **wrapper
    )
    return AdaptedDetector(inner, Adaptation(classes=classes, class_map=chosen.class_map))
