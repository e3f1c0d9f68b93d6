"""Patch attacks on object detectors, as ART attacks."""

from armory_clamp.attacks.composed import ComposedPatch, ImagePatch
from armory_clamp.attacks.paper import ClampingAdaptivePatch, GrayscaleSegmentedPatch, RobustDPatch
from armory_clamp.attacks.universal import UniversalPatch

__all__ = [
    "ClampingAdaptivePatch",
    "ComposedPatch",
    "GrayscaleSegmentedPatch",
    "ImagePatch",
    "RobustDPatch",
    "UniversalPatch",
]
