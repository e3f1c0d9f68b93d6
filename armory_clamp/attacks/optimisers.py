"""How a patch's parameters move from one step to the next."""

import copy
import math
from collections.abc import Callable
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from armory_clamp.attacks.parameterisations import Parameterisation
from armory_clamp.attacks.trace import Trace

Schedule = Literal["constant", "cosine"]


class Problem(Protocol):
    """What is optimised: a patch's parameters, for the most damage."""

    trace: Trace
    form: Parameterisation

    def gradient(self, parameters: Tensor) -> Tensor:
        """The direction in which the attack gets stronger."""

    def damage(self, parameters: Tensor) -> float:
        """How much the patch harms the detections, through the true defense."""

    def unnoticed(self, parameters: Tensor) -> Tensor:
        """These parameters or, if they raise an alarm, the last that did not."""


class Optimiser:
    """Sign steps: PGD or, with one step of size 1, FGSM. A subclass overrides `direction`.

    Each run of an attack gets a fresh copy, so it may keep state.
    """

    uses_gradients = True

    def step(
        self, problem: Problem, parameters: Tensor, size: float, rng: np.random.Generator
    ) -> Tensor:
        """The next parameters. `size` is the learning rate, on a scale of 0-1."""
        gradient = problem.form.direction(problem.gradient(parameters))
        return problem.form.project(parameters + size * self.direction(gradient))

    def direction(self, gradient: Tensor) -> Tensor:
        """The step to take along `gradient`, with values of about 1."""
        return gradient.sign()


class Momentum(Optimiser):
    """Sign steps along a running sum of gradients of unit size."""

    velocity: Tensor | float = 0.0

    def direction(self, gradient: Tensor) -> Tensor:
        self.velocity = velocity = 0.9 * self.velocity + unit(gradient)
        return velocity.sign()


class Adam(Optimiser):
    """Adam on gradients of unit size, with a short memory, since an attack has few steps."""

    mean: Tensor | float = 0.0
    square: Tensor | float = 0.0
    count = 0
    betas = 0.7, 0.95

    def direction(self, gradient: Tensor) -> Tensor:
        gradient, (first, second), self.count = unit(gradient), self.betas, self.count + 1
        self.mean = mean = first * self.mean + (1 - first) * gradient
        self.square = square = second * self.square + (1 - second) * gradient**2
        spread = (square / (1 - second**self.count)).sqrt()
        return mean / (1 - first**self.count) / (spread + 1e-8)


class RandomSearch(Optimiser):
    """Without gradients: paint a random rectangle, and keep it unless it does less damage."""

    uses_gradients = False
    best: float | None = None

    def step(
        self, problem: Problem, parameters: Tensor, size: float, rng: np.random.Generator
    ) -> Tensor:
        if self.best is None:
            self.best = problem.damage(parameters)
        candidate = self.varied(problem, parameters, size, rng)
        if (damage := problem.damage(candidate)) < self.best:
            return parameters
        self.best = damage
        return candidate

    def varied(
        self, problem: Problem, parameters: Tensor, size: float, rng: np.random.Generator
    ) -> Tensor:
        """The parameters to try next."""
        candidate, sides = parameters.clone(), np.array(parameters.shape[1:])
        height, width = np.ceil(sides * rng.uniform(0.05, 1, 2) * size).astype(int)
        top, left = rng.integers(0, sides - (height, width) + 1)
        colour = parameters.new_tensor(rng.integers(0, 2, (len(parameters), 1, 1)))
        candidate[:, top : top + height, left : left + width] = colour
        return problem.form.project(candidate)


class TorchOptimiser(Optimiser):
    """One of `torch.optim`, from its class or a function that builds it from a parameter list."""

    def __init__(self, build: Callable[[list[Tensor]], torch.optim.Optimizer]) -> None:
        self.build = build
        self.inner: torch.optim.Optimizer | None = None

    def direction(self, gradient: Tensor) -> Tensor:
        self.inner = self.inner or self.build([torch.zeros_like(gradient, requires_grad=True)])
        (group,) = self.inner.param_groups
        (change,), group["lr"] = group["params"], 1.0
        change.data.zero_()
        change.grad = -unit(gradient)
        self.inner.step()
        return change.detach().clone()


OPTIMISERS: dict[str, type[Optimiser]] = {
    "sign": Optimiser,
    "momentum": Momentum,
    "adam": Adam,
    "search": RandomSearch,
}


def fresh_optimiser(given: Any) -> Optimiser:
    """From a name in `OPTIMISERS`, an `Optimiser` or its class, or one of `torch.optim`'s."""
    given = OPTIMISERS[given] if isinstance(given, str) else given
    if isinstance(given, type) and issubclass(given, Optimiser):
        return given()
    return copy.deepcopy(given) if isinstance(given, Optimiser) else TorchOptimiser(given)


def step_size(peak: float, schedule: Schedule, progress: float) -> float:
    """The learning rate after the share `progress` of the steps."""
    if schedule == "constant":
        return peak
    return peak * (0.55 + 0.45 * math.cos(math.pi * progress))  # to a tenth, so it still moves


def unit(gradient: Tensor) -> Tensor:
    """`gradient`, scaled to a mean absolute value of 1. Zero stays zero."""
    return gradient / gradient.abs().mean().clamp(min=torch.finfo(gradient.dtype).tiny)
