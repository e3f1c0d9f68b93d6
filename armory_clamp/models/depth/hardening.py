"""Adversarial training against an attacker who moves depth within a patch."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_iou

from armory_clamp.datasets.rendered.crops import Crop, Crops
from armory_clamp.depth import Depth, log_to_metres
from armory_clamp.models.depth.features import features
from armory_clamp.models.depth.network import DepthNetwork

SHAPE = (160, 192)
_BATCH, _POOL = 8, 48
# An attack goes on over several visits, so each visit is cheap and the last ones are strong.
_STEPS, _VISITS = 3, 6


@dataclass(eq=False)
class _Attack:
    """`shares` (0-1) say how far each pixel is from `nearest` to `nearest + span`, in levels."""

    crop: Crop
    nearest: np.ndarray
    span: np.ndarray
    shares: np.ndarray
    momentum: np.ndarray
    grain: int
    hides: bool
    spread: float  # the higher, the more false boxes share the effort
    visits: int = 0

    def levels(self) -> np.ndarray:
        return self.nearest + np.rint(self.span * self.shares)


class Adversary:
    """Gives batches of crops in which a square of depth is moved to mislead `network`."""

    def __init__(self, network: DepthNetwork, crops: Crops, rng: Generator) -> None:
        self.network, self.crops, self.rng = network, crops, rng
        self._pool = [self._fresh() for _ in range(_POOL)]

    def batch(self) -> list[Crop]:
        chosen = self.rng.choice(_POOL, _BATCH, replace=False).tolist()
        attacks = [self._pool[at] for at in chosen]
        self.network.eval()
        for _ in range(_STEPS):
            self._step(attacks)
        self.network.train()
        for at, attack in zip(chosen, attacks, strict=True):
            attack.visits += 1
            if attack.visits == _VISITS:
                self._pool[at] = self._fresh()
        return [replace(attack.crop, levels=attack.levels()) for attack in attacks]

    def _fresh(self) -> _Attack:
        rng, crop = self.rng, self.crops(SHAPE, self.rng)
        side, metres = rng.integers(70, 125), log_to_metres(crop.levels)
        corners = rng.integers(0, np.subtract(SHAPE, side), (3, 2)).tolist()
        # A metre is less than a level in the distance, so only what is near is worth attacking.
        top, left = max(corners, key=lambda c: (metres[c[0] :, c[1] :][:side, :side] < 45).mean())
        inside = np.zeros(SHAPE, bool)
        inside[top : top + side, left : left + side] = True
        hides = bool(rng.random() < 0.3)
        for x1, y1, x2, y2 in crop.objects.boxes.astype(int) if rng.random() < 0.8 else ():
            inside[y1:y2, x1:x2] = False
        bound = rng.choice([1, 1, 1, 3]) * inside
        nearest, farthest = (
            Depth((metres + sign * bound).clip(0.5), "metres").log_levels() for sign in (-1, 1)
        )
        # Whole levels, and never into the near clip unless it is there already.
        down = np.floor(np.minimum(crop.levels - nearest + 1e-3, np.maximum(crop.levels - 1, 0)))
        span = down + np.floor(farthest - crop.levels + 1e-3)
        shares = down / np.maximum(span, 1) + rng.normal(0, 0.1, SHAPE)
        grain = int(rng.choice([1, 1, 3, 5]))
        return _Attack(
            crop,
            crop.levels - down,
            span,
            shares.clip(0, 1),
            np.zeros(SHAPE),
            grain,
            hides,
            rng.choice([1, 2.5]),
        )

    def _step(self, attacks: list[_Attack]) -> None:
        device = next(self.network.parameters()).device
        levels = torch.tensor(np.stack([each.levels() for each in attacks]), dtype=torch.float32)
        levels = levels.to(device).requires_grad_()
        with torch.autocast(device.type, torch.bfloat16):
            boxes, logits = self.network(features(levels, [each.crop.ground for each in attacks]))
        gain = torch.stack(list(map(_gain, attacks, boxes.detach(), logits))).sum()
        for attack, gradient in zip(attacks, torch.autograd.grad(gain, levels)[0], strict=True):
            smooth = functional.avg_pool2d(gradient[None], attack.grain, 1, attack.grain // 2)[0]
            ascent = smooth.cpu().numpy() * (attack.span > 0)
            attack.momentum = 0.7 * attack.momentum + ascent / (abs(ascent).mean() + 1e-20)
            size = 0.3 / (1 + attack.visits / 2)
            attack.shares = (attack.shares + size * np.sign(attack.momentum)).clip(0, 1)


def _gain(attack: _Attack, boxes: Tensor, logits: Tensor) -> Tensor:
    """The strongest false boxes on the square, less the true boxes if it also hides."""
    rows, columns = (boxes.new_tensor(each) for each in np.nonzero(attack.span))
    if not len(rows):
        return logits.sum() * 0
    square = torch.stack([columns.min(), rows.min(), columns.max(), rows.max()])
    truths = boxes.new_tensor(attack.crop.objects.boxes)
    overlaps = box_iou(boxes, torch.cat([square[None], truths]))
    is_true = (overlaps[:, 1:] > 0.4).any(dim=1)
    false = logits.masked_fill((is_true | (overlaps[:, 0] == 0))[:, None], -60)
    false = (false / attack.spread).logsumexp(dim=(0, 1)) * attack.spread
    return false - attack.hides * functional.softplus(logits[is_true]).sum() / 4
