"""The one optimisation loop behind every patch attack."""

import logging
import zlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Literal, Protocol

import numpy as np
import torch
from art.attacks.attack import EvasionAttack
from art.estimators.estimator import BaseEstimator, LossGradientsMixin
from art.estimators.object_detection.object_detector import ObjectDetectorMixin
from torch import Tensor

from armory_clamp._support.errors import InputError
from armory_clamp._support.settings import parse
from armory_clamp._support.threads import ordered_map
from armory_clamp.attacks.forms import Form
from armory_clamp.attacks.renderer import Renderer
from armory_clamp.attacks.settings import AttackSettings
from armory_clamp.attacks.steps import STEPS, Landscape, step_size
from armory_clamp.attacks.trial import Trial
from armory_clamp.constraints import Constraint
from armory_clamp.constraints.arrays import check_layout, split_frame
from armory_clamp.defenses import active_constraints
from armory_clamp.evaluation.trace import Trace
from armory_clamp.models.defended import value_range, with_defenses
from armory_clamp.models.victim import Victim, check_losses
from armory_clamp.site import PatchSite

log = logging.getLogger(__name__)

Entries = Sequence[Mapping[str, Any]]
Access = Literal["white", "transfer", "black"]

_FRAMES_AT_ONCE_ON_A_GPU = 4


class Traced(Landscape, Protocol):
    trace: Trace


def optimise(
    form: Form, landscape: Traced, noise: Tensor, settings: AttackSettings, rng: np.random.Generator
) -> Tensor:
    """The parameters of the last patch, or of the one that did the most damage."""
    best, most, curve = noise, -np.inf, landscape.trace.damage
    for restart in range(settings.restarts):
        parameters = form.start(random_picture(rng, noise.shape[1:], noise) if restart else noise)
        step = STEPS[settings.step](form, landscape, rng)
        for done in range(settings.max_iter + 1):
            if settings.keep == "last":
                best = parameters
            elif done % settings.judge_every == 0 or done == settings.max_iter:
                curve.append((restart * settings.max_iter + done, landscape.damage(parameters)))
                if curve[-1][1] > most:
                    best, most = parameters, curve[-1][1]
            if done < settings.max_iter:
                size = step_size(
                    settings.learning_rate, settings.schedule, done / settings.max_iter
                )
                parameters = step(parameters, size)
                if settings.verbose:
                    log.info("Step %d of %d", done + 1, settings.max_iter)
    return best


