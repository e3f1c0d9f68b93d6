"""Everything that an Armory config names. Users store these names, so they never change."""

from armory_clamp.plugin.datasets import coco_folder, synthetic_streets
from armory_clamp.plugin.models import compact_detector
from armory_clamp.plugin.scenario import PatchEvaluation

__all__ = ["PatchEvaluation", "coco_folder", "compact_detector", "synthetic_streets"]
