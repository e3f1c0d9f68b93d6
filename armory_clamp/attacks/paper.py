"""The paper's three attacks (§5.1.3), adapted to the estimator's constraints as in §5.2.3."""

from pydantic import NonNegativeInt
from torch import Tensor

from armory_clamp.attacks.loop import PatchAttack
from armory_clamp.attacks.parameterisations import (
    Clamped,
    Parameterisation,
    WhiteCross,
    centre_cross,
)
from armory_clamp.attacks.renderer import Renderer
from armory_clamp.attacks.settings import AttackSettings
from armory_clamp.constraints import DCT, HSV, ColorAnomaly, Constraint


class RobustDPatch(PatchAttack):
    """An unrestricted patch."""


class SegmentedSettings(AttackSettings):
    """`cross_width` is in pixels of the frame. By default, the least that splits the contour."""

    cross_width: NonNegativeInt | None = None


class _SegmentedPatch(PatchAttack):
    """A patch cut in four by a plain cross, so that no part is large enough for `DCT`."""

    settings_type = SegmentedSettings
    settings: SegmentedSettings

    @property
    def ignores_defenses(self) -> bool:
        return False

    def constraints(self) -> list[Constraint]:
        """What to evade. On a model without our defenses, that is the paper's."""
        return self.detector.constraints or [DCT(), HSV()]

    def cross(self, renderer: Renderer) -> Tensor:
        width = self.settings.cross_width
        if width is None:
            gaps = [c.splitting_gap for c in self.constraints() if isinstance(c, DCT)]
            width = max(gaps, default=0)
        return centre_cross(renderer, width)


class GrayscaleSegmentedPatch(_SegmentedPatch):
    """A white cross, and grey around it if a colour constraint is active."""

    def form(self, renderer: Renderer) -> Parameterisation:
        grey = any(isinstance(c, HSV | ColorAnomaly) for c in self.constraints())
        return WhiteCross(self.cross(renderer), grey)


class ClampingAdaptivePatch(_SegmentedPatch):
    """A cross of any one colour, with saturation and rare colours clamped after each step."""

    @property
    def blends(self) -> bool:
        return False  # a mix of two valid colours is often not valid

    def form(self, renderer: Renderer) -> Parameterisation:
        return Clamped(self.cross(renderer), self.constraints())