class PatchAttack(EvasionAttack):
    """One patch per frame. A variant overrides `form`, and the defaults of its settings."""

    settings_type: ClassVar[type[AttackSettings]] = AttackSettings
    _estimator_requirements = (BaseEstimator, LossGradientsMixin, ObjectDetectorMixin)

    def __init__(self, estimator: BaseEstimator, **settings: Any) -> None:
        super().__init__(estimator=estimator)
        check_losses(estimator)
        self._given: dict[str, Any] = {}
        self.set_params(**settings)

    def set_params(self, **settings: Any) -> None:
        self.settings = parse(self.settings_type, self._given | settings, type(self).__name__)
        self._given = dict(self.settings)
        self.targeted = self.settings.targeted
        self.surrogate = self.settings.surrogate and self.settings.surrogate.build("surrogate")

    @property
    def device(self) -> torch.device:
        return getattr(self.estimator, "device", torch.device("cpu"))

    @property
    def frames_at_once(self) -> int:
        on_gpu = self.device.type == "cuda"
        return self.settings.batch_size or (_FRAMES_AT_ONCE_ON_A_GPU if on_gpu else 1)

    @property
    def blends(self) -> bool:
        return True

    @property
    def ignores_defenses(self) -> bool:
        """Whether the patch is the same under every defense, so that a study can share it."""
        return self.settings.transfer or self.surrogate is not None or self._is_blind

    @property
    def access(self) -> Access:
        """Whose gradients it uses: the victim's, those of the model without defenses, or none."""
        settings = self.settings
        if self.surrogate is not None or settings.step == "search" or settings.max_iter == 0:
            return "black"
        return "transfer" if settings.transfer else "white"

    @property
    def _is_blind(self) -> bool:
        return self.settings.max_iter == 0 and self.settings.keep == "last"

    def form(self, renderer: Renderer) -> Form:
        return Form()

    def constraints(self) -> list[Constraint]:
        """What to evade."""
        return [] if self.ignores_defenses else active_constraints(self.estimator)

    def generate(
        self, x: np.ndarray, y: Entries | None = None, y_patch_metadata: Entries | None = None
    ) -> np.ndarray:
        """Copies of the frames `x`, as the estimator takes them, each with its own patch.

        y: for each frame, `boxes` and `labels`: the target if targeted, or else the objects that
            are there. These default to the detections in the clean frame.
        y_patch_metadata: for each frame, Armory's `gs_coords`, and optionally `mask`,
            `cc_ground_truth`, `cc_scene` and `max_depth_perturb_meters`.
        """
        return self.generate_with_traces(x, y, y_patch_metadata)[0]

    def generate_with_traces(
        self, x: np.ndarray, y: Entries | None = None, y_patch_metadata: Entries | None = None
    ) -> tuple[np.ndarray, list[Trace]]:
        frames, sites, white = self._checked(x, y, y_patch_metadata)
        attacked = frames.copy()

        def attack(index: int) -> Trace:
            shown = sites[index].footprint()
            renderer, rng = self._staged(frames[index], white, sites[index], index)
            if not shown.any():
                log.warning("x[%d]: the patch is wholly hidden, so the frame stays as is", index)
                return Trace()
            with self._own_stream(), torch.enable_grad():
                patch, trace = self._patch(renderer, None if y is None else y[index], rng, index)
                region = renderer.region(patch)
                changed = renderer.paste(region)[0, : region.shape[1]].permute(1, 2, 0)
                levels = (changed * 255).round().byte().cpu().numpy()[shown]
            scale = np.asarray(255 / white, frames.dtype)
            attacked[index, shown, : levels.shape[1]] = levels / scale
            return trace

        traces = list(ordered_map(attack, range(len(frames)), self.frames_at_once))
        return attacked.transpose(0, 3, 1, 2) if self.estimator.channels_first else attacked, traces

    def _checked(
        self, x: np.ndarray, y: Entries | None, y_patch_metadata: Entries | None
    ) -> tuple[np.ndarray, list[PatchSite], float]:
        """The frames with channels last, their sites, and the value of white."""
        frames = np.asarray(x)
        if self.estimator.channels_first and frames.ndim == 4:
            frames = frames.transpose(0, 2, 3, 1)
        check_layout(frames)
        if y_patch_metadata is None or len(y_patch_metadata) != len(frames):
            raise InputError(f"y_patch_metadata: expected one entry for each of {len(x)} frames")
        if (y is None and self.targeted) or (y is not None and len(y) != len(frames)):
            raise InputError(f"y: expected target boxes for each of {len(x)} frames")
        sites = [PatchSite.from_metadata(entry, frames.shape[1:3]) for entry in y_patch_metadata]
        return frames, sites, 255 if frames.dtype == np.uint8 else value_range(self.estimator)

    def _staged(
        self, frame: np.ndarray, white: float, site: PatchSite, index: int
    ) -> tuple[Renderer, np.random.Generator]:
        frame = np.ascontiguousarray(frame / np.float32(white), np.float32)
        rgb, _ = split_frame(frame, f"x[{index}]")
        # Seeded by the picture, so that a frame's patch does not depend on its place in a run.
        rng = np.random.default_rng([self.settings.seed, zlib.crc32(rgb.tobytes())])
        clean = torch.from_numpy(frame)[None].permute(0, 3, 1, 2).to(self.device)
        return Renderer(clean, site, self.blends), rng

    def _trial(
        self,
        renderer: Renderer,
        form: Form,
        target: Mapping[str, Any] | None,
        rng: np.random.Generator,
    ) -> Trial:
        estimator = with_defenses(self.estimator, []) if self.settings.transfer else self.estimator
        victim = Victim(self.surrogate or estimator, renderer.frame, rng, self.settings.windowed)
        return Trial(victim, renderer, form, target, self.constraints(), self.settings)

    def _patch(
        self,
        renderer: Renderer,
        target: Mapping[str, Any] | None,
        rng: np.random.Generator,
        index: int,
    ) -> tuple[Tensor, Trace]:
        form, noise = self.form(renderer), random_picture(rng, renderer.shape, renderer.frame)
        if self._is_blind:
            return form.picture(form.start(noise)), Trace()
        trial = self._trial(renderer, form, target, rng)
        parameters = optimise(form, trial, noise, self.settings, rng)
        log.info("x[%d]: gradients by path: %s", index, dict(trial.victim.paths))
        return form.picture(parameters), trial.trace

    def _own_stream(self) -> AbstractContextManager[Any]:
        """On a GPU, frames that are attacked at once queue their work side by side."""
        if self.device.type != "cuda":
            return nullcontext()
        stream = torch.cuda.Stream(self.device)
        stream.wait_stream(torch.cuda.current_stream(self.device))
        return torch.cuda.stream(stream)


def random_picture(rng: np.random.Generator, shape: Sequence[int], like: Tensor) -> Tensor:
    return torch.from_numpy(rng.integers(0, 256, (3, *shape)) / 255).to(like)
