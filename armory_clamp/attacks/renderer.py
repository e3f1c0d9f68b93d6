"""Placing a patch in a frame, differentiably."""

from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from armory_clamp.defenses.view import View, to_levels
from armory_clamp.depth import Depth
from armory_clamp.models.windowed.window import Box
from armory_clamp.site import SQUARE, PatchSite, RepeatedSite

_GAMMA = 2.2
_GREEN_SCREEN_VALUE = 144 / 255  # the brightest channel of Armory's green screen in full light
_TINY = 1e-6  # keeps the gamma curves' slopes finite and non-zero at black


@dataclass(frozen=True, eq=False)
class _Copy:
    """One copy of the patch in the frame.

    pixels: the N rows and N columns of the frame that show it.
    grid: 1x1xNx2, where in the patch each of those looks, with x and y from -1 to 1.
    size: its height and width in the frame, along its own sides.
    """

    pixels: np.ndarray
    grid: Tensor
    size: tuple[int, int]


class Renderer:
    """Draws 3xhxw patches in 0-1 into the frame `clean` at `site`, once on each of its parts.

    The patch has about one pixel per pixel of the frame: `shape` is the first part's height and
    width. With `blend`, a pixel of the frame mixes its four nearest in the patch; without, it
    copies one. The parts of a `RepeatedSite` may be far smaller than the patch, so there `blend`
    first averages it down to each one's size, as a camera would. `opacity` (0-1, of any size)
    cuts the patch to a shape.
    """

    def __init__(
        self, clean: View, site: PatchSite, blend: bool = True, opacity: np.ndarray | None = None
    ) -> None:
        self.opacity = opacity
        self.clean, self.site, frame = clean, site, clean.rgb
        self.device = frame.device
        self._sampling = "bilinear" if blend else "nearest"
        self._shrinks = blend and isinstance(site, RepeatedSite)
        rows, columns = site.bounds()
        self.box = Box(rows.start, columns.start, rows.stop, columns.stop)
        parts = site.parts() or [PatchSite(site.corners, np.zeros_like(site.visible))]
        width, height = np.ceil(np.ptp(parts[0].corners, axis=0)).astype(int) + 1
        self.shape = int(height), int(width)

        self._to_frame = _perspective(parts[0])
        self._copies = _copies(parts, frame)
        pixels = np.hstack([copy.pixels for copy in self._copies]) - [[rows.start], [columns.start]]
        self._rows, self._columns = torch.from_numpy(pixels).to(frame.device)
        self._behind = self.box.crop(frame)

        self._colour_matrix, self._shadow = None, frame.new_ones(())
        if site.colour_checker:
            printed, seen = ((colours / 255) ** _GAMMA for colours in site.colour_checker)
            with_offset = np.column_stack([printed, np.ones(len(printed))])
            self._colour_matrix = torch.from_numpy(np.linalg.lstsq(with_offset, seen)[0]).to(frame)
            self._shadow = self._shown(self._behind).amax(dim=0) / _GREEN_SCREEN_VALUE

    def in_frame(self, points: np.ndarray) -> np.ndarray:
        """Where points of the patch (...x2, with x and y from -1 to 1) land in the frame."""
        landed = cv2.perspectiveTransform(points.reshape(1, -1, 2).astype(float), self._to_frame)
        return landed.reshape(points.shape)

    def places(self) -> np.ndarray:
        """hxwx2: the x and y at which each pixel of the patch lands in the frame."""
        sides = (np.linspace(-1, 1, side) for side in self.shape[::-1])
        return self.in_frame(np.dstack(np.meshgrid(*sides)))

    def behind(self) -> Tensor:
        """The 3xhxw patch that would change nothing."""
        last = np.subtract(self.site.visible.shape[::-1], 1).clip(1)
        grid = self.clean.rgb.new_tensor(2 * self.places() / last - 1)
        return functional.grid_sample(self.clean.rgb, grid[None], "bilinear", "border", True)[0]

    def region(
        self,
        patch: Tensor,
        brightness: float = 1.0,
        rounded: bool = True,
        pose: np.ndarray | None = None,
    ) -> Tensor:
        """The RGB within `box` and, if the patch has a fourth channel, the depth.

        Rounding to 8 bits passes the gradient on unchanged. `pose` is a small 3x2 affine change.
        """
        patch, distance = patch[:3], patch[3:]
        if self._colour_matrix is not None:
            linear = torch.einsum("ihw,io->ohw", (patch + _TINY) ** _GAMMA, self._colour_matrix[:3])
            patch = (linear + self._colour_matrix[3, :, None, None]).clamp(_TINY, 1) ** (1 / _GAMMA)
        warped = self._warped(patch, pose, self._sampling, self._shrinks)
        lit = warped * (self._shadow * brightness)
        # Interpolating white can overshoot 1 by a rounding error, which must not cut its gradient.
        lit = lit.clamp(max=1 + 1e-5)
        if self.opacity is not None:
            shares = self._warped(
                lit.new_tensor(self.opacity)[None], pose, "bilinear", self._shrinks
            )
            lit = torch.lerp(self._shown(self._behind), lit, shares)
        rgb = self._drawn(self._behind, _To8Bits.apply(lit) if rounded else lit)
        if not len(distance):
            return rgb
        return torch.cat([rgb, self._depth(self._warped(distance, pose, "nearest"))], dim=1)

    def on_patch(self, values: Tensor) -> Tensor:
        """Of hxw `values` within `box`, the N at the pixels that show the patch."""
        return self._shown(values[None, None])[0]

    def _warped(
        self, patch: Tensor, pose: np.ndarray | None, sampling: str, shrink: bool = False
    ) -> Tensor:
        """CxN: a Cxhxw patch's values at the N pixels that show it."""
        values = []
        for copy in self._copies:
            grid, source = copy.grid, patch[None]
            if pose is not None:
                grid = grid + grid @ grid.new_tensor(pose[:2]) + grid.new_tensor(pose[2])
            size = tuple(map(min, copy.size, patch.shape[1:], strict=True))
            if shrink and size != patch.shape[1:]:
                source = functional.interpolate(source, size, mode="bilinear", antialias=True)
            values.append(functional.grid_sample(source, grid, sampling, "border", True)[0, :, 0])
        return torch.cat(values, dim=1)

    def _shown(self, region: Tensor) -> Tensor:
        """CxN: the pixels of a 1xCxhxw `box` that show the patch."""
        return region[0][:, self._rows, self._columns]

    def _drawn(self, region: Tensor, values: Tensor) -> Tensor:
        """A copy of a 1xCxhxw `box` with CxN `values` in those pixels."""
        region = region.clone()
        region[:, :, self._rows, self._columns] = values.to(region.dtype)
        return region

    @cached_property
    def _depth_limits(self) -> tuple[Depth, Depth]:
        assert self.clean.depth
        behind = replace(self.clean.depth, values=self.clean.depth.values[self.site.bounds()])
        return behind.limits(self.site.depth_bound or 0)

    def _depth(self, distance: Tensor) -> Tensor:
        nearest, farthest = self._depth_limits
        distance = self._drawn(torch.zeros_like(self._behind[:, :1]), distance)
        moved = nearest.towards(farthest, distance.detach()[0, 0].cpu().numpy())
        channels = distance.new_tensor(moved.channels()).permute(2, 0, 1)[None] / 255
        span = distance.new_tensor(farthest.log_grey()) - distance.new_tensor(nearest.log_grey())
        # Packed depth has no slope of its own, so both encodings take log depth's.
        channels = channels + (distance - distance.detach()) * span / 255
        assert self.clean.depth_channels is not None
        return self._drawn(self.box.crop(self.clean.depth_channels), self._shown(channels))

    def paste(self, region: Tensor, surroundings: float = 1.0) -> View:
        """The whole frame with `region` in it, the rest lit by `surroundings`. No gradient."""
        rgb, channels, depth = self.clean.rgb, self.clean.depth_channels, self.clean.depth
        if surroundings != 1:
            rgb = _To8Bits.apply((rgb * surroundings).clamp(max=1))
        if region.shape[1] > 3 and depth and channels is not None:
            channels = self._pasted(channels, region[:, 3:])
            depth = depth.with_channels(to_levels(channels))
        return View(self._pasted(rgb, region[:, :3]), channels, depth)

    def _pasted(self, whole: Tensor, region: Tensor) -> Tensor:
        whole = whole.clone()
        self.box.crop(whole)[:, :, self._rows, self._columns] = self._shown(region.detach())
        return whole


