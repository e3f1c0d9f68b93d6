"""Patch attacks on object detectors, as ART attacks."""

from armory_clamp.attacks.collage import CollagePatch
from armory_clamp.attacks.composed import ComposedPatch, ImagePatch
from armory_clamp.attacks.objectives import Loss, Objective
from armory_clamp.attacks.optimisers import Optimiser
from armory_clamp.attacks.paper import ClampingAdaptivePatch, GrayscaleSegmentedPatch, RobustDPatch
from armory_clamp.attacks.parameterisations import Parameterisation
from armory_clamp.attacks.racing import RacingPatch
from armory_clamp.attacks.threats import Threat
from armory_clamp.attacks.universal import UniversalPatch

__all__ = [
    "ClampingAdaptivePatch",
    "CollagePatch",
    "ComposedPatch",
    "GrayscaleSegmentedPatch",
    "ImagePatch",
    "Loss",
    "Objective",
    "Optimiser",
    "Parameterisation",
    "RacingPatch",
    "RobustDPatch",
    "Threat",
    "UniversalPatch",
]
