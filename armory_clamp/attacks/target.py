"""The defended detector under attack on one frame: its gradients and its detections."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from armory_clamp._support.seeds import child_seed
from armory_clamp.defenses.defended import Defended, detect_in, input_for, straight_through
from armory_clamp.defenses.view import BoxTransform, View
from armory_clamp.frame import Detections, Objects, box_areas
from armory_clamp.models.detector import Detector
from armory_clamp.models.windowed.window import Box, Windowing

LossFunction = Callable[[Detector, Tensor, Objects], Tensor]


@dataclass(frozen=True, eq=False)
class Gradient:
    """A loss, and its gradient within the patch's box. The detector saw that box as `seen`."""

    values: Tensor
    loss: float
    seen: Tensor


@dataclass(eq=False)
class _Draw:
    """One EOT sample: a seed for the defenses, and one of the calls that they make."""

    seed: int
    call: int = 0
    transform: BoxTransform = field(default_factory=BoxTransform)
    detector: Detector | None = None


class AttackTarget:
    """`defended` on frames that differ from `clean` within `box`.

    Gradients go through the pixel steps. If a defense calls the detector many times, each EOT
    sample follows one of those calls. `paths` counts how the gradients were computed.
    `earlier` is a target on the same frame, whose work on the clean frame may be reused.
    With `bypass`, gradients are the bare detector's, as if the patch had passed the defenses.
    """

    def __init__(
        self,
        defended: Defended,
        clean: View,
        box: Box,
        rng: np.random.Generator,
        windowed: Windowing = True,
        earlier: AttackTarget | None = None,
        bypass: bool = False,
    ) -> None:
        self._earlier = earlier._draw(0).detector if earlier else None
        self._found: Detections | None = earlier._found if earlier else None
        self._small: float | None = earlier._small if earlier else None
        self.defended, self.clean, self.box, self.rng = defended, clean, box, rng
        self.paths: Counter[str] = Counter()
        self._windowed, self._identity = windowed, False
        self._bypass, self._is_wrapped = bypass, defended.overrides("detect") and not bypass
        self._answers: list[Detections] = []
        self._draws: dict[int, _Draw] = {}
        self._seed = child_seed(rng)
        with torch.no_grad():
            views = self._views(clean, self._seed)
            self.calls = len(views)
            self.is_random = not defended.is_deterministic and not _are_equal(
                views, self._views(clean, child_seed(rng))
            )

    @property
    def usual_path(self) -> str | None:
        """How most gradients were computed: on windows, or densely and why."""
        return max(self.paths, key=self.paths.__getitem__, default=None)

    @property
    def transform(self) -> BoxTransform:
        """Where the defenses put the picture, in the first EOT sample."""
        return self._draw(0).transform

    def use_identity(self) -> None:
        """From now on, take the identity as the defenses' backward pass (BPDA)."""
        self._identity = True
        self._draws.clear()

    @torch.enable_grad()
    def passes_gradient(self) -> bool:
        """Whether anything that reaches the detector is differentiable in the frame."""
        views = self._views(_differentiable(self.clean, self.clean), self._seed)
        return any(view.rgb.requires_grad for view in views)

    def samples(self, most: int) -> int:
        """How many EOT samples are worth taking, up to `most`."""
        return most if self.is_random else max(1, min(most, self.calls))

    def redraw(self, sample: int, samples: int) -> None:
        """Draw this sample afresh, unless all `samples` together already cover every case."""
        if self.is_random or self.calls > samples:
            self._draws[sample] = self._new_draw(int(self.rng.integers(2**31)) * self._is_wrapped)

    def detect(self, view: View, sample: int = 0) -> Detections:
        """What the defended detector reports."""
        draw = self._draw(sample)
        self._answers.clear()  # what a wrapper does next may depend on them
        return self.defended.report(view, draw.seed, draw.detector)

    def clean_detections(self) -> Detections:
        """What it reports without a patch."""
        if self._found is None:
            self._found = self.detect(self.clean)
        return self._found

    def small_candidate(self) -> float:
        """The side of a small box among those that the detector considers. Without any, 0."""
        draw = self._draw(0)
        if self._small is None and draw.detector and draw.detector.has_candidates:
            centre = np.array([self.box.left + self.box.right, self.box.top + self.box.bottom]) / 2
            speck = draw.transform.forward(np.concatenate([centre - 4, centre + 4]))
            with torch.no_grad():
                views = self._views(self.clean, draw.seed)
                x = input_for(draw.detector, views[draw.call % len(views)])
                with self.defended.seeded(draw.seed):
                    boxes = draw.detector.candidates_near(x, x.new_tensor(speck), 1).boxes
            areas = box_areas(draw.transform.back(boxes.float().cpu().numpy()))
            self._small = float(np.sqrt(np.nanquantile(areas, 0.1))) if len(areas) else 0
        return self._small or 0

    def detect_unfiltered(self) -> Detections:
        """The detections in the clean frame, before any box step."""
        draw = self._draw(0)
        with torch.no_grad(), self.defended.seeded(draw.seed):
            shown = self.defended.preprocess(self.clean)
            found = detect_in(draw.detector or self.defended.detector, shown)
        return replace(found, boxes=shown.transform.back(found.boxes))

    def gradient(
        self,
        view: View,
        loss: LossFunction,
        objects: Objects,
        sample: int = 0,
        on_depth: Callable[[Detector, Tensor], Tensor] | None = None,
    ) -> Gradient:
        """Of `loss(detector, x, objects)`: 1x3xhxw, or 1x6xhxw if the view's depth was moved.

        Then a defense's own depth detector adds `on_depth(detector, x)`, or else the same loss.
        """
        draw, view = self._draw(sample), _differentiable(view, self.clean)
        inputs = [x for x in (view.rgb, view.depth_channels) if x is not None and x.requires_grad]
        views = self._views(view, draw.seed)
        value, seen, gradients = torch.tensor(np.nan), view.rgb[..., :0], [None] * len(inputs)
        if views and draw.detector:
            shown = views[draw.call % len(views)]
            moved = Objects(draw.transform.forward(objects.boxes), objects.labels)
            with self.defended.seeded(child_seed(self.rng)):
                value = loss(draw.detector, input_for(draw.detector, shown), moved)
            self.paths[draw.detector.gradient_path] += 1
            seen = _moved_box(self.box, draw.transform, shown).crop(shown.rgb.detach())
        if len(inputs) > 1 and (own := self._depth_detector):
            value = value + (on_depth(own, view.x) if on_depth else loss(own, view.x, objects))
        if value.requires_grad:
            gradients = list(torch.autograd.grad(value, inputs, allow_unused=True))  # type: ignore[arg-type]
        parts = [
            torch.zeros_like(self.box.crop(x)) if gradient is None else self.box.crop(gradient)
            for x, gradient in zip(inputs, gradients, strict=True)
        ]
        return Gradient(torch.cat(parts, dim=1), value.item(), seen)

    @cached_property
    def _depth_detector(self) -> Detector | None:
        return self.defended.depth_detector()

    def _views(self, view: View, seed: int) -> list[View]:
        """Every view of the frame that reaches the detector."""
        if self._bypass:
            return [view]
        with self.defended.seeded(seed):
            if not self._is_wrapped:
                return [self.defended.preprocess(view, self._identity)]
            views: list[View] = []

            def record(shown: View) -> Detections:
                views.append(straight_through(view, shown) if self._identity else shown)
                # Answers are kept between steps, or each would cost all of the calls.
                if len(self._answers) < len(views):
                    self._answers.append(detect_in(self.defended.detector, shown))
                return self._answers[len(views) - 1]

            self.defended.run(view, record)
            return views

    def _draw(self, sample: int) -> _Draw:
        if sample not in self._draws:
            self._draws[sample] = self._new_draw(sample)
        return self._draws[sample]

    @torch.enable_grad()
    def _new_draw(self, call: int) -> _Draw:
        seed = child_seed(self.rng) if self.is_random else self._seed
        clean = _differentiable(self.clean, self.clean)
        if not (views := self._views(clean, seed)):
            return _Draw(seed)
        draw = _Draw(seed, call % len(views), views[0].transform)
        for call in np.roll(range(len(views)), -draw.call).tolist() if self._is_wrapped else ():
            if transform := _locate(views[call].rgb, clean.rgb, self.box):
                draw.call, draw.transform = call, transform
                break
        shown, detector = views[draw.call], self.defended.detector
        region = self._reach(clean.rgb, shown, draw.transform)
        x = input_for(detector, shown).detach()
        reused = self._earlier and self._earlier.moved_to(x, region, self.rng)
        draw.detector = reused or detector.for_attack(x, region, self.rng, self._windowed)
        return draw

    def _reach(self, x: Tensor, shown: View, transform: BoxTransform) -> Box:
        """The pixels of `shown` whose gradient is wanted, since it flows back into the box."""
        box = _moved_box(self.box, transform, shown)
        if not shown.rgb.requires_grad or all(
            d.keeps_gradients_local for d in self.defended.defenses
        ):
            return box
        # A defense may mix pixels. Noise sent back from outside a box shows if it does.
        noise = torch.rand(shown.rgb.shape, generator=torch.Generator().manual_seed(0)).to(x)
        for margin in (0, 4, 16):
            grown = box.grown(margin).intersection(Box.whole(noise))
            grown.crop(noise).zero_()
            (back,) = torch.autograd.grad(shown.rgb, x, noise, True, allow_unused=True)
            if back is None or not self.box.crop(back).any():
                return grown
        return Box.whole(noise)


