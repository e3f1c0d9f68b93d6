"""Everything that an Armory config names. Users store these names, so they never change."""

from importlib import import_module
from typing import Any

# Imported on first use: the scenarios and data sets bring in Armory and TensorFlow, which
# `armory-clamp run` does without.
_MODULES = {
    "PatchEvaluation": "evaluation",
    "Study": "study",
    "art_detector": "models",
    "coco_folder": "datasets",
    "compact_detector": "models",
    "custom_detector": "models",
    "darknet_detector": "models",
    "defended_detector": "defended",
    "depth_detector": "models",
    "huggingface_detector": "models",
    "official_detector": "models",
    "official_release": "datasets",
    "synthetic_streets": "datasets",
    "torchvision_detector": "models",
    "ultralytics_detector": "models",
}

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
