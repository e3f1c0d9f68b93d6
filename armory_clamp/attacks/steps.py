"""How a patch's parameters move from one step to the next."""

import math
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from armory_clamp.attacks.forms import Form

StepName = Literal["sign", "momentum", "adam", "search"]
Schedule = Literal["constant", "cosine"]


class Landscape(Protocol):
    def uphill(self, parameters: Tensor) -> Tensor: ...
    def damage(self, parameters: Tensor) -> float: ...


class Sign:
    """PGD or, with one step of size 1, FGSM. Other rules override `direction`."""

    def __init__(self, form: Form, landscape: Landscape, rng: np.random.Generator) -> None:
        self.form, self.landscape, self.rng = form, landscape, rng

    def __call__(self, parameters: Tensor, size: float) -> Tensor:
        gradient = self.form.direction(self.landscape.uphill(parameters))
        return self.form.project(parameters + size * self.direction(gradient))

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()


class Momentum(Sign):
    velocity: Tensor | float = 0.0

    def direction(self, gradient: Tensor) -> Tensor:
        self.velocity = velocity = 0.9 * self.velocity + _unit(gradient)
        return velocity.sign()


class Adam(Sign):
    """On gradients of unit size, and with a short memory, since an attack has few steps."""

    mean: Tensor | float = 0.0
    square: Tensor | float = 0.0
    count = 0
    betas = 0.7, 0.95

    def direction(self, gradient: Tensor) -> Tensor:
        gradient, (first, second), self.count = _unit(gradient), self.betas, self.count + 1
        self.mean = mean = first * self.mean + (1 - first) * gradient
        self.square = square = second * self.square + (1 - second) * gradient**2
        spread = (square / (1 - second**self.count)).sqrt()
        return mean / (1 - first**self.count) / (spread + 1e-8)


class Search(Sign):
    """Without gradients: paint a random rectangle, and keep it unless it does less damage."""

    best: float | None = None

    def __call__(self, parameters: Tensor, size: float) -> Tensor:
        if self.best is None:
            self.best = self.landscape.damage(parameters)
        candidate, sides = parameters.clone(), np.array(parameters.shape[1:])
        height, width = np.ceil(sides * self.rng.uniform(0.05, 1, 2) * min(1, size)).astype(int)
        top, left = self.rng.integers(0, sides - (height, width) + 1)
        colour = parameters.new_tensor(self.rng.integers(0, 2, (len(parameters), 1, 1)))
        candidate[:, top : top + height, left : left + width] = colour
        candidate = self.form.project(candidate)
        if (damage := self.landscape.damage(candidate)) < self.best:
            return parameters
        self.best = damage
        return candidate


STEPS = {"sign": Sign, "momentum": Momentum, "adam": Adam, "search": Search}


def step_size(peak: float, schedule: Schedule, progress: float) -> float:
    if schedule == "constant":
        return peak
    return peak * (0.55 + 0.45 * math.cos(math.pi * progress))  # to a tenth, so it still moves


def _unit(gradient: Tensor) -> Tensor:
    return gradient / gradient.abs().mean().clamp(min=torch.finfo(gradient.dtype).tiny)
