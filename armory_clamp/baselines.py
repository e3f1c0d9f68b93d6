"""Other people's defenses, to compare with. Configs name them by this module."""

from armory_clamp.defenses.baselines.gradient_smoothing import LocalGradientSmoothing
from armory_clamp.defenses.baselines.oracle import Oracle
from armory_clamp.defenses.baselines.resizing import RandomResizeAndPad
from armory_clamp.defenses.baselines.squeezing import (
    JPEG,
    BitDepth,
    GaussianNoise,
    MedianSmoothing,
    OnRGB,
)

__all__ = [
    "JPEG",
    "BitDepth",
    "GaussianNoise",
    "LocalGradientSmoothing",
    "MedianSmoothing",
    "OnRGB",
    "Oracle",
    "RandomResizeAndPad",
]
