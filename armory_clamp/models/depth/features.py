"""What the depth network is shown: local relief, distance, and height above the ground."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from armory_clamp.depth import FAR_METRES, LEVELS_PER_E_FOLD
from armory_clamp.ground import Ground

BLOCK = 4  # pixels to a side of each cell
CHANNELS = 3 * BLOCK**2 + 8
_STREET_SLOPE = 1 / 1600  # of inverse depth per row, for a usual focal length and camera height


def features(
    levels: Tensor, grounds: Sequence[Ground | None], dtype: torch.dtype | None = None
) -> Tensor:
    """NxHxW log depth (0-255) as N x CHANNELS x H/4 x W/4."""
    rows, columns = (-side % BLOCK for side in levels.shape[1:])
    padded = functional.pad(levels[:, None], (0, columns + BLOCK, 0, rows + BLOCK), "replicate")
    # A plane for each row and column within a block, so that all that follows is on whole planes.
    planes = functional.pixel_unshuffle(padded, BLOCK).unflatten(1, (BLOCK, BLOCK))
    own = planes[..., :-1, :-1].flatten(1, 2).contiguous()
    right = torch.cat([planes[:, :, 1:, :-1, :-1], planes[:, :, :1, :-1, 1:]], dim=2).flatten(1, 2)
    below = torch.cat([planes[:, 1:, :, :-1, :-1], planes[:, :1, :, 1:, :-1]], dim=1).flatten(1, 2)
    front = own.amin(dim=1, keepdim=True)
    # Measured from the nearest thing around, a silhouette looks alike on any background.
    nearest = -functional.max_pool2d(-front, 3, 1, 1)
    steps = [right.sub_(own), below.sub_(own), (own - nearest).mul_(1 / 3)]
    coarse = torch.cat([*_distance(front, nearest), *_height(front, grounds)], dim=1)
    return torch.cat([*(_squashed(each.to(dtype)) for each in steps), coarse.to(dtype)], dim=1)


def _squashed(steps: Tensor) -> Tensor:
    """A step of one level stays visible beside one of a hundred."""
    return steps / steps.abs().add_(1.5)


def _distance(front: Tensor, nearest: Tensor) -> list[Tensor]:
    return [(front - 90) / 50, (nearest - 90) / 50, (front <= 1).float(), (front >= 255).float()]


def _height(front: Tensor, grounds: Sequence[Ground | None]) -> list[Tensor]:
    """In camera heights, on two scales; then how steeply the ground is seen, and whether it is."""
    planes = front.new_tensor([[*(each or (0, 0, 0)), bool(each)] for each in grounds])
    across, down, offset, is_found = planes.T[:, :, None, None, None]
    rows, columns = (
        (torch.arange(side, device=front.device) + 0.5) * BLOCK for side in front.shape[2:]
    )
    metres = FAR_METRES * ((front - 255) / LEVELS_PER_E_FOLD).exp()
    height = (1 - metres * (across * columns + (down * rows[:, None] + offset))) * is_found
    slope = _squashed(2 * down / _STREET_SLOPE).expand_as(front)
    return [2 * _squashed(height), _squashed(30 * height), 2 * slope, is_found.expand_as(front)]
