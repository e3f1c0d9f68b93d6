"""Placing a patch in a frame, differentiably."""

from dataclasses import replace
from functools import cached_property

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from armory_clamp.defenses.view import View, to_levels
from armory_clamp.depth import Depth
from armory_clamp.models.windowed.window import Box
from armory_clamp.site import PatchSite

_GAMMA = 2.2
_GREEN_SCREEN_VALUE = 144 / 255  # the brightest channel of Armory's green screen in full light
_TINY = 1e-6  # keeps the gamma curves' slopes finite and non-zero at black


class Renderer:
    """Draws 3xhxw patches in 0-1 into the frame `clean` at `site`.

    The patch has about one pixel per pixel of the frame: `shape` is the site's height and width.
    With `blend`, a pixel of the frame mixes its four nearest in the patch; without, it copies one.
    """

    def __init__(self, clean: View, site: PatchSite, blend: bool = True) -> None:
        self.clean, self.site, frame = clean, site, clean.rgb
        self.device = frame.device
        self._sampling = "bilinear" if blend else "nearest"
        rows, columns = site.bounds()
        self.box = Box(rows.start, columns.start, rows.stop, columns.stop)
        width, height = np.ceil(np.ptp(site.corners, axis=0)).astype(int) + 1
        self.shape = int(height), int(width)

        square = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]], np.float32)
        self._to_frame = cv2.getPerspectiveTransform(square, site.corners.astype(np.float32))
        pixels = np.mgrid[rows, columns][::-1].transpose(1, 2, 0).astype(np.float64)
        grid = cv2.perspectiveTransform(pixels, np.linalg.inv(self._to_frame))
        self._grid = torch.from_numpy(grid.clip(-1, 1))[None].to(frame)
        self._shown = torch.from_numpy(site.footprint()[rows, columns]).to(frame.device)
        self._behind = self.box.crop(frame)

        self._colour_matrix, self._shadow = None, frame.new_ones(())
        if site.colour_checker:
            printed, seen = ((colours / 255) ** _GAMMA for colours in site.colour_checker)
            with_offset = np.column_stack([printed, np.ones(len(printed))])
            self._colour_matrix = torch.from_numpy(np.linalg.lstsq(with_offset, seen)[0]).to(frame)
            self._shadow = self._behind.amax(dim=1, keepdim=True) / _GREEN_SCREEN_VALUE

    def in_frame(self, points: np.ndarray) -> np.ndarray:
        """Where points of the patch (...x2, with x and y from -1 to 1) land in the frame."""
        landed = cv2.perspectiveTransform(points.reshape(1, -1, 2).astype(float), self._to_frame)
        return landed.reshape(points.shape)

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
        grid, (patch, distance) = self._grid, (patch[:3], patch[3:])
        if pose is not None:
            grid = grid + grid @ grid.new_tensor(pose[:2]) + grid.new_tensor(pose[2])
        if self._colour_matrix is not None:
            linear = torch.einsum("ihw,io->ohw", (patch + _TINY) ** _GAMMA, self._colour_matrix[:3])
            patch = (linear + self._colour_matrix[3, :, None, None]).clamp(_TINY, 1) ** (1 / _GAMMA)
        warped = functional.grid_sample(patch[None], grid, self._sampling, "border", True)
        lit = warped * (self._shadow * brightness)
        # Interpolating white can overshoot 1 by a rounding error, which must not cut its gradient.
        lit = lit.clamp(max=1 + 1e-5)
        rgb = torch.where(self._shown, _To8Bits.apply(lit) if rounded else lit, self._behind)
        if not len(distance):
            return rgb
        distance = functional.grid_sample(distance[None], grid, "nearest", "border", True)
        return torch.cat([rgb, self._depth(distance)], dim=1)

    @cached_property
    def _depth_limits(self) -> tuple[Depth, Depth]:
        assert self.clean.depth
        behind = replace(self.clean.depth, values=self.clean.depth.values[self.site.bounds()])
        return behind.limits(self.site.depth_bound or 0)

    def _depth(self, distance: Tensor) -> Tensor:
        nearest, farthest = self._depth_limits
        moved = nearest.towards(farthest, distance.detach()[0, 0].cpu().numpy())
        channels = distance.new_tensor(moved.channels()).permute(2, 0, 1)[None] / 255
        span = distance.new_tensor(farthest.log_grey()) - distance.new_tensor(nearest.log_grey())
        # Packed depth has no slope of its own, so both encodings take log depth's.
        channels = channels + (distance - distance.detach()) * span / 255
        assert self.clean.depth_channels is not None
        return torch.where(self._shown, channels, self.box.crop(self.clean.depth_channels))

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
        inside = self.box.crop(whole)
        inside.copy_(torch.where(self._shown, region.detach(), inside))
        return whole


class _To8Bits(torch.autograd.Function):
    @staticmethod
    def forward(context: object, x: Tensor) -> Tensor:
        return (x * 255).round() / 255

    @staticmethod
    def backward(context: object, *gradients: Tensor) -> Tensor:
        return gradients[0]
