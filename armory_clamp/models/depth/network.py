"""A small one-stage network that gives a box and class logits at strides 8 and 16."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from armory_clamp.models.depth.features import CHANNELS

STRIDES = (8, 16)
_USUAL_SIDES = (24, 110)  # of each level's boxes, in pixels
_PRIOR = -6.0  # the logit that training starts from


class _Convolution(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, kernel: int = 3, stride: int = 1, dilation: int = 1
    ) -> None:
        super().__init__()
        padding = dilation * (kernel // 2)
        self.convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, bias=False)
        self.norm: nn.Module = nn.BatchNorm2d(outputs, momentum=0.03)

    def forward(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        x = self.norm(_convolved(x, self.convolution))
        return (x if added is None else x.add_(added)).relu_()


class _Residual(nn.Module):
    def __init__(self, width: int, inner: int, dilation: int = 1) -> None:
        super().__init__()
        self.first = _Convolution(width, inner, dilation=dilation)
        self.second = _Convolution(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x), x)


class DepthNetwork(nn.Module):
    """From `features` to N x cells x 4 boxes in pixels, and N x cells x `count` logits."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.to_8 = nn.Sequential(
            _Convolution(CHANNELS, 32, 1), _Convolution(32, 64, stride=2), _Residual(64, 48)
        )
        self.to_16 = nn.Sequential(_Convolution(64, 96, stride=2), _Residual(96, 96))
        self.to_32 = nn.Sequential(
            _Convolution(96, 128, stride=2), _Residual(128, 128), _Residual(128, 128, 3)
        )
        self.from_32, self.at_16 = _Convolution(128, 96, 1), _Convolution(96, 96)
        self.from_16, self.at_8 = _Convolution(96, 64, 1), _Convolution(64, 48)
        self.necks = nn.ModuleList([_Convolution(48, 64, 1), _Convolution(96, 96, 1)])
        self.heads = nn.ModuleList(nn.Conv2d(width, 4 + count, 1) for width in (64, 96))
        for name, parameter in self.heads.named_parameters():
            parameter.data.mul_(0.1)
            parameter.data[4:] += _PRIOR * name.endswith("bias")

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        fine = self.to_8(x)
        coarse = self.to_16(fine)
        coarse = self.at_16(_merged(coarse, self.from_32(self.to_32(coarse))))
        fine = self.at_8(_merged(fine, self.from_16(coarse)))
        maps = [
            _convolved(neck(each).to(head.weight), head)
            for each, neck, head in zip((fine, coarse), self.necks, self.heads, strict=True)
        ]
        raw = torch.cat([each.permute(0, 2, 3, 1).flatten(1, 2).float() for each in maps], dim=1)
        centres, levels = cells(x)
        sides = raw.new_tensor(_USUAL_SIDES)[levels, None]
        middle, half = (
            centres + raw[..., :2] * sides / 4,
            raw[..., 2:4].clamp(-4, 4).exp() * sides / 2,
        )
        return torch.cat([middle - half, middle + half], dim=2), raw[..., 4:]

    @property
    def dtype(self) -> torch.dtype:
        """That of the `features` that it takes."""
        return next(self.parameters()).dtype

    def for_inference(self, dtype: torch.dtype = torch.float32) -> Self:
        """Frozen, with its norms folded in. Its heads stay in float32, or scores would tie."""
        self.eval()
        for layer in self.modules():
            if isinstance(layer, _Convolution) and isinstance(layer.norm, nn.BatchNorm2d):
                layer.convolution = fuse_conv_bn_eval(layer.convolution, layer.norm)
                layer.convolution.to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
                layer.norm = nn.Identity()
        return self.requires_grad_(False)


def cells(x: Tensor) -> tuple[Tensor, Tensor]:
    """For these `features`: each output cell's (x, y) in pixels, and its index into `STRIDES`."""
    grids = []
    for stride in STRIDES:
        rows, columns = (torch.arange(2, 4 * side, stride, device=x.device) for side in x.shape[2:])
        grids.append(torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=2).flatten(0, 1))
    levels = [torch.full_like(grid[:, 0], level) for level, grid in enumerate(grids)]
    return torch.cat(grids).float(), torch.cat(levels)


def _convolved(x: Tensor, layer: Any) -> Tensor:
    """A 1x1 convolution is faster as a matrix product, which also puts the channels last."""
    if layer.kernel_size != (1, 1):
        return layer(x)
    weights = layer.weight.flatten(1).T.expand(len(x), -1, -1)
    mixed = torch.bmm(x.flatten(2).transpose(1, 2), weights)
    mixed = mixed if layer.bias is None else mixed.add_(layer.bias)
    return mixed.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)


def _merged(fine: Tensor, coarse: Tensor) -> Tensor:
    return (
        fine + functional.interpolate(coarse, scale_factor=2)[..., : fine.shape[2], : fine.shape[3]]
    )
