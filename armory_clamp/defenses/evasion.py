"""Differentiable costs that keep a patch under the constraints' thresholds."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from armory_clamp.constraints import DCT, HSV, ColorAnomaly, Constraint, Texture
from armory_clamp.constraints.dct import high_cosines
from armory_clamp.constraints.pipeline import clamp
from armory_clamp.defenses.view import to_levels

_SAFE = 0.8  # the share of a threshold to stay under


def over_thresholds(constraints: Sequence[Constraint], region: Tensor) -> Tensor:
    """Zero for a 1x3xHxW picture in 0-1 that no constraint comes near to flagging."""
    costs = [_COSTS[type(c)](c, region) for c in constraints if type(c) in _COSTS]  # type: ignore[operator]
    return sum(costs, 0 * region.sum())


def dct_energy(region: Tensor, window: int) -> Tensor:
    """`DCT.energy` for every whole window."""
    cosines = region.new_tensor(high_cosines(window))
    down = functional.conv2d(region[0, :, None] * 255, cosines[:, None, :, None])
    both = functional.conv2d(down.flatten(0, 1)[:, None], cosines[:, None, None, :])
    return both.abs().sum(dim=(0, 1))


def _dct(constraint: DCT, region: Tensor) -> Tensor:
    """It flags a rectangle by its mean, so each square of the smallest such area must pass."""
    if min(region.shape[2:]) < constraint.window:
        return 0 * region.sum()
    energy = dct_energy(region, constraint.window)[None]
    side = max(1, min(int(constraint.min_area**0.5), *energy.shape[1:]))
    means = functional.avg_pool2d(energy, side, max(1, side // 8))
    return (means / max(constraint.min_energy, 1) - _SAFE).relu().mean()


def _texture(constraint: Texture, region: Tensor) -> Tensor:
    square = DCT(min_energy=constraint.min_energy, min_area=constraint.width**2)
    return _dct(square, region)


def _hsv(constraint: HSV, region: Tensor) -> Tensor:
    """Saturation costs only in windows that have nearly enough hues."""
    nearly = {"min_saturation": 0, "min_hues": max(1, constraint.min_hues - 2)}
    many_hues = torch.from_numpy(constraint.model_copy(update=nearly).flag(to_levels(region), None))
    high, low = region.amax(dim=1), region.amin(dim=1)
    saturation = (high - low) / high.clamp(min=0.05) * 255
    means = functional.avg_pool2d(saturation, constraint.window, 1, constraint.window // 2)[0]
    return ((means / max(constraint.min_saturation, 1) - _SAFE).relu() * many_hues.to(means)).mean()


def _color(constraint: ColorAnomaly, region: Tensor) -> Tensor:
    allowed, _ = clamp([constraint], to_levels(region), None)
    return (region[0].permute(1, 2, 0) - region.new_tensor(allowed) / 255).square().sum(2).mean()


_COSTS = {DCT: _dct, Texture: _texture, HSV: _hsv, ColorAnomaly: _color}
