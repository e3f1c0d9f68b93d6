"""3x3 convolution by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.

The matrices interpolate at 0, 1, -1, 2, -2 and infinity. On a GPU, cuDNN chooses its own method.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from armory_clamp.models.windowed.kernel import Kernel
from armory_clamp.models.windowed.window import Box, read

_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_WEIGHT_24THS = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]

_MIN_CHANNELS = 128  # with fewer, the transforms cost what the products save
_MIN_PIXELS = 300  # with fewer, reading the four times larger weights does
_TILES_AT_ONCE = 200  # so that the intermediates stay in the cache


class Winograd:
    """An unpadded convolution with fixed weights, for 1xCxHxW maps with channels last."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias
        self._input, self._output, mix = (
            torch.kron(*[weight.new_tensor(rows)] * 2) for rows in (_INPUT, _OUTPUT, _WEIGHT_24THS)
        )
        taps = weight.permute(2, 3, 1, 0).reshape(9, -1)
        self._products = ((mix / 24**2) @ taps).view(36, weight.shape[1], -1)

    @staticmethod
    def suits(x: Tensor, weight: Tensor, kernel: Kernel, groups: int) -> bool:
        return (
            x.device.type == "cpu"
            and not torch.is_autocast_enabled("cpu")  # its transforms magnify rounding
            and (kernel.size, kernel.stride, kernel.dilation, groups) == ((3, 3), (1, 1), (1, 1), 1)
            and min(weight.shape[:2]) >= _MIN_CHANNELS
            and x[0, 0].numel() >= _MIN_PIXELS
        )

    def __call__(self, x: Tensor) -> Tensor:
        return _Differentiable.apply(x, self)

    @cached_property
    def adjoint(self) -> Winograd:
        return Winograd(self.weight.flip(2, 3).transpose(0, 1), None)

    def convolve(self, x: Tensor, padding: int) -> Tensor:
        height, width = (length + 2 * padding - 2 for length in x.shape[2:])
        rows, columns, channels = -(-height // 4), -(-width // 4), len(self.weight)
        result = x.new_empty(rows, 4, columns, 4, channels)
        bias = x.new_zeros(()) if self.bias is None else self.bias
        step = max(1, _TILES_AT_ONCE // columns)
        for row in range(0, rows, step):
            band = Box(4 * row, 0, 4 * min(row + step, rows) + 2, 4 * columns + 2)
            pixels = read(x, None, band.within(Box(padding, padding, 0, 0)))[0].permute(1, 2, 0)
            tiles = pixels.unfold(0, 6, 4).unfold(1, 6, 4).permute(3, 4, 0, 1, 2)
            spectra = self._input @ tiles.reshape(36, -1)
            products = torch.bmm(spectra.view(36, -1, x.shape[1]), self._products)
            blocks = (self._output @ products.view(36, -1)).view(4, 4, -1, columns, channels)
            torch.add(blocks.permute(2, 0, 3, 1, 4), bias, out=result[row : row + step])
        return result.view(1, 4 * rows, 4 * columns, channels)[:, :height, :width].permute(
            0, 3, 1, 2
        )


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, convolution: Winograd) -> Tensor:
        context.convolution = convolution
        return convolution.convolve(x, padding=0)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.convolution.adjoint.convolve(gradients[0], padding=2), None
