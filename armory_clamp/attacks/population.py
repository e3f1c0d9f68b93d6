"""Many universal patches, fitted side by side to harm a detector and to pass a segmenter.

It is `UniversalPatch` on instances in a form that fills a GPU: every frame has one size, and a
step moves every patch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from armory_clamp._support.devices import fast_precision
from armory_clamp.attacks.augmentation import mirrored
from armory_clamp.attacks.instances import site_on_instances
from armory_clamp.attacks.ranking import outranking_margin, rivals
from armory_clamp.attacks.slipping import turned_away
from armory_clamp.frame import Frame, Objects
from armory_clamp.models.detector import Detector
from armory_clamp.models.mask.network import Segmenter
from armory_clamp.site import OUTLINES, opacity

SIDE = 96
_CANVAS, _SCALE = 640, 0.2
_LEVELS, _COARSER = 6, 1.5  # of detail, and from each to the next
_MEMORY = 0.95  # of the running mean of harm
_BETAS = 0.9, 0.99
_FIRST_EVASION, _EVASIONS, _EVASION_STEP = 0.2, (0.05, 3), 0.006


@dataclass(frozen=True)
class Temper:
    """What sets one patch's attack apart.

    goal: the harm that it wants. It evades more while it has that, and less while it has not.
    aim: the logit that it tries to stay under.
    invents: the weight of false boxes, beside that of hiding true ones.
    level: 0 has all of its detail, and each further one a third less.
    """

    goal: float
    aim: float
    learning_rate: float
    invents: float
    level: float

    @classmethod
    def any(cls, rng: Generator) -> Temper:
        return cls(
            goal=rng.uniform(0.04, 0.16),
            aim=rng.uniform(-5, -1),
            learning_rate=np.exp(rng.uniform(np.log(0.035), np.log(0.1))),
            invents=rng.choice([0, 0.5, 1, 1, 1, 1]),
            level=rng.choice([0, 1, 1, 2, 2]),
        )


class Population:
    """`size` patches on every object of `frames`, which have only the class of `detector`.

    `harm` is each one's running mean, per object, of the score that a false box gains and the true
    one loses, beyond what a grey square does. `logit` is that of the segmenter on it.
    """

    def __init__(
        self, frames: Sequence[Frame], detector: Detector, size: int, rng: Generator
    ) -> None:
        self.detector, self.size, self.rng, device = detector, size, rng, detector.device
        frames = [_on_canvas(frame) for frame in frames if len(frame.objects.labels)]
        frames += [mirrored(frame, None)[0] for frame in frames]
        most = max(len(frame.objects.labels) for frame in frames)
        boxes = [
            np.pad(f.objects.boxes, ((0, most - len(f.objects.boxes)), (0, 0))) for f in frames
        ]
        self._rgb, self._grids, self._boxes = (
            torch.from_numpy(np.stack(each)).to(device)
            for each in ([frame.rgb for frame in frames], list(map(_grid, frames)), boxes)
        )
        self._colours = torch.full((size, 3, SIDE, SIDE), 0.5, device=device)
        self._opacity = torch.ones_like(self._colours[:, :1])
        self._mean, self._square = torch.zeros_like(self._colours), torch.zeros_like(self._colours)
        self._tempers = self._colours.new_zeros(size, len(Temper.__annotations__))
        states = self._colours.new_zeros(5, size)
        self._age, self._harm, self._objects, self._evasion, self.logit = states
        with torch.no_grad():
            every = torch.arange(len(frames), device=device).split(size)
            self._of_grey = torch.cat(
                [
                    self._detected(self._shown(self._colours[: len(at)], at)[0], at)[1]
                    for at in every
                ]
            )

    @property
    def harm(self) -> Tensor:
        return self._harm / self._objects.clamp(min=1e-6)

    def restart(self, index: int, picture: np.ndarray | None, temper: Temper) -> None:
        """Begin a patch anew, from an hxwx3 uint8 picture or else from faint noise."""
        rng = self.rng
        if picture is None:
            picture = rng.integers(102, 154, (SIDE // 2, SIDE // 2, 3), np.uint8)
        sized = cv2.resize(np.ascontiguousarray(picture), (SIDE, SIDE))
        self._colours[index] = torch.from_numpy(sized).permute(2, 0, 1) / 255
        outline = rng.choice([*OUTLINES, "disc", *["square"] * 9])
        feather = rng.uniform(0, 0.3) * (rng.random() < 0.3)
        self._opacity[index] = torch.from_numpy(opacity((SIDE, SIDE), outline, feather))
        self._tempers[index] = torch.tensor(list(vars(temper).values()))
        for state in (self._mean, self._square, self._age, self._harm, self._objects):
            state[index] = 0
        self._evasion[index] = _FIRST_EVASION

    def pictures(self) -> np.ndarray:
        """NxHxWx3 uint8, without their outlines."""
        levels = self._tempers[:, -1].long()
        own = _pyramid(self._colours)[torch.arange(self.size), :, levels]
        return (own * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()

    @torch.enable_grad()
    def step(self, segmenter: Segmenter | None, pace: float = 1) -> None:
        """Move each patch by one frame's gradient, at `pace` times its learning rate."""
        goal, aim, rate, invents, _ = self._tempers.T
        at = torch.from_numpy(self.rng.integers(len(self._rgb), size=self.size)).to(aim.device)
        colours = self._colours.detach().requires_grad_()
        x, covered = self._shown(colours, at)
        (true, false), harm = self._detected(x, at)
        loss = outranking_margin(true, false, invents[:, None])
        (ascent,) = torch.autograd.grad(-loss, colours, retain_graph=segmenter is not None)
        ascent = ascent.nan_to_num_(0, 0, 0)
        if segmenter:
            with fast_precision(x.device):
                logits = segmenter.eval()(x)
            on_patch = functional.avg_pool2d(covered.detach(), segmenter.cell)[:, 0] > 0.5
            costs = functional.softplus(logits - aim[:, None, None]) * on_patch
            cells = on_patch.sum(dim=(1, 2)).clamp(min=1)
            worst = (costs.pow(4).sum(dim=(1, 2)) / cells + 1e-12) ** 0.25
            cost = costs.sum(dim=(1, 2)) / cells + worst / 2
            (louder,) = torch.autograd.grad(cost.sum(), colours)
            ascent = torch.vmap(turned_away)(ascent, louder, self._evasion, worst.detach())
            self.logit.lerp_((logits.detach() * on_patch).sum(dim=(1, 2)) / cells, 1 - _MEMORY)
        self._harm.lerp_(harm - self._of_grey[at], 1 - _MEMORY)
        self._objects.lerp_(self._boxes[at].any(dim=2).sum(dim=1).float(), 1 - _MEMORY)
        self._evasion.mul_(1 + _EVASION_STEP * (self.harm - goal).sign()).clamp_(*_EVASIONS)
        self._move(ascent, rate * pace)

    def _move(self, ascent: Tensor, rates: Tensor) -> None:
        """Adam, with an age and a rate for each patch."""
        (first, second), age = _BETAS, self._age.add_(1)[:, None, None, None]
        ascent = ascent / ascent.abs().mean(dim=(1, 2, 3), keepdim=True).clamp(min=1e-20)
        mean = self._mean.lerp_(ascent, 1 - first) / (1 - first**age)
        square = self._square.lerp_(ascent.square(), 1 - second) / (1 - second**age)
        self._colours.add_(rates[:, None, None, None] * mean / (square.sqrt() + 1e-8)).clamp_(0, 1)

    def _shown(self, colours: Tensor, at: Tensor) -> tuple[Tensor, Tensor]:
        """Nx3xHxW: the frames `at` these indices, each with its patch; and Nx1xHxW, its opacity."""
        grid, least = self._grids[at].float(), self._tempers[: len(at), -1] * 2 / (_LEVELS - 1) - 1
        grid[..., 2].clamp_(min=least[:, None, None])
        levels = _pyramid(torch.cat([colours, self._opacity[: len(at)]], dim=1))
        patch, covered = functional.grid_sample(levels, grid[:, None], align_corners=True)[
            :, :, 0
        ].split(3, dim=1)
        return torch.lerp(self._rgb[at].permute(0, 3, 1, 2) / 255, patch, covered.detach()), covered

    def _detected(self, x: Tensor, at: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        """The NxM `rivals` on each frame's objects, and how far the false ones lead in score."""

        def of_one(frame: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
            with fast_precision(frame.device):
                found = self.detector.candidates(frame[None])
            return rivals(found.boxes.float(), found.logits.float().T, boxes)

        if self.detector.runs_in_batches:
            true, false = torch.vmap(of_one)(x, self._boxes[at])
        else:
            true, false = map(
                torch.stack, zip(*map(of_one, x, self._boxes[at], strict=True), strict=True)
            )
        return (true, false), (false.sigmoid().square() - true.sigmoid()).sum(dim=1).detach()


def _on_canvas(frame: Frame) -> Frame:
    zoom = _CANVAS / max(frame.rgb.shape)
    scaled = cv2.resize(frame.rgb, None, None, zoom, zoom, cv2.INTER_AREA)
    top, left = (_CANVAS - np.array(scaled.shape[:2])) // 2
    rgb = np.full((_CANVAS, _CANVAS, 3), 128, np.uint8)
    rgb[top : top + len(scaled), left : left + scaled.shape[1]] = scaled
    objects = Objects.of(frame.objects.boxes * zoom + (left, top) * 2, frame.objects.labels)
    return replace(Frame(frame.name, rgb, None, objects), classes=frame.classes)


def _grid(frame: Frame) -> np.ndarray:
    """HxWx3 from -1 to 1: where each pixel looks in a `_pyramid`. Off the patches, far outside."""
    grid = np.full((_CANVAS, _CANVAS, 3), 3, np.float16)
    for part in reversed(site_on_instances(frame, frame.objects.labels[0], _SCALE).parts()):
        centre, side = part.corners.mean(axis=0), np.ptp(part.corners[:, 0]) + 1
        places = np.argwhere(part.footprint())
        level = np.clip(np.log(SIDE / side) / np.log(_COARSER) / (_LEVELS - 1), 0, 1)
        grid[*places.T, :2] = ((places[:, ::-1] - centre) * 2 / side).clip(-1, 1)
        grid[*places.T, 2] = 2 * level - 1
    return grid


def _pyramid(pictures: Tensor) -> Tensor:
    """NxCxLxHxW: NxCxHxW pictures at each level of detail."""
    levels = [pictures]
    for level in range(1, _LEVELS):
        side = round(SIDE / _COARSER**level)
        coarse = functional.interpolate(pictures, side, mode="bilinear", antialias=True)
        levels.append(functional.interpolate(coarse, SIDE, mode="bilinear"))
    return torch.stack(levels, dim=2)
