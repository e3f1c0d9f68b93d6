"""Adversarial training against an attacker who puts up a board, or moves depth within a patch."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_iou

from armory_clamp._support.devices import fast_precision
from armory_clamp.datasets.rendered.carving import figure
from armory_clamp.datasets.rendered.crops import Crop, Crops
from armory_clamp.datasets.rendered.stock import Stock
from armory_clamp.depth import Depth, log_to_metres
from armory_clamp.models.depth.features import features
from armory_clamp.models.depth.network import DepthNetwork

SHAPE = (160, 192)
_BATCH, _POOL = 8, 48
# An attack goes on over several visits, so each visit is cheap and the last ones are strong.
_STEPS, _VISITS = 2, 4
_STARTS = 4  # of each attack, of which the most misleading goes on
_ON_A_BOARD, _BOARD_ALONE, _CARVED = 0.4, 0.4, 0.75


@dataclass(eq=False)
class _Attack:
    """`shares` (0-1) say how far each pixel is from `nearest` to `nearest + span`, in levels."""

    crop: Crop
    square: np.ndarray
    nearest: np.ndarray
    span: np.ndarray
    shares: np.ndarray
    momentum: np.ndarray
    step: float
    grain: int
    hides: bool
    spread: float  # the higher, the more false boxes share the effort
    visits: int = 0

    def levels(self) -> np.ndarray:
        return self.nearest + np.rint(self.span * self.shares)


class Adversary:
    """Gives batches of crops in which a square of depth is moved to mislead `network`."""

    def __init__(self, network: DepthNetwork, crops: Crops, rng: Generator) -> None:
        self.network, self.crops, self.rng = network.eval(), crops, rng
        self._stock = Stock.make(rng, count=60)
        self._pool = [self._fresh() for _ in range(_POOL)]

    def batch(self) -> list[Crop]:
        chosen = self.rng.choice(_POOL, _BATCH, replace=False).tolist()
        attacks = [self._pool[at] for at in chosen]
        self.network.eval()
        for _ in range(_STEPS):
            self._step(attacks)
        for at, attack in zip(chosen, attacks, strict=True):
            attack.visits += 1
            if attack.visits == _VISITS or not attack.span.any():
                self._pool[at] = self._fresh()
        self.network.train()
        return [replace(attack.crop, levels=attack.levels()) for attack in attacks]

    @torch.no_grad()
    def _fresh(self) -> _Attack:
        rng, crop = self.rng, self.crops(SHAPE, self.rng)
        on_a_board, hides = (rng.random(2) < (_ON_A_BOARD, 0.3)).tolist()
        bound = 0 if on_a_board and rng.random() < _BOARD_ALONE else rng.choice([1, 1, 1, 3])
        starts = [self._start(crop, on_a_board, bound, hides) for _ in range(_STARTS)]
        return starts[int(self._gains(starts)[1].argmax())]

    def _start(self, crop: Crop, on_a_board: bool, bound: float, hides: bool) -> _Attack:
        rng, metres = self.rng, log_to_metres(crop.levels)
        side = rng.integers(70, 125)
        corners = rng.integers(0, np.subtract(SHAPE, side), (1 if on_a_board else 3, 2)).tolist()
        # A metre is less than a level in the distance, so only what is near is worth attacking.
        top, left = max(corners, key=lambda c: (metres[c[0] :, c[1] :][:side, :side] < 45).mean())
        inside = np.zeros(SHAPE, bool)
        inside[top : top + side, left : left + side] = True
        for x1, y1, x2, y2 in (
            crop.objects.boxes.astype(int) if on_a_board or rng.random() < 0.8 else ()
        ):
            inside[y1:y2, x1:x2] = False
        if on_a_board:
            board = rng.uniform(0.7, 0.9) * metres[inside].min(initial=50)
            metres = np.where(inside, np.float32(board), metres)
            crop = replace(
                crop, levels=np.where(inside, _levels(metres).round().clip(1), crop.levels)
            )
        reach = bound * inside
        nearest, farthest = ((metres + sign * reach).clip(0.5) for sign in (-1, 1))
        # Whole levels, and never into the near clip unless it is there already.
        down = np.minimum(crop.levels - _levels(nearest) + 1e-3, crop.levels - 1)
        down, up = (
            np.floor(each).clip(0) * (reach > 0)
            for each in (down, _levels(farthest) - crop.levels + 1e-3)
        )
        span = down + up
        if is_carved := span.any() and rng.random() < _CARVED:
            carved = farthest if rng.random() < 0.6 else metres
            for _ in range(rng.integers(1, 5)):
                focal = rng.uniform(600, 1000)
                carved = np.minimum(
                    carved, figure(self._stock, nearest, inside, crop.ground, focal, rng)
                )
            shares = (_levels(carved) - crop.levels + down) / np.maximum(span, 1)
        else:
            shares = down / np.maximum(span, 1) + rng.normal(0, 0.1, SHAPE)
        return _Attack(
            crop,
            np.array([left, top, left + side, top + side]),
            crop.levels - down,
            span,
            shares.clip(0, 1),
            np.zeros(SHAPE),
            rng.choice([0.05, 0.15, 0.3]) if is_carved else 0.4,
            int(rng.choice([1, 1, 3, 5])),
            hides,
            rng.choice([1, 2.5]),
        )

    def _gains(self, attacks: list[_Attack]) -> tuple[Tensor, Tensor]:
        """The attacked depth, and how much each attack gains by it."""
        device = next(self.network.parameters()).device
        levels = torch.tensor(np.stack([each.levels() for each in attacks]), dtype=torch.float32)
        levels = levels.to(device).requires_grad_()
        with fast_precision(device):
            boxes, logits = self.network(features(levels, [each.crop.ground for each in attacks]))
        return levels, torch.stack(list(map(_gain, attacks, boxes.detach(), logits, strict=True)))

    def _step(self, attacks: list[_Attack]) -> None:
        if not (attacks := [each for each in attacks if each.span.any()]):
            return
        levels, gains = self._gains(attacks)
        gradients = torch.autograd.grad(gains.sum(), levels)[0]
        for attack, gradient in zip(attacks, gradients, strict=True):
            smooth = functional.avg_pool2d(gradient[None], attack.grain, 1, attack.grain // 2)[0]
            ascent = smooth.cpu().numpy() * (attack.span > 0)
            attack.momentum = 0.7 * attack.momentum + ascent / (abs(ascent).mean() + 1e-20)
            size = attack.step / (1 + attack.visits / 2)
            attack.shares = (attack.shares + size * np.sign(attack.momentum)).clip(0, 1)


def _levels(metres: np.ndarray) -> np.ndarray:
    return Depth(metres, "metres").log_levels()


def _gain(attack: _Attack, boxes: Tensor, logits: Tensor) -> Tensor:
    """The strongest false boxes on the square, less the true boxes if it also hides."""
    places = boxes.new_tensor(np.vstack([attack.square, attack.crop.objects.boxes]))
    overlaps = box_iou(boxes, places)
    is_true = (overlaps[:, 1:] > 0.4).any(dim=1)
    false = logits.masked_fill((is_true | (overlaps[:, 0] == 0))[:, None], -60)
    false = (false / attack.spread).logsumexp(dim=(0, 1)) * attack.spread
    return false - attack.hides * functional.softplus(logits[is_true]).sum() / 4
