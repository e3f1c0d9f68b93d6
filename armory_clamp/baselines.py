"""Other people's defenses, to compare with. All act on RGB alone, and pass depth through."""

from typing import Any, Self

import numpy as np
import torch
from art.defences import preprocessor as art
from art.defences.preprocessor.preprocessor import Preprocessor, PreprocessorPyTorch
from torch import Tensor
from torch.nn import functional

from armory_clamp._support.errors import InputError
from armory_clamp.models.chain import Layout, apply_defense

__all__ = [
    "JPEG",
    "BitDepth",
    "GaussianNoise",
    "LocalGradientSmoothing",
    "MedianSmoothing",
    "OnRGB",
    "Oracle",
    "RandomResizeAndPad",
]

_RANGE = (0.0, 1.0)


class Baseline(PreprocessorPyTorch):
    """`forward` takes NxCxHxW, as estimators pass it, and a call takes NxHxWxC. Both are in 0-1."""

    def __init__(self) -> None:
        super().__init__(is_fitted=True, apply_fit=False, apply_predict=True)

    def __call__(self, x: np.ndarray, y: Any = None) -> tuple[np.ndarray, Any]:
        defended, y = self.forward(Layout().tensor(x, torch.empty(0)), y)
        return Layout().array(defended), y

    def forward(self, x: Tensor, y: Any = None) -> tuple[Tensor, Any]:
        rgb, y = self.on_rgb(x[:, :3], y)
        if x.shape[1] == 3:
            return rgb, y
        depth = x[:, 3:]
        if rgb.shape[2:] != x.shape[2:]:
            depth = functional.interpolate(depth, rgb.shape[2:], mode="nearest-exact")
        # Joined with channels last, which is how frames lie in memory.
        joined = torch.cat([part.permute(0, 2, 3, 1) for part in (rgb, depth)], dim=3)
        return joined.permute(0, 3, 1, 2), y

    def on_rgb(self, rgb: Tensor, y: Any) -> tuple[Tensor, Any]:
        raise NotImplementedError


class OnRGB(Baseline):
    """Any ART preprocessor. One in NumPy gets its own `estimate_gradient`: in ART, the identity."""

    def __init__(self, defense: Preprocessor) -> None:
        super().__init__()
        if not defense.apply_predict:
            raise InputError(f"{type(defense).__name__}: needs `apply_predict` to be true")
        self.defense = defense

    def on_rgb(self, rgb: Tensor, y: Any) -> tuple[Tensor, Any]:
        layout = Layout(channels_first=bool(getattr(self.defense, "channels_first", False)))
        return apply_defense(self.defense, rgb, y, layout)


class JPEG(OnRGB):
    def __init__(self, quality: int = 50) -> None:
        super().__init__(art.JpegCompression(_RANGE, quality, channels_first=False))


class BitDepth(OnRGB):
    def __init__(self, bits: int = 4) -> None:
        super().__init__(art.FeatureSqueezing(_RANGE, bits))


class MedianSmoothing(OnRGB):
    def __init__(self, window: int = 3) -> None:
        super().__init__(art.SpatialSmoothing(window, channels_first=False))


class GaussianNoise(OnRGB):
    def __init__(self, sigma: float = 0.03) -> None:
        always = {"augmentation": False, "apply_fit": False, "apply_predict": True}
        super().__init__(art.GaussianAugmentation(sigma, clip_values=_RANGE, **always))


class RandomResizeAndPad(Baseline):
    """Shrinks the frame by up to `most`, to a random place on black (Xie et al., 2018).

    Depth moves with it, and so do the boxes in `y`, from which a study maps detections back.
    """

    def __init__(self, most: float = 0.1) -> None:
        super().__init__()
        if not 0 <= most < 1:
            raise InputError(f"RandomResizeAndPad: most must lie in 0-1, not {most}")
        self.most = most

    def forward(self, x: Tensor, y: Any = None) -> tuple[Tensor, Any]:
        shrink, down, across = torch.rand(3).tolist()
        height, width = (max(1, round(side * (1 - shrink * self.most))) for side in x.shape[2:])
        rows, columns = x.shape[2] - height, x.shape[3] - width
        top, left = round(down * rows), round(across * columns)
        parts = [
            functional.pad(
                functional.interpolate(part, (height, width), mode=mode),
                (left, columns - left, top, rows - top),
                value=border,
            )
            for part, mode, border in ((x[:, :3], "bilinear", 0), (x[:, 3:], "nearest-exact", 1))
            if part.shape[1]
        ]
        scale = x.new_tensor([width / x.shape[3], height / x.shape[2]] * 2)
        shift = x.new_tensor([left, top] * 2)
        moved = y and [
            each | {"boxes": x.new_tensor(each["boxes"].tolist()).view(-1, 4) * scale + shift}
            for each in y
        ]
        return torch.cat(parts, dim=1), moved


class LocalGradientSmoothing(Baseline):
    """Darkens pixels by their image gradient, in blocks where it is high (Naseer et al., 2019).

    Backward, the choice of blocks and the frame's largest gradient count as constants.
    """

    def __init__(
        self, block: int = 15, overlap: int = 5, threshold: float = 0.1, strength: float = 2.3
    ) -> None:
        super().__init__()
        if not 0 <= overlap < block:
            raise InputError("LocalGradientSmoothing: overlap must be less than block")
        self.block, self.overlap, self.threshold, self.strength = (
            block,
            overlap,
            threshold,
            strength,
        )

    def on_rgb(self, rgb: Tensor, y: Any) -> tuple[Tensor, Any]:
        grey = (rgb[:, :1] + rgb[:, 1:2] + rgb[:, 2:]) / 3
        down = functional.pad(grey.diff(dim=2), (0, 0, 0, 1))
        across = functional.pad(grey.diff(dim=3), (0, 1))
        slope = (down**2 + across**2 + 1e-12).sqrt()
        slope = slope / slope.detach().amax(dim=(2, 3), keepdim=True).clamp(min=1e-3)
        stride = self.block - self.overlap
        means = functional.avg_pool2d(slope.detach(), self.block, stride, ceil_mode=True)
        square = rgb.new_ones(1, 1, self.block, self.block)
        chosen = functional.conv_transpose2d((means > self.threshold).to(rgb), square, None, stride)
        chosen = chosen[..., : rgb.shape[2], : rgb.shape[3]] > 0.5
        return rgb * (1 - (self.strength * slope * chosen).clamp(max=1)), y


class Oracle(Baseline):
    """Blacks out the true patch, which a study tells it. No defense can know that."""

    def __init__(self) -> None:
        super().__init__()
        self.footprint: Tensor | None = None

    def knowing(self, footprint: np.ndarray) -> Self:
        self.footprint = torch.from_numpy(footprint)
        return self

    def on_rgb(self, rgb: Tensor, y: Any) -> tuple[Tensor, Any]:
        if self.footprint is None:
            raise InputError("Oracle: works only in a study, which tells it where the patch is")
        return rgb.masked_fill(self.footprint.to(rgb.device), 0), y