def _perspective(part: PatchSite) -> np.ndarray:
    """The 3x3 matrix from the patch, with x and y from -1 to 1, to the frame."""
    return cv2.getPerspectiveTransform(
        (2 * SQUARE).astype(np.float32), part.corners.astype(np.float32)
    )


def _copies(parts: list[PatchSite], like: Tensor) -> list[_Copy]:
    """One for each part, without the pixels that an earlier part hides."""
    copies, taken = [], np.zeros_like(parts[0].visible)
    for part in parts:
        rows, columns = bounds = part.bounds()
        shown = part.footprint()[bounds] & ~taken[bounds]
        taken[bounds] |= shown
        pixels = np.add(shown.nonzero(), [[rows.start], [columns.start]])
        points = np.linalg.inv(_perspective(part)) @ np.vstack([pixels[::-1], np.ones(shown.sum())])
        grid = torch.from_numpy((points[:2] / points[2]).T.clip(-1, 1))[None, None].to(like)
        sides = np.linalg.norm(part.corners[[3, 1]] - part.corners[0], axis=1)
        height, width = (np.ceil(sides).astype(int) + 1).tolist()
        copies.append(_Copy(pixels, grid, (height, width)))
    return copies


class _To8Bits(torch.autograd.Function):
    @staticmethod
    def forward(context: object, x: Tensor) -> Tensor:
        return (x * 255).round() / 255

    @staticmethod
    def backward(context: object, *gradients: Tensor) -> Tensor:
        return gradients[0]
