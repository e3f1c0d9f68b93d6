"""The one optimisation loop behind every patch attack."""

import logging
import zlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from art.attacks.attack import EvasionAttack
from art.estimators.estimator import BaseEstimator, LossGradientsMixin
from art.estimators.object_detection.object_detector import ObjectDetectorMixin
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from armory_clamp.attacks.forms import Form
from armory_clamp.attacks.renderer import Renderer
from armory_clamp.constraints.arrays import check_layout, split_levels
from armory_clamp.defenses import with_defenses
from armory_clamp.errors import InputError
from armory_clamp.models.adapted import value_range
from armory_clamp.models.victim import Victim, check_losses
from armory_clamp.settings import Settings, parse
from armory_clamp.site import PatchSite
from armory_clamp.threads import ordered_map

log = logging.getLogger(__name__)

_FRAMES_AT_ONCE_ON_A_GPU = 4


class AttackSettings(Settings):
    """`docs/attacks.md` explains each setting."""

    max_iter: NonNegativeInt = 100
    learning_rate: NonNegativeFloat = 0.05
    targeted: bool = False
    transfer: bool = False
    brightness_range: tuple[NonNegativeFloat, NonNegativeFloat] = (1.0, 1.0)
    brightness_on: Literal["frame", "patch"] = "frame"
    sample_size: PositiveInt = 1
    seed: NonNegativeInt = 0
    batch_size: PositiveInt | None = None
    windowed: bool = True
    verbose: bool = False

    @model_validator(mode="after")
    def _range_rises(self) -> Self:
        if self.brightness_range[0] > self.brightness_range[1]:
            raise ValueError("brightness_range must be (low, high)")
        return self


class PatchAttack(EvasionAttack):
    """Signed gradient steps on one patch per frame. A variant overrides `form`."""

    settings_type: ClassVar[type[AttackSettings]] = AttackSettings
    blends: ClassVar[bool] = True
    _estimator_requirements = (BaseEstimator, LossGradientsMixin, ObjectDetectorMixin)

    def __init__(self, estimator: BaseEstimator, **settings: Any) -> None:
        super().__init__(estimator=estimator)
        check_losses(estimator)
        self.settings = self.settings_type()
        self.set_params(**settings)

    def set_params(self, **settings: Any) -> None:
        merged = dict(self.settings) | settings
        self.settings = parse(self.settings_type, merged, type(self).__name__)
        self.targeted = self.settings.targeted

    @property
    def device(self) -> torch.device:
        return getattr(self.estimator, "device", torch.device("cpu"))

    @property
    def frames_at_once(self) -> int:
        on_gpu = self.device.type == "cuda"
        return self.settings.batch_size or (_FRAMES_AT_ONCE_ON_A_GPU if on_gpu else 1)

    @property
    def ignores_defenses(self) -> bool:
        """Whether the patch is the same under every defense, so that a study can share it."""
        return self.settings.transfer

    def form(self, renderer: Renderer) -> Form:
        return Form()

    def generate(
        self,
        x: np.ndarray,
        y: Sequence[Mapping[str, Any]] | None = None,
        y_patch_metadata: Sequence[Mapping[str, Any]] | None = None,
    ) -> np.ndarray:
        """Copies of the frames `x`, as the estimator takes them, each with its own patch.

        y: for each frame, `boxes` and `labels` to move towards (if targeted) or away from.
            Untargeted attacks default to the detections in the clean frame.
        y_patch_metadata: for each frame, Armory's `gs_coords`, and optionally `mask`,
            `cc_ground_truth` and `cc_scene`.
        """
        frames = np.asarray(x)
        if self.estimator.channels_first and frames.ndim == 4:
            frames = frames.transpose(0, 2, 3, 1)
        check_layout(frames)
        if y_patch_metadata is None or len(y_patch_metadata) != len(frames):
            raise InputError(f"y_patch_metadata: expected one entry for each of {len(x)} frames")
        if (y is None and self.targeted) or (y is not None and len(y) != len(frames)):
            raise InputError(f"y: expected target boxes for each of {len(x)} frames")
        sites = [PatchSite.from_metadata(entry, frames.shape[1:3]) for entry in y_patch_metadata]
        white = 255 if frames.dtype == np.uint8 else value_range(self.estimator)
        attacked = frames.copy()

        def attack(index: int) -> None:
            frame = np.ascontiguousarray(frames[index] / np.float32(white), np.float32)
            with self._own_stream(), torch.enable_grad():
                rgb = self._optimise(frame, None if y is None else y[index], sites[index], index)
            shown = sites[index].footprint()
            attacked[index, shown, :3] = rgb[shown] / np.asarray(255 / white, frames.dtype)

        list(ordered_map(attack, range(len(frames)), self.frames_at_once))
        return attacked.transpose(0, 3, 1, 2) if self.estimator.channels_first else attacked

    def _optimise(
        self, frame: np.ndarray, target: Mapping[str, Any] | None, site: PatchSite, index: int
    ) -> np.ndarray:
        """The attacked HxWx3 uint8 picture."""
        settings = self.settings
        rgb, _ = split_levels(frame, np.empty_like(frame), f"x[{index}]")
        if not site.footprint().any():
            log.warning("x[%d]: the patch is wholly hidden, so the frame stays as it is", index)
            return rgb
        # Seeded by the picture, so that a frame's patch does not depend on its place in a run.
        rng = np.random.default_rng([settings.seed, zlib.crc32(rgb.tobytes())])
        clean = torch.from_numpy(frame)[None].permute(0, 3, 1, 2).to(self.device)
        renderer = Renderer(clean, site, self.blends)
        form = self.form(renderer)
        estimator = with_defenses(self.estimator, []) if settings.transfer else self.estimator
        victim = Victim(estimator, clean, rng, settings.windowed)
        victim.aim(target)

        noise = rng.integers(0, 256, (3, *renderer.shape)) / 255
        patch = form.start(torch.from_numpy(noise).to(clean))
        step = -settings.learning_rate if self.targeted else settings.learning_rate
        for done in range(settings.max_iter):
            brightnesses = rng.uniform(*settings.brightness_range, settings.sample_size).tolist()
            gradients = [self._gradient(victim, renderer, patch, each) for each in brightnesses]
            patch = form.project(
                patch + step * form.direction(torch.stack(gradients).sum(0)).sign()
            )
            if settings.verbose:
                log.info("x[%d]: step %d of %d", index, done + 1, settings.max_iter)
        log.info("x[%d]: gradients by path: %s", index, dict(victim.paths))
        attacked = renderer.paste(renderer.region(patch))[0, :3]
        return (attacked * 255).round().byte().permute(1, 2, 0).cpu().numpy()

    def _gradient(
        self, victim: Victim, renderer: Renderer, patch: Tensor, brightness: float
    ) -> Tensor:
        patch = patch.detach().requires_grad_()
        region = renderer.region(patch, brightness)
        x = renderer.paste(region, brightness if self.settings.brightness_on == "frame" else 1.0)
        victim.redraw(0)
        gradient = renderer.box.crop(victim.gradient(x, renderer.box)[0][:, :3])
        return torch.autograd.grad(region, patch, gradient)[0]

    def _own_stream(self) -> AbstractContextManager[Any]:
        """On a GPU, frames that are attacked at once queue their work side by side."""
        if self.device.type != "cuda":
            return nullcontext()
        stream = torch.cuda.Stream(self.device)
        stream.wait_stream(torch.cuda.current_stream(self.device))
        return torch.cuda.stream(stream)
