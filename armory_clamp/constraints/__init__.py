"""Which pixels are out of distribution, and what they become. No torch, ART or Armory here."""

from armory_clamp.constraints.base import Constraint
from armory_clamp.constraints.color import ColorAnomaly
from armory_clamp.constraints.dct import DCT
from armory_clamp.constraints.hsv import HSV

AnyConstraint = DCT | HSV | ColorAnomaly  # a new constraint registers here

__all__ = ["DCT", "HSV", "AnyConstraint", "ColorAnomaly", "Constraint"]
