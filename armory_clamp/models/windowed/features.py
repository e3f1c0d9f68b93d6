"""Reading a changed feature map at a few places, without building the whole of it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from armory_clamp.models.windowed.window import Window, whole


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """A clean 1xCxHxW map and its window of change."""

    clean: Tensor
    window: Window | None

    def whole(self) -> Tensor:
        return whole(self.clean, self.window)

    def touches(self, boxes: Tensor) -> Tensor:
        """Which of the Nx4 boxes (x1, y1, x2, y2, in this map's pixels) may read the window."""
        if self.window is None:
            return torch.zeros_like(boxes[:, 0], dtype=torch.bool)
        top, left, bottom, right = self.window.box
        x1, y1, x2, y2 = boxes.T
        # Interpolation reads one pixel further, and a box is stretched to at least one pixel.
        return (x1 <= right) & (y1 <= bottom) & (x2 >= left - 2) & (y2 >= top - 2)

    def neighbourhoods(self, rows: Tensor, columns: Tensor, radius: int) -> tuple[Tensor, Tensor]:
        """NxCxSxS squares around pixels, zero beyond the map, and Nx1xSxS masks of the map."""
        offsets = torch.arange(-radius, radius + 1, device=rows.device)
        y, x = ((centres[:, None] + offsets)[..., None] for centres in (rows, columns))
        height, width = self.clean.shape[2:]
        on_rows, on_columns = ((y >= 0) & (y < height)).float(), ((x >= 0) & (x < width)).float()
        squares = self._weighted_sums(y, on_rows, x, on_columns)
        return squares, (on_rows * on_columns.mT)[:, None]

    def roi_align(self, boxes: Tensor, size: tuple[int, int], samples: int) -> Tensor:
        """torchvision's unaligned `roi_align`, for boxes in this map's pixels."""
        height, width = self.clean.shape[2:]
        rows = _bilinear_taps(boxes[:, 1], boxes[:, 3], size[0], samples, height)
        columns = _bilinear_taps(boxes[:, 0], boxes[:, 2], size[1], samples, width)
        return self._weighted_sums(*rows, *columns)

    def _weighted_sums(self, y: Tensor, y_weights: Tensor, x: Tensor, x_weights: Tensor) -> Tensor:
        """NxCxHxW sums over separable taps, given as NxHxK for rows and NxWxK for columns."""
        weights = y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]
        y, x = y[:, :, None, :, None], x[:, None, :, None, :]
        if self.window is None:
            return _gather(self.clean, y, x, weights)
        top, left, bottom, right = self.window.box
        inside = ((y >= top) & (y < bottom)) & ((x >= left) & (x < right))
        changed = _gather(self.window.values, y - top, x - left, weights * inside)
        return changed + _gather(self.clean, y, x, weights * ~inside)


def _gather(maps: Tensor, y: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    """NxCxHxW sums of the pixels at `y` and `x`, by NxHxWxKxK weights that are mostly zero."""
    channels, height, width = maps.shape[1:]
    taps = weights.flatten(3).flatten(0, 2)
    used = taps.ravel().nonzero().ravel()
    sums = functional.embedding_bag(
        (y * width + x).ravel()[used],
        maps[0].permute(1, 2, 0).reshape(height * width, channels),
        torch.searchsorted(used, torch.arange(0, taps.numel(), taps.shape[1], device=used.device)),
        per_sample_weights=taps.ravel()[used].to(maps.dtype),
        mode="sum",
    )
    return sums.reshape(*weights.shape[:3], channels).permute(0, 3, 1, 2)


def _bilinear_taps(
    start: Tensor, end: Tensor, bins: int, samples: int, length: int
) -> tuple[Tensor, Tensor]:
    """Along one axis: the pixels and weights (N x bins x 2 samples) that average each bin."""
    steps = (torch.arange(bins * samples).to(start) + 0.5) / (bins * samples)
    at = start[:, None] + (end - start).clamp(min=1)[:, None] * steps
    weight = ((at >= -1) & (at <= length)) / samples
    at = at.clamp(0, length - 1)
    low = at.floor()
    pixels = torch.stack([low, low + 1], dim=2).long()
    weights = torch.stack([weight * (1 - (at - low)), weight * (at - low)], dim=2)
    return pixels.reshape(-1, bins, 2 * samples), weights.reshape(-1, bins, 2 * samples)