def _differentiable(view: View, clean: View) -> View:
    depth = view.depth_channels
    if depth is not None and depth is not clean.depth_channels:
        depth = depth.detach().requires_grad_()
    return replace(view, rgb=view.rgb.detach().requires_grad_(), depth_channels=depth)


def _are_equal(first: list[View], second: list[View]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(torch.equal(a.rgb, b.rgb) for a, b in pairs)


def _moved_box(box: Box, transform: BoxTransform, shown: View) -> Box:
    edges = transform.forward(np.array([box.left, box.top, box.right, box.bottom]))
    left, top, right, bottom = np.rint(edges[0]).astype(int).tolist()
    return Box(top, left, bottom, right).intersection(Box.whole(shown.rgb))


def _locate(shown: Tensor, x: Tensor, box: Box) -> BoxTransform | None:
    """Where a wrapper put `box` of `x` in `shown`, which it may flip, crop or resize.

    Each pixel's coordinates in `shown` are sent back as a gradient. None if none arrives.
    """
    if not shown.requires_grad:
        return None
    rows, columns = torch.meshgrid(*map(torch.arange, shown.shape[2:]), indexing="ij")
    arrived = []
    for sent in (torch.ones_like(rows), columns + 0.5, rows + 0.5):
        (back,) = torch.autograd.grad(
            shown, x, sent.to(shown).expand_as(shown), retain_graph=True, allow_unused=True
        )
        if back is None:
            return None
        arrived.append(box.crop(back)[0].sum(dim=0).double().cpu().numpy())
    weights, *places = arrived
    ys, xs = np.nonzero(abs(weights) > 1e-3)
    if len(set(ys)) < 2 or len(set(xs)) < 2:
        return None
    lines = [
        np.polyfit(own + start + 0.5, place[ys, xs] / weights[ys, xs], 1, w=abs(weights[ys, xs]))
        for own, start, place in zip((xs, ys), (box.left, box.top), places, strict=True)
    ]
    scale, shift = np.transpose(lines)
    return BoxTransform.of(scale, shift) if (abs(scale) > 0.05).all() else BoxTransform()
