"""Attacks beyond the paper's, as settings of the same loop."""

from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from armory_clamp._support.errors import InputError
from armory_clamp.attacks.base import Budget
from armory_clamp.attacks.loop import PatchAttack
from armory_clamp.attacks.optimisers import Schedule
from armory_clamp.attacks.parameterisations import Appearance, Given, Parameterisation, Shaped
from armory_clamp.attacks.renderer import Renderer
from armory_clamp.attacks.sculpting import sculpted
from armory_clamp.attacks.settings import AttackSettings
from armory_clamp.constraints import DCT
from armory_clamp.datasets import FrameFolder
from armory_clamp.defenses.evasion import over_thresholds


class ComposedSettings(AttackSettings, Appearance):
    """The defaults of the audit's attacks."""

    max_iter: NonNegativeInt = 50
    learning_rate: NonNegativeFloat = 0.3
    step: Any = "adam"
    schedule: Schedule = "cosine"
    keep: Literal["last", "best"] = "best"
    objective: Any = "hallucinate"
    evasion: NonNegativeFloat = 1
    backward: Literal["own", "identity", "auto"] = "auto"
    random_samples: PositiveInt = 4
    hold_draws: PositiveInt = 10
    depth: bool = False
    sculpt: bool = False


class ComposedPatch(PatchAttack):
    """Any step rule, objective and appearance. By default, a patch that invents many objects."""

    settings_type = ComposedSettings
    settings: ComposedSettings

    @property
    def blends(self) -> bool:
        return not self.settings.decoy  # blending would dull its chequers

    @property
    def moves_depth(self) -> bool:
        return self.settings.depth

    def within(self, budget: Budget) -> Self:
        twin = super().within(budget)
        if budget.moves_depth and self.settings.max_iter and "depth" not in self.given:
            twin.set_params(depth=True)
        return twin

    def penalty(self, region: Tensor) -> Tensor:
        """With a decoy, `DCT` finds only that, as long as the rest stays well under its peak."""
        if not self.settings.decoy:
            return super().penalty(region)
        found = self.constraints()
        for index, each in enumerate(found):
            if isinstance(each, DCT):
                chequers = np.indices((each.window, each.window, 3))[:2].sum(axis=0) % 2 * 255
                peak = float(each.energy(chequers.astype(np.uint8)).max())
                under = {
                    "min_energy": 0.7 * max(each.thresholds) * peak,
                    "min_area": each.median**2,
                }
                found[index] = each.model_copy(update=under)
        return over_thresholds(found, region)

    def form(self, renderer: Renderer) -> Parameterisation:
        if self.settings.depth and renderer.clean.depth is None:
            raise InputError("depth: the frames have none to attack")
        if self.settings.depth and renderer.site.depth_bound is None:
            raise InputError("depth: needs a bound, as the site's `max_depth_perturb_meters`")
        relief = None
        if self.settings.depth and self.settings.sculpt:
            relief = sculpted(renderer, self.detector, np.random.default_rng(self.settings.seed))
        return Shaped(renderer.shape, self.settings, self.settings.depth, relief)


class ImageSettings(AttackSettings):
    """`path` is a picture, or a folder of them."""

    path: Path
    max_iter: NonNegativeInt = Field(default=0, le=0)
    keep: Literal["last", "best"] = "best"


class ImagePatch(PatchAttack):
    """The picture at `path` or, of a folder of them, the one that does a frame the most damage."""

    settings_type = ImageSettings
    settings: ImageSettings

    def set_params(self, **settings: Any) -> None:
        super().set_params(**settings)
        folder = FrameFolder(self.settings.path)
        self.pictures = [torch.tensor(frame.rgb).permute(2, 0, 1) / 255 for frame in folder]
        count = len(self.pictures)
        super().set_params(restarts=count, keep="best" if count > 1 else "last")

    def form(self, renderer: Renderer) -> Parameterisation:
        return Given(self.pictures)
