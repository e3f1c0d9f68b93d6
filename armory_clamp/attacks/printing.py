"""Differentiable costs that keep a patch fit to print."""

from torch import Tensor

_INK, _PAPER, _MAX_CHROMA = 0.08, 0.92, 0.6


def total_variation(patch: Tensor) -> Tensor:
    """The mean step between neighbouring pixels of a 3xhxw patch."""
    return patch.diff(dim=-1).abs().mean() + patch.diff(dim=-2).abs().mean()


def unprintable(patch: Tensor) -> Tensor:
    """How far a 3xhxw patch lies outside a plain model of a printer's gamut."""
    high, low = patch.amax(dim=0), patch.amin(dim=0)
    return ((high - _PAPER).relu() + (_INK - low).relu() + (high - low - _MAX_CHROMA).relu()).mean()
