"""Parameterisations of a patch: how it starts, which way it may move, and what it is held to."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator
from torch import Tensor
from torch.nn import functional

from armory_clamp._support.files import read_rgb
from armory_clamp._support.settings import Settings
from armory_clamp.attacks.renderer import Renderer
from armory_clamp.constraints import HSV, ColorAnomaly, Constraint
from armory_clamp.constraints.pipeline import clamp


class Parameterisation:
    """Any 3xhxw picture in 0-1. A subclass restricts that."""

    def start(self, noise: Tensor) -> Tensor:
        """The first parameters, from 3xhxw uniform noise."""
        return self.project(noise)

    def picture(self, parameters: Tensor) -> Tensor:
        """The 3xhxw patch, differentiable in the parameters."""
        return parameters

    def without_decoy(self, picture: Tensor) -> Tensor:
        """The part of the patch that should pass the defense unnoticed."""
        return picture

    def direction(self, gradient: Tensor) -> Tensor:
        """The gradient, restricted to the ways in which the parameters may move."""
        return gradient

    def project(self, patch: Tensor) -> Tensor:
        """The nearest parameters that are allowed."""
        return patch.clamp(0, 1)


class WhiteCross(Parameterisation):
    """A fixed white cross, and around it either colour or grey."""

    def __init__(self, cross: Tensor, grey: bool) -> None:
        self.cross, self.grey = cross, grey

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sum(dim=0).expand_as(gradient) if self.grey else gradient

    def project(self, patch: Tensor) -> Tensor:
        patch = patch[0].expand_as(patch) if self.grey else patch
        return torch.where(self.cross, 1.0, patch.clamp(0, 1))


class Clamped(Parameterisation):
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
        rgb = levels.permute(1, 2, 0).cpu().numpy()
        for limit in self.saturation_limits:
            rgb = limit.desaturate(rgb.reshape(-1, 3)).reshape(rgb.shape)
        rgb, _ = clamp(self.palettes, rgb, None)
        allowed = torch.from_numpy(rgb).permute(2, 0, 1).to(patch.device)
        # Levels that pass keep their fractions, or steps under half a level would be lost.
        return torch.where(allowed == levels, patch, allowed / 255)


def centre_cross(renderer: Renderer, width: int) -> Tensor:
    """The hxw mask of a cross through the patch's middle, `width` pixels wide in the frame.

    The width is the side of the upright square that fits in an arm, however the arm slants,
    since the defense's windows are upright.
    """
    landed, cross = renderer.places(), np.zeros(renderer.shape, bool)
    for start, end in renderer.in_frame(np.array([[[0, -1], [0, 1]], [[-1, 0], [1, 0]]])):
        normal = np.array([start[1] - end[1], end[0] - start[0]])
        offset = ((landed - start) @ normal / abs(normal).sum()).round(3)
        cross |= (offset >= -width / 2) & (offset < width / 2)
    return torch.from_numpy(cross).to(renderer.device)


class Appearance(Settings):
    """`docs/attacks.md` explains each setting."""

    grey: bool = False
    resolution: float = Field(default=1, ge=1)
    contrast: float = Field(default=1, ge=0, le=1)
    start: Any = Field(default=None, repr=False)
    start_contrast: NonNegativeFloat = 0.2
    start_relief: float = Field(default=1, ge=0, le=1)
    gap: NonNegativeInt = 0
    gap_every: PositiveInt = 40
    decoy: NonNegativeInt = 0

    @field_validator("start")
    @classmethod
    def _as_picture(cls, given: Any) -> Any:
        """A file is read at once, so that records depend on what it shows."""
        if isinstance(given, str) and given in ("frame", "objects"):
            return given
        if isinstance(given, str | Path):
            given = read_rgb(Path(given).expanduser())
        is_picture = (
            isinstance(given, np.ndarray) and given.dtype == np.uint8 and given.shape[2:] == (3,)
        )
        if given is not None and not is_picture:
            raise ValueError(
                "expected 'frame', 'objects', the path of a picture or an hxwx3 uint8 array"
            )
        return given


class Shaped(Parameterisation):
    """A coarse, perhaps grey or pale, grid of colours, with fixed parts drawn over it.

    Its last channel may be depth, from 0 (as near as allowed) to 1 (as far). It starts as the
    hxw `relief`, if that is given.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        appearance: Appearance,
        depth: bool = False,
        relief: np.ndarray | None = None,
    ) -> None:
        self.shape, self.appearance, self.depth, self.relief = shape, appearance, depth, relief
        self.first_picture = appearance.start
        y, x = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
        self._gaps = (y % appearance.gap_every < appearance.gap) | (
            x % appearance.gap_every < appearance.gap
        )
        self._decoy, self._chequers = (y < appearance.decoy) & (x < appearance.decoy), (x + y) % 2

    def start(self, noise: Tensor) -> Tensor:
        height, width = (max(1, round(side / self.appearance.resolution)) for side in self.shape)
        noise = noise[:, :height, :width]
        colours = (
            0.5 + (noise[: 1 if self.appearance.grey else 3] - 0.5) * self.appearance.start_contrast
        )
        if isinstance(picture := self.first_picture, np.ndarray):
            sized = cv2.resize(
                np.ascontiguousarray(picture), (width, height), interpolation=cv2.INTER_AREA
            )
            colours = noise.new_tensor(sized).permute(2, 0, 1) / 255
            colours = colours.mean(dim=0, keepdim=True) if self.appearance.grey else colours
        # By default depth starts as rough as it may be, since most defenses give it no gradient.
        relief = 0.5 + (noise[2:].flip(1).round() - 0.5) * self.appearance.start_relief
        if self.relief is not None:
            relief = functional.interpolate(
                noise.new_tensor(self.relief)[None, None], (height, width)
            )[0]
        return self.project(torch.cat([colours, relief][: 1 + self.depth]))

    def picture(self, parameters: Tensor) -> Tensor:
        colours = parameters[: len(parameters) - self.depth].expand(3, -1, -1)
        colours = functional.interpolate(colours[None], self.shape, mode="bilinear")[0]
        colours = 0.5 + (colours - 0.5) * self.appearance.contrast
        colours = torch.where(self._gaps.to(colours.device), 0.5, colours)
        colours = torch.where(self._decoy.to(colours.device), self._chequers.to(colours), colours)
        if not self.depth:
            return colours
        return torch.cat([colours, functional.interpolate(parameters[None, -1:], self.shape)[0]])

    def without_decoy(self, picture: Tensor) -> Tensor:
        return torch.where(self._decoy.to(picture.device), 0.5, picture)


class Given(Parameterisation):
    """Pictures as they are, the next one at each start."""

    def __init__(self, pictures: Sequence[Tensor]) -> None:
        self._pictures = iter(pictures)

    def start(self, noise: Tensor) -> Tensor:
        given = next(self._pictures)[None].to(noise)
        sized = functional.interpolate(given, noise.shape[1:], mode="bilinear", antialias=True)
        return self.project(sized[0])
