"""Other people's defenses, to compare with. All act on RGB alone, and pass depth through."""

from typing import Any

import torch
from art.defences.preprocessor.preprocessor import Preprocessor, PreprocessorPyTorch
from torch import Tensor
from torch.nn import functional

from armory_clamp.errors import InputError
from armory_clamp.models.chain import Layout, apply_defense

__all__ = ["OnRGB"]


class OnRGB(PreprocessorPyTorch):
    """Any ART preprocessor, given only the first three of a frame's channels, in 0-1."""

    def __init__(self, defense: Preprocessor) -> None:
        super().__init__(is_fitted=True, apply_fit=False, apply_predict=True)
        if not defense.apply_predict:
            raise InputError(f"{type(defense).__name__}: needs `apply_predict` to be true")
        self.defense = defense

    def __call__(self, x: Any, y: Any = None) -> tuple[Any, Any]:
        """Defend an NxHxWxC batch."""
        defended, y = self.forward(Layout().tensor(x, torch.empty(0)), y)
        return Layout().array(defended), y

    def forward(self, x: Tensor, y: Any = None) -> tuple[Tensor, Any]:
        layout = Layout(channels_first=bool(getattr(self.defense, "channels_first", False)))
        rgb, y = apply_defense(self.defense, x[:, :3], y, layout)
        if x.shape[1] == 3:
            return rgb, y
        depth = x[:, 3:]
        if rgb.shape[2:] != x.shape[2:]:
            depth = functional.interpolate(depth, rgb.shape[2:], mode="nearest-exact")
        return torch.cat([rgb, depth], dim=1), y
