"""The `Defense` interface, and the constraints as ART preprocessors."""

from armory_clamp.defenses.adapt import defend
from armory_clamp.defenses.base import Defense
from armory_clamp.defenses.clamp import (
    ColorAnomalyConstraint,
    DCTConstraint,
    DistributionClamp,
    HSVConstraint,
)
from armory_clamp.defenses.view import BoxTransform, View

__all__ = [
    "BoxTransform",
    "ColorAnomalyConstraint",
    "DCTConstraint",
    "Defense",
    "DistributionClamp",
    "HSVConstraint",
    "View",
    "defend",
]
