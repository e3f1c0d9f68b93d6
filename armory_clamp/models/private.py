"""A private view of a user's estimator, to attack without touching the original."""

import copy

import numpy as np
import torch
from art.estimators.estimator import BaseEstimator
from torch import Tensor, nn
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler

from armory_clamp.models.dense import without_preprocessing


class SeededSampler:
    """torchvision's sampler of anchors and boxes, but with a generator of its own."""

    def __init__(self, original: BalancedPositiveNegativeSampler, rng: np.random.Generator) -> None:
        self.count, self.rng = original.batch_size_per_image, rng
        self.positives = int(self.count * original.positive_fraction)

    def __call__(self, batch: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        masks: tuple[list[Tensor], list[Tensor]] = [], []
        for labels in batch:
            for kind, drawn in zip(masks, self.draw(*self.pools(labels)), strict=True):
                kind.append(torch.zeros_like(labels, dtype=torch.uint8).index_fill_(0, drawn, 1))
        return masks

    def pools(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        return (labels >= 1).nonzero().ravel(), (labels == 0).nonzero().ravel()

    def draw(self, positive: Tensor, negative: Tensor) -> tuple[Tensor, Tensor]:
        positive = self._some(positive, self.positives)
        return positive, self._some(negative, self.count - len(positive))

    def _some(self, pool: Tensor, count: int) -> Tensor:
        if len(pool) <= count:
            return pool
        return pool[torch.from_numpy(self.rng.choice(len(pool), count, replace=False))]


def bare_private_copy(estimator: BaseEstimator, rng: np.random.Generator) -> BaseEstimator:
    """`estimator` without its preprocessing, and with frozen modules of its own.

    The weights' memory is shared. ART leaves a model in training mode with gradients on every
    weight; here that happens to the copy, and the weight gradients are never computed.
    """
    bare = without_preprocessing(estimator)
    if isinstance(estimator.model, nn.Module):
        frozen = {id(p): nn.Parameter(p.detach(), False) for p in estimator.model.parameters()}
        bare._model = copy.deepcopy(estimator.model, frozen)
        for module in bare.model.modules():
            if type(getattr(module, "fg_bg_sampler", None)) is BalancedPositiveNegativeSampler:
                module.fg_bg_sampler = SeededSampler(module.fg_bg_sampler, rng)
    return bare
