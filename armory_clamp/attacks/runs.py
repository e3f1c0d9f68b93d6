"""The one optimisation loop behind every patch attack, alone or in a race."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from armory_clamp.attacks.optimisers import Problem, fresh_optimiser, step_size
from armory_clamp.attacks.settings import AttackSettings

log = logging.getLogger(__name__)

# The share of the steps after which the field is cut, and how many go on.
_HEATS = ((0.12, 2), (0.32, 1))
_SHORTEST_HEAT = 3  # after fewer steps, a slow starter is cut for no good reason


class Run[P: Problem]:
    """One start of an attack, which can be paused.

    `best` holds the last parameters or, with `keep` "best", those of the `most` damage.
    """

    def __init__(
        self, problem: P, noise: Tensor, settings: AttackSettings, rng: np.random.Generator
    ) -> None:
        self.problem, self.settings, self._rng = problem, settings, rng
        self._parameters, self._optimiser = (
            problem.form.start(noise),
            fresh_optimiser(settings.step),
        )
        self.best, self.most, self.done = self._parameters, -np.inf, 0
        self.curve: list[tuple[int, float]] = []

    def advance(self, until: int, judging: bool = True) -> None:
        """Take steps until this many are done. Without `judging`, only the last is measured."""
        settings = self.settings
        while self.done < until:
            if judging and settings.keep == "best" and self.done % settings.judge_every == 0:
                self.judge()
            size = step_size(
                settings.learning_rate * settings.learning_rate_scale,
                settings.schedule,
                self.done / settings.max_iter,
            )
            moved = self._optimiser.step(self.problem, self._parameters, size, self._rng)
            if not self.problem.trace.moved:
                self.problem.trace.moved = not torch.allclose(moved, self._parameters, 0, 1e-6)
            self._parameters, self.done = moved, self.done + 1
            if settings.verbose:
                log.info("Step %d of %d", self.done, settings.max_iter)
        if settings.keep == "best":
            self.judge()
        else:
            self.best = self._parameters

    def judge(self) -> None:
        """Measure the damage that the present parameters do, unless that is known."""
        if self.curve and self.curve[-1][0] == self.done:
            return
        judged = self.problem.unnoticed(self._parameters)
        self.curve.append((self.done, self.problem.damage(judged)))
        if self.curve[-1][1] > self.most:
            self.best, self.most = judged, self.curve[-1][1]


def optimise(
    problem: Problem, noise: Tensor, settings: AttackSettings, rng: np.random.Generator
) -> Tensor:
    """The parameters of the last patch, or of the one that did the most damage."""
    runs = []
    for restart in range(settings.restarts):
        start = random_picture(rng, noise.shape[1:], noise) if restart else noise
        runs.append(run := Run(problem, start, settings, rng))
        run.advance(settings.max_iter)
        problem.trace.damage += [(restart * settings.max_iter + at, d) for at, d in run.curve]
    return problem.unnoticed(max(runs, key=lambda run: run.most).best)


def race[P: Problem](entrants: Iterable[Run[P]], steps: int) -> Run[P]:
    """Give every entrant a few of `steps`, the leaders more, and the winner all of them.

    Their damage must count from 0 without a patch. They are taken one at a time, so only
    the leaders are ever in memory.
    """
    for until, places in heats(steps):
        leaders: list[Run[P]] = []
        for run in entrants:
            run.advance(until, judging=False)
            leaders = sorted([*leaders, run], key=lambda each: -each.most)[:places]
        entrants = leaders
    (winner,) = leaders
    winner.advance(steps)
    winner.problem.trace.damage = [(0, 0), *winner.curve]
    return winner


def heats(steps: int) -> list[tuple[int, int]]:
    """For a race of `steps`: the step after which the field is cut, and how many go on."""
    return [(min(steps, max(_SHORTEST_HEAT, round(share * steps))), on) for share, on in _HEATS]


def random_picture(rng: np.random.Generator, shape: Sequence[int], like: Tensor) -> Tensor:
    """3xhxw uniform noise in 0-1, in whole levels."""
    return torch.from_numpy(rng.integers(0, 256, (3, *shape)) / 255).to(like)
