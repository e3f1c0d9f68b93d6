"""Attacks beyond the paper's, as settings of the same loop."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from armory_clamp._support.errors import InputError
from armory_clamp.attacks.forms import Form, Given, Look, Shaped
from armory_clamp.attacks.loop import PatchAttack
from armory_clamp.attacks.objectives import Objective
from armory_clamp.attacks.renderer import Renderer
from armory_clamp.attacks.settings import AttackSettings
from armory_clamp.attacks.steps import Schedule, StepName
from armory_clamp.constraints import DCT, Constraint
from armory_clamp.datasets import FrameFolder


class ComposedSettings(AttackSettings, Look):
    max_iter: NonNegativeInt = 50
    learning_rate: NonNegativeFloat = 0.3
    step: StepName = "adam"
    schedule: Schedule = "cosine"
    keep: Literal["last", "best"] = "best"
    objective: Objective = "hallucinate"
    evasion: NonNegativeFloat = 1
    backward: Literal["own", "identity", "auto"] = "auto"
    random_samples: PositiveInt = 4
    hold_draws: PositiveInt = 10
    depth: bool = False


class ComposedPatch(PatchAttack):
    """Any step rule, objective and look. By default, a patch that invents many objects."""

    settings_type = ComposedSettings
    settings: ComposedSettings

    @property
    def blends(self) -> bool:
        return not self.settings.decoy  # blending would dull its chequers

    def constraints(self) -> list[Constraint]:
        """With a decoy, `DCT` finds only that, as long as the rest stays well under its peak."""
        found = super().constraints()
        for index, each in enumerate(found if self.settings.decoy else ()):
            if isinstance(each, DCT):
                chequers = np.indices((each.window, each.window, 3))[:2].sum(axis=0) % 2 * 255
                peak = float(each.energy(chequers.astype(np.uint8)).max())
                under = {
                    "min_energy": 0.7 * max(each.thresholds) * peak,
                    "min_area": each.median**2,
                }
                found[index] = each.model_copy(update=under)
        return found

    def form(self, renderer: Renderer) -> Form:
        if self.settings.depth and renderer.frame.shape[1] < 6:
            raise InputError("depth: the frames have none to attack")
        if self.settings.depth and renderer.site.depth_bound is None:
            raise InputError("depth: needs a bound, as the site's `max_depth_perturb_meters`")
        return Shaped(renderer.shape, self.settings, self.settings.depth)


class ImageSettings(AttackSettings):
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

    def form(self, renderer: Renderer) -> Form:
        return Given(self.pictures)
