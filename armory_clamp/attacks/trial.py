"""One frame under attack: which way its patch should move, and how much damage it does."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from armory_clamp.attacks import objectives, penalties
from armory_clamp.attacks.forms import Form
from armory_clamp.attacks.renderer import Renderer
from armory_clamp.attacks.settings import AttackSettings
from armory_clamp.constraints import Constraint
from armory_clamp.evaluation.trace import Trace
from armory_clamp.frame import Objects
from armory_clamp.metrics import CONFIDENT, score_frame
from armory_clamp.models.victim import Gradient, Victim

UNSTABLE = 0.2  # the cosine between gradients a few levels apart, under which they are of no use
_EVASION_SCALE = 100  # so that a weight of 1 holds a patch at about its thresholds


class Trial:
    def __init__(
        self,
        victim: Victim,
        renderer: Renderer,
        form: Form,
        target: Mapping[str, Any] | None,
        constraints: Sequence[Constraint],
        settings: AttackSettings,
    ) -> None:
        self.victim, self.renderer, self.form = victim, renderer, form
        self.constraints, self.settings, self.rng = constraints, settings, victim.rng
        self.trace = Trace()
        self._target = target
        if settings.objective == "detector":
            victim.aim(target)
        else:
            objectives.aim(victim, settings.objective, self.objects, renderer.site, settings.cell)
        self._ascends = settings.objective == "detector" and not settings.targeted
        self._first_seen: Tensor | None = None
        self._probed = settings.backward != "auto"
        victim.chain.identity = settings.backward == "identity"

    @cached_property
    def objects(self) -> Objects:
        """What is really there: the target, or else what the detector finds in the clean frame."""
        found = self._target
        if found is None:
            found = self.victim.detect(self.renderer.frame)
            found = {key: found[key][found["scores"] > CONFIDENT] for key in found}
        return Objects.of(found["boxes"], found["labels"])

    def attacked(self, parameters: Tensor) -> Tensor:
        return self.renderer.paste(self.renderer.region(self.form.picture(parameters)))

    def damage(self, parameters: Tensor) -> float:
        """As judged through the true defense. For a targeted attack, the nearness to its target."""
        x, samples = self.attacked(parameters), range(self._samples())
        scores = [score_frame(self.objects, self.victim.detect(x, sample)) for sample in samples]
        return float(np.mean([score.damage for score in scores])) * (-1) ** self.settings.targeted

    def uphill(self, parameters: Tensor) -> Tensor:
        if not self._probed:
            self._probe(parameters)
        settings, count, step = self.settings, self._samples(), len(self.trace.losses)
        brightnesses = self.rng.uniform(
            *settings.brightness_range, max(count, settings.sample_size)
        )
        gradients, losses = [], []
        for sample, brightness in enumerate(brightnesses.tolist()):
            # In turns, so that the draws of a random defense never all change at once.
            if (step + sample * settings.hold_draws // count) % settings.hold_draws == 0:
                self.victim.redraw(sample % count)
            gradient, answer = self._gradient(parameters, brightness, sample % count)
            gradients.append(gradient)
            losses.append(answer.loss)
        self._watch(answer, float(np.mean(losses)))
        uphill = torch.stack(gradients).sum(0)
        return (uphill if self._ascends else -uphill) - len(gradients) * self._costs(parameters)

    def _samples(self) -> int:
        return self.settings.random_samples if self.victim.is_random else 1

    def _gradient(
        self, parameters: Tensor, brightness: float, sample: int
    ) -> tuple[Tensor, Gradient]:
        settings, renderer = self.settings, self.renderer
        parameters = parameters.detach().requires_grad_()
        patch = self.form.picture(parameters)
        if settings.noise:
            grain = patch.new_tensor(self.rng.normal(0, settings.noise, patch.shape))
            patch = (patch + grain).clamp(0, 1)
        pose = self.rng.uniform(-1, 1, (3, 2)) * settings.pose if settings.pose else None
        region = renderer.region(patch, brightness, pose=pose)
        x = renderer.paste(region, brightness if settings.brightness_on == "frame" else 1.0)
        answer = self.victim.gradient(x, renderer.box, sample)
        at_region = renderer.box.crop(answer.values[:, : region.shape[1]])
        return torch.autograd.grad(region, parameters, at_region)[0].nan_to_num(0, 0, 0), answer

    def _costs(self, parameters: Tensor) -> Tensor:
        settings = self.settings
        if not (settings.evasion or settings.total_variation or settings.printability):
            return torch.zeros_like(parameters)
        parameters = parameters.detach().requires_grad_()
        patch = self.form.picture(parameters)[:3]
        cost = settings.total_variation * penalties.total_variation(patch)
        cost = cost + settings.printability * penalties.unprintable(patch)
        if settings.evasion:
            # The decoy is meant to be loud.
            quiet = self.form.without_decoy(patch)
            over = penalties.over_thresholds(self.constraints, self.renderer.region(quiet))
            cost = cost + settings.evasion * _EVASION_SCALE * over
        return torch.autograd.grad(cost, parameters)[0]

    def _probe(self, parameters: Tensor) -> None:
        """See whether the defense's own gradient is of use, and if not, go by the identity."""
        self._probed, chain = True, self.victim.chain
        nudge = parameters.new_tensor(self.rng.uniform(1, 5, parameters.shape)) / 255
        state, gradients = self.rng.bit_generator.state, []
        for nearby in (parameters, (parameters + nudge).clamp(0, 1)):
            self.rng.bit_generator.state = state  # the same samples for both
            has_gradient = chain.passes_gradient(self.renderer.frame)
            gradients.append(self._gradient(nearby, 1, 0)[0] if has_gradient else 0 * nearby)
        first, second = (gradient.ravel().double() for gradient in gradients)
        self.trace.zero_gradients = not (first.any() or second.any())
        if not self.trace.zero_gradients:
            self.trace.stability = float(functional.cosine_similarity(first, second, 0, 1e-300))
        if (self.trace.stability or 0) < UNSTABLE and not chain.is_empty:
            self.trace.used_identity = chain.identity = True

    def _watch(self, answer: Gradient, loss: float) -> None:
        trace, seen = self.trace, answer.seen
        trace.losses.append(None if np.isnan(loss) else loss)
        if self._first_seen is None:
            self._first_seen = seen.clone()
        elif len(trace.losses) == 2 or trace.erased:
            first = self._first_seen
            unmoved = first.shape == seen.shape and torch.equal(first, seen)
            trace.erased = unmoved and not self.victim.chain.is_empty
