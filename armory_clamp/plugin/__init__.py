"""Everything that an Armory config names. Users store these names, so they never change."""

from armory_clamp.plugin.datasets import coco_folder, official_release, synthetic_streets
from armory_clamp.plugin.models import (
    art_detector,
    compact_detector,
    huggingface_detector,
    official_detector,
    torchvision_detector,
)
from armory_clamp.plugin.scenario import PatchEvaluation
from armory_clamp.plugin.study import Study

__all__ = [
    "PatchEvaluation",
    "Study",
    "art_detector",
    "coco_folder",
    "compact_detector",
    "huggingface_detector",
    "official_detector",
    "official_release",
    "synthetic_streets",
    "torchvision_detector",
]
