"""One patch for many frames, made to survive printing and hanging."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from armory_clamp._support.errors import InputError
from armory_clamp._support.sampling import spread
from armory_clamp.attacks.composed import ComposedSettings
from armory_clamp.attacks.forms import Shaped
from armory_clamp.attacks.loop import Entries, PatchAttack, optimise, random_picture
from armory_clamp.attacks.renderer import Renderer
from armory_clamp.attacks.trial import Trial
from armory_clamp.evaluation.trace import Trace


class UniversalSettings(ComposedSettings):
    size: int = Field(default=100, ge=8, le=2048)
    frames: PositiveInt = 8
    max_iter: NonNegativeInt = 400
    judge_every: PositiveInt = 50
    learning_rate: NonNegativeFloat = 0.1
    resolution: float = Field(default=2, ge=1)
    brightness_range: tuple[NonNegativeFloat, NonNegativeFloat] = (0.7, 1.1)
    brightness_on: Literal["frame", "patch"] = "patch"
    pose: float = Field(default=0.03, ge=0, le=0.5)
    noise: NonNegativeFloat = 0.02
    total_variation: NonNegativeFloat = 1
    printability: NonNegativeFloat = 3
    depth: Literal[False] = False


class UniversalPatch(PatchAttack):
    """`patch` is the hxwx3 uint8 result. Unless it is set, `generate` fits it to its own frames."""

    settings_type = UniversalSettings
    settings: UniversalSettings
    patch: np.ndarray | None = None

    def fit(
        self, x: Any, y: Entries | None = None, y_patch_metadata: Entries | None = None
    ) -> Trace:
        """Make `patch` from up to `frames` of the frames `x`, which may differ in size."""
        if y_patch_metadata is None or len(y_patch_metadata) != len(x):
            raise InputError(f"y_patch_metadata: expected one entry for each of {len(x)} frames")
        shape = self.settings.size, self.settings.size
        form, trials = Shaped(shape, self.settings), []
        for index in spread(len(x), self.settings.frames):
            one = slice(index, index + 1)
            labels = None if y is None else y[one]
            (frame,), (site,), white = self._checked(
                np.asarray(x[one]), labels, y_patch_metadata[one]
            )
            if site.footprint().any():
                renderer, rng = self._staged(frame, white, site, index)
                trials.append(self._trial(renderer, form, labels[0] if labels else None, rng))
        if not trials:
            raise InputError("y_patch_metadata: the patch is hidden in every frame")
        rng, in_turns = np.random.default_rng(self.settings.seed), _InTurns(trials)
        with torch.enable_grad():
            noise = random_picture(rng, shape, trials[0].renderer.frame)
            picture = form.picture(optimise(form, in_turns, noise, self.settings, rng))
        self.patch = (picture * 255).round().byte().permute(1, 2, 0).cpu().numpy()
        return in_turns.trace

    def generate_with_traces(
        self, x: np.ndarray, y: Entries | None = None, y_patch_metadata: Entries | None = None
    ) -> tuple[np.ndarray, list[Trace]]:
        if self.patch is None:
            self.fit(x, y, y_patch_metadata)
        return super().generate_with_traces(x, y, y_patch_metadata)

    def _patch(
        self,
        renderer: Renderer,
        target: Mapping[str, Any] | None,
        rng: np.random.Generator,
        index: int,
    ) -> tuple[Tensor, Trace]:
        return renderer.frame.new_tensor(self.patch).permute(2, 0, 1) / 255, Trace()


class _InTurns:
    """Each step takes its gradient from the next frame. Damage is the mean over all."""

    def __init__(self, trials: list[Trial]) -> None:
        self.trials, self.trace = trials, Trace()

    def uphill(self, parameters: Tensor) -> Tensor:
        trial = self.trials[len(self.trace.losses) % len(self.trials)]
        gradient = trial.uphill(parameters)
        self.trace.losses.append(trial.trace.losses[-1])
        return gradient

    def damage(self, parameters: Tensor) -> float:
        return float(np.mean([trial.damage(parameters) for trial in self.trials]))
