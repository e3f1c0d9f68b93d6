"""Training a segmenter on crops with patches in them, which also try to slip past it."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from armory_clamp._support.devices import chosen_device, fast_precision
from armory_clamp.models.mask.inference import picture_logits
from armory_clamp.models.mask.network import Segmenter
from armory_clamp.models.muon import Muon

# The gradient that trains the network also moves the pasted pixels, for a crop's next visit.
VISITS = 6
_TURNS = 4  # batches that take turns, so that a crop's visits are apart
_MOST_CHANGE = 0.7  # of the deviation of a patch's pixels, so that it stays a patch
_MOST_HARMLESS_CHANGE = 0.015
_WORST_SHARE = 0.03  # of a batch's cells: the clean ones whose loss counts again


class _Crops(NamedTuple):
    """Nx3xHxW `pixels`, of which those that were pasted may stray from `start` by `reach`."""

    start: Tensor
    pixels: Tensor
    reach: Tensor
    patch: Tensor
    is_coarse: Tensor


class SegmenterTraining:
    """Trains `network` for `steps` in all."""

    def __init__(self, network: Segmenter, steps: int, learning_rate: float) -> None:
        self.device = chosen_device("gpu")
        self.network = network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._optimiser = Muon(network, steps, learning_rate)
        self._batches: deque[_Crops] = deque()

    def step(self, fresh: np.ndarray) -> float:
        """Take one, and give its loss. `fresh` is a batch of `PastedCrops`, to join older ones."""
        batch = _prepared(torch.from_numpy(fresh).to(self.device))
        if len(self._batches) == _TURNS:
            pairs = zip(batch, self._batches.popleft(), strict=True)
            batch = _Crops(
                *(torch.cat([new, old[: (VISITS - 1) * len(new)]]) for new, old in pairs)
            )
        x = batch.pixels.detach().requires_grad_()
        with fast_precision(self.device):
            logits = self.network.train()(x)
        targets = functional.avg_pool2d(batch.patch, self.network.cell)[:, 0]
        losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        losses = losses * (2 * targets - 1).abs()  # a patch's very rim may go either way
        # One stray cell raises a false alarm, so the mean alone would be too forgiving.
        worst = (losses * (targets == 0)).ravel().topk(int(_WORST_SHARE * losses.numel())).values
        loss = losses.mean() + 0.05 * worst.mean()
        self._optimiser.descend(loss)
        assert x.grad is not None
        ascent = torch.where(batch.is_coarse, functional.avg_pool2d(x.grad, 3, 1, 1), x.grad)
        moved = batch.pixels + ascent.sign_() * batch.reach / 2.5
        moved = moved.clamp_(batch.start - batch.reach, batch.start + batch.reach)
        self._batches.append(batch._replace(pixels=moved.clamp_(0, 1)))
        return loss.item()


def _prepared(crops: Tensor) -> _Crops:
    pixels, patch, harmless = (crops.permute(0, 3, 1, 2) / 255).split([3, 1, 1], dim=1)
    weights = patch / patch.sum(dim=(2, 3), keepdim=True).clamp(min=1)
    mean = (pixels * weights).sum(dim=(2, 3), keepdim=True)
    deviation = ((pixels - mean).square() * weights).sum(dim=(2, 3), keepdim=True).sqrt()
    bold, faint, coarse = torch.rand(3, len(crops), 1, 1, 1).to(pixels)
    reach = patch * deviation.mean(dim=1, keepdim=True) * bold * _MOST_CHANGE
    # Harmless things change too, or the change itself would give a patch away.
    reach = reach + harmless * faint * _MOST_HARMLESS_CHANGE
    return _Crops(pixels, pixels, reach, patch, coarse < 1 / 3)


@torch.no_grad()
def set_threshold(
    network: Segmenter, held_out: Sequence[Sequence[np.ndarray]], share: float
) -> None:
    """Lower its logits until at most `share` of each group of clean HxWx3 pictures is over 0."""
    network.eval().cpu()
    excess = 0.0
    for group in filter(len, held_out):
        logits = [picture_logits(network, rgb) for rgb in group]
        excess = max(excess, np.quantile(np.concatenate([a.ravel() for a in logits]), 1 - share))
    assert network.head.bias is not None
    network.head.bias -= float(excess)
