"""Patch attacks on object detectors, as ART attacks."""

from armory_clamp.attacks.paper import ClampingAdaptivePatch, GrayscaleSegmentedPatch, RobustDPatch

__all__ = ["ClampingAdaptivePatch", "GrayscaleSegmentedPatch", "RobustDPatch"]
