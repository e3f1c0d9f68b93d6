"""torchvision's R-CNNs in training mode, with repeatable samples of anchors and proposals."""

import numpy as np
import torch
from torch import Tensor
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

from armory_clamp._support.devices import private_copy


def in_training(model: GeneralizedRCNN, rng: np.random.Generator | None) -> GeneralizedRCNN:
    """A copy that returns its losses, with batch norm and dropout still off.

    It samples from `rng` or, without one, from torch's global generator.
    """
    twin = private_copy(model)
    twin.training = True
    for stage in (twin.rpn, twin.roi_heads):
        stage.training = True
        if rng and type(getattr(stage, "fg_bg_sampler", None)) is BalancedPositiveNegativeSampler:
            stage.fg_bg_sampler = SeededSampler(stage.fg_bg_sampler, rng)
    return twin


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
