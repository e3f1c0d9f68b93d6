"""What a patch may look like: how it starts, which way it may move, and what it is held to."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from armory_clamp.attacks.renderer import Renderer
from armory_clamp.constraints import HSV, ColorAnomaly, Constraint
from armory_clamp.constraints.pipeline import clamp_in_place


class Form:
    """Any 3xhxw picture in 0-1. Other forms restrict this one."""

    def start(self, noise: Tensor) -> Tensor:
        return self.project(noise)

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient

    def project(self, patch: Tensor) -> Tensor:
        return patch.clamp(0, 1)


class WhiteCross(Form):
    """A fixed white cross, and around it either colour or grey."""

    def __init__(self, cross: Tensor, grey: bool) -> None:
        self.cross, self.grey = cross, grey

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sum(dim=0).expand_as(gradient) if self.grey else gradient

    def project(self, patch: Tensor) -> Tensor:
        patch = patch[0].expand_as(patch) if self.grey else patch
        return torch.where(self.cross, 1.0, patch.clamp(0, 1))


class Clamped(Form):
    """A cross of one learnt colour, and only colours that the colour constraints let through."""

    def __init__(self, cross: Tensor, constraints: Sequence[Constraint]) -> None:
        self.cross = cross
        self.saturation_limits = [c for c in constraints if isinstance(c, HSV)]
        self.palettes = [c for c in constraints if isinstance(c, ColorAnomaly)]

    def start(self, noise: Tensor) -> Tensor:
        return self.project(torch.where(self.cross, 128 / 255, noise))

    def direction(self, gradient: Tensor) -> Tensor:
        return torch.where(self.cross, gradient[:, self.cross].sum(dim=1)[:, None, None], gradient)

    def project(self, patch: Tensor) -> Tensor:
        patch = patch.clamp(0, 1)
        levels = (patch * 255).round().byte()
        rgb = levels.permute(1, 2, 0).cpu().numpy().copy()
        for limit in self.saturation_limits:
            rgb = limit.desaturate(rgb.reshape(-1, 3)).reshape(rgb.shape)
        clamp_in_place(self.palettes, rgb, None)
        allowed = torch.from_numpy(rgb).permute(2, 0, 1).to(patch.device)
        # Levels that pass keep their fractions, or steps under half a level would be lost.
        return torch.where(allowed == levels, patch, allowed / 255)


def centre_cross(renderer: Renderer, width: int) -> Tensor:
    """The hxw mask of a cross through the patch's middle, `width` pixels wide in the frame.

    The width is the side of the upright square that fits in an arm, however the arm slants,
    since the defense's windows are upright.
    """
    height, length = renderer.shape
    points = np.stack(np.meshgrid(np.linspace(-1, 1, length), np.linspace(-1, 1, height)), axis=-1)
    landed = renderer.in_frame(points)
    cross = np.zeros(renderer.shape, bool)
    for start, end in renderer.in_frame(np.array([[[0, -1], [0, 1]], [[-1, 0], [1, 0]]])):
        normal = np.array([start[1] - end[1], end[0] - start[0]])
        offset = ((landed - start) @ normal / abs(normal).sum()).round(3)
        cross |= (offset >= -width / 2) & (offset < width / 2)
    return torch.from_numpy(cross).to(renderer.frame.device)
