"""One frame under attack: which way its patch should move, and how much damage it does."""

from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from armory_clamp.attacks import printing, slipping
from armory_clamp.attacks.harm import Harm
from armory_clamp.attacks.objectives import Situation, as_objective
from armory_clamp.attacks.optimisers import unit
from armory_clamp.attacks.parameterisations import Parameterisation
from armory_clamp.attacks.renderer import Renderer
from armory_clamp.attacks.settings import AttackSettings
from armory_clamp.attacks.target import AttackTarget, Gradient
from armory_clamp.attacks.trace import UNSTABLE, Trace
from armory_clamp.defenses.view import View
from armory_clamp.frame import Detections, Objects
from armory_clamp.metrics import FrameScore, score_frame

_EVASION_SCALE = 100  # so that a weight of 1 holds a patch at about its thresholds


class PatchProblem:
    """The `Problem` of one patch at one site. `penalty` is what evading the defense costs."""

    def __init__(
        self,
        target: AttackTarget,
        renderer: Renderer,
        form: Parameterisation,
        objects: Objects | None,
        penalty: Callable[[Tensor], Tensor],
        settings: AttackSettings,
    ) -> None:
        self.target, self.renderer, self.form = target, renderer, form
        self.penalty, self.settings, self.rng = penalty, settings, target.rng
        if settings.backward == "identity":
            target.use_identity()
        self.situation = Situation(
            target, renderer.site, objects, settings.cell, settings.cell_scale, settings.targeted
        )
        self.loss = as_objective(settings.objective).loss(self.situation)
        self.trace = Trace()
        self._measure: Callable[[FrameScore], float] = attrgetter("damage")
        self._alarm = _AlarmEvasion(self) if target.defended.alarm_threshold is not None else None
        self._first_seen: Tensor | None = None
        self._probed = settings.backward in ("identity", "bypass")

    def attacked(self, parameters: Tensor) -> View:
        """The frame with this patch in it."""
        return self.renderer.paste(self.renderer.region(self.form.picture(parameters)))

    def trust_gradients_like(self, earlier: PatchProblem) -> None:
        """Skip the probe, if the same defense has just passed it."""
        if earlier.trace.stability is not None and not earlier.trace.used_identity:
            self._probed, self.trace.stability = True, earlier.trace.stability

    def judge_by_rank(self) -> None:
        """From now on measure `Harm`, by which patches with different aims can be compared."""
        if not self.settings.targeted:
            clean = score_frame(self.situation.objects, self.target.clean_detections())
            self._measure = Harm(clean, len(self.situation.labels))

    def damage(self, parameters: Tensor) -> float:
        """The mean over EOT samples. For a targeted attack, the nearness to its target."""
        view, damages = self.attacked(parameters), []
        for sample in range(self.settings.random_samples if self.target.is_random else 1):
            found = self.target.detect(view, sample)
            caught = self._alarm is not None and self._alarm.is_raised(view, found)
            damages.append(
                0 if caught else self._measure(score_frame(self.situation.objects, found))
            )
        return -float(np.mean(damages)) if self.settings.targeted else float(np.mean(damages))

    def unnoticed(self, parameters: Tensor) -> Tensor:
        return self._alarm.unnoticed(parameters) if self._alarm else parameters

    def gradient(self, parameters: Tensor) -> Tensor:
        if not self._probed:
            self._probe(parameters)
        settings, step = self.settings, len(self.trace.losses)
        count = self.target.samples(settings.random_samples)
        brightnesses = self.rng.uniform(
            *settings.brightness_range, max(count, settings.sample_size)
        )
        gradients, losses = [], []
        for sample, brightness in enumerate(brightnesses.tolist()):
            # In turns, so that the draws of a random defense never all change at once.
            if (step + sample * settings.hold_draws // count) % settings.hold_draws == 0:
                self.target.redraw(sample % count, count)
            gradient, answer = self._sample_gradient(parameters, brightness, sample % count)
            gradients.append(gradient)
            losses.append(answer.loss)
        self._watch(answer, float(np.mean(losses)))
        total = torch.stack(gradients).sum(0)
        total = (total if self.loss.ascend else -total) - len(gradients) * self._costs(parameters)
        if settings.evasion and self.target.defended.suspects:
            defended, weight = self.target.defended, settings.evasion
            total = slipping.steered(total, parameters, self.form, self.renderer, defended, weight)
        return self._alarm.steered(total, parameters) if self._alarm else total

    def _sample_gradient(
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
        view = renderer.paste(region, brightness if settings.brightness_on == "frame" else 1.0)
        loss = self.loss
        answer = self.target.gradient(view, loss.function, loss.objects, sample, loss.on_depth)
        return torch.autograd.grad(region, parameters, answer.values)[0].nan_to_num(0, 0, 0), answer

    def _costs(self, parameters: Tensor) -> Tensor:
        settings = self.settings
        if not (settings.evasion or settings.total_variation or settings.printability):
            return torch.zeros_like(parameters)
        parameters = parameters.detach().requires_grad_()
        patch = self.form.picture(parameters)[:3]
        cost = settings.total_variation * printing.total_variation(patch)
        cost = cost + settings.printability * printing.unprintable(patch)
        if settings.evasion:
            # The decoy is meant to be loud.
            quiet = self.renderer.region(self.form.without_decoy(patch))
            cost = cost + settings.evasion * _EVASION_SCALE * self.penalty(quiet)
        return torch.autograd.grad(cost, parameters)[0]

    def _probe(self, parameters: Tensor) -> None:
        """See whether the defense's own gradient is of use, and if not, go by the identity."""
        self._probed, trace = True, self.trace
        if self.settings.backward == "own":
            trace.zero_gradients = not self.target.passes_gradient()
            useless = trace.zero_gradients
        else:
            nudge = parameters.new_tensor(self.rng.uniform(1, 5, parameters.shape)) / 255
            state, gradients = self.rng.bit_generator.state, []
            for nearby in (parameters, (parameters + nudge).clamp(0, 1)):
                self.rng.bit_generator.state = state  # the same samples for both
                gradients.append(self._sample_gradient(nearby, 1, 0)[0].ravel().double())
            trace.zero_gradients = not any(gradient.any() for gradient in gradients)
            if not trace.zero_gradients:
                first, second = gradients
                trace.stability = float(functional.cosine_similarity(first, second, 0, 1e-300))
            useless = (trace.stability or 0) < UNSTABLE
        if useless and self.target.defended.defenses:
            trace.used_identity = True
            self.target.use_identity()

    def _watch(self, answer: Gradient, loss: float) -> None:
        trace, seen = self.trace, answer.seen
        trace.loss, trace.path = self.loss.name, self.target.usual_path
        trace.losses.append(loss if np.isfinite(loss) else None)
        if self._first_seen is None:
            self._first_seen = seen.clone()
        elif len(trace.losses) == 2 or trace.erased:
            trace.erased = torch.equal(self._first_seen, seen) and bool(
                self.target.defended.defenses
            )


class _AlarmEvasion:
    """Keeps a patch under an alarm's threshold, whatever the alarm's scale.

    The alarm's gradient gains weight while it rings, and loses weight while it is quiet.
    """

    def __init__(self, problem: PatchProblem) -> None:
        self.problem, self.defended = problem, problem.target.defended
        self.weight = 1.0
        self.found = problem.target.detect(problem.target.clean)  # the latest that are known
        self.last_quiet: Tensor | None = None

    @torch.no_grad()
    def is_raised(self, view: View, found: Detections) -> bool:
        self.found = found
        return self._is_over(self._score(view))

    def unnoticed(self, parameters: Tensor) -> Tensor:
        if self.last_quiet is not None and self.is_raised(
            self.problem.attacked(parameters), self.found
        ):
            return self.last_quiet
        return parameters

    def steered(self, gradient: Tensor, parameters: Tensor) -> Tensor:
        problem, leaf = self.problem, parameters.detach().requires_grad_()
        region = problem.renderer.region(problem.form.picture(leaf))
        view = problem.renderer.paste(region)
        score = self._score(replace(view, rgb=view.rgb.requires_grad_()))
        if self._is_over(score):
            self.weight = min(self.weight * 1.5, 30)
        else:
            self.weight, self.last_quiet = max(self.weight / 1.5, 0.03), parameters
        if score is None or not score.requires_grad:
            problem.trace.blind_to_alarm = True
            return gradient
        at_region = problem.renderer.box.crop(torch.autograd.grad(score, view.rgb)[0])
        (louder,) = torch.autograd.grad(region[:, :3], leaf, at_region)
        return unit(gradient) - self.weight * unit(louder.nan_to_num(0, 0, 0))

    def _score(self, view: View) -> Tensor | None:
        with self.defended.seeded(0):
            return self.defended.alarm(view, self.found)

    def _is_over(self, score: Tensor | None) -> bool:
        threshold = self.defended.alarm_threshold
        return score is not None and threshold is not None and score.item() > threshold
