"""A detector behind defenses."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from armory_clamp._support.devices import private_copy
from armory_clamp._support.errors import InputError
from armory_clamp._support.seeds import seeded
from armory_clamp.certificate import Certificate
from armory_clamp.constraints import Constraint
from armory_clamp.defenses.base import Defense
from armory_clamp.defenses.view import BoxTransform, View
from armory_clamp.frame import Detections, Objects
from armory_clamp.models.detector import Candidates, Detector, copy_traits
from armory_clamp.models.windowed.window import Box

Detect = Callable[[View], Detections]


class Defended(Detector):
    """`detector` behind `defenses`, of which the first sees the frame first. There may be none.

    `alarm_threshold` is the alarm's score above which a frame counts as attacked, once known.
    """

    def __init__(
        self,
        detector: Detector,
        defenses: Sequence[Defense] = (),
        alarm_threshold: float | None = None,
    ) -> None:
        self.detector, self.defenses = detector, tuple(defenses)
        self.alarm_threshold = alarm_threshold
        copy_traits(detector, self)
        self.reads_depth = detector.reads_depth or any(each.reads_depth for each in defenses)
        self.is_deterministic = detector.is_deterministic and all(
            each.is_deterministic for each in defenses
        )

    @property
    def device(self) -> torch.device:
        return self.detector.device

    @property
    def constraints(self) -> list[Constraint]:
        return [constraint for defense in self.defenses for constraint in defense.constraints]

    def overrides(self, method: str) -> bool:
        """Whether any defense has a `pixels`, `boxes`, `detect` or `alarm` of its own."""
        return any(defense.overrides(method) for defense in self.defenses)

    def detect(self, x: Tensor) -> Detections:
        with torch.no_grad():
            return self.run(View.of(x), lambda shown: detect_in(self.detector, shown))

    def candidates(self, x: Tensor) -> Candidates:
        shown = self.preprocess(View.of(x))
        return _moved_back(self.detector.candidates(input_for(self.detector, shown)), shown)

    def training_loss(self, x: Tensor, objects: Objects) -> Tensor:
        shown = self.preprocess(View.of(x))
        moved = Objects(shown.transform.forward(objects.boxes), objects.labels)
        return self.detector.training_loss(input_for(self.detector, shown), moved)

    @torch.no_grad()
    def report(self, view: View, seed: int, detector: Detector | None = None) -> Detections:
        """The defended detections, with all randomness from `seed`.

        `detector` stands in for its own, such as a faster one from `for_attack`.
        """
        with self.seeded(seed):
            return self.run(view, lambda shown: detect_in(detector or self.detector, shown))

    def run(self, view: View, detect: Detect) -> Detections:
        """The defenses around `detect`, which gets every view that would reach the detector."""
        for defense in reversed(self.defenses):
            detect = _Layer(defense, detect)
        return detect(view)

    def preprocess(self, view: View, identity: bool = False) -> View:
        """The frame after every pixel step, with the transform from `view` to it.

        With `identity`, the backward pass skips each step that keeps the picture in place.
        """
        transform = BoxTransform()
        for defense in self.defenses:
            shown = view.showing(defense.preprocess(_given(defense, view)))
            transform = transform.then(shown.transform)
            view = _unmoved(straight_through(view, shown) if identity else shown)
        return replace(view, transform=transform)

    def alarm(self, view: View, found: Detections) -> Tensor | None:
        """The highest score of its alarms, or None if it has none."""
        scores = (defense.alarm(_given(defense, view), found) for defense in self.defenses)
        raised = [torch.as_tensor(score).reshape(()) for score in scores if score is not None]
        if not all(score.isfinite() for score in raised):
            raise InputError("the defense's alarm gave a score that is not a finite number")
        return max(raised, key=lambda score: score.item(), default=None)

    def penalty(self, region: Tensor) -> Tensor:
        return sum((defense.penalty(region) for defense in self.defenses), region.new_zeros(()))

    @property
    def suspects(self) -> bool:
        return any(defense.suspects for defense in self.defenses)

    def suspicion(self, view: View, box: Box) -> Tensor | None:
        """At each pixel, the highest of the defenses'."""
        own = (defense.suspicion(_given(defense, view), box) for defense in self.defenses)
        logits = [each for each in own if each is not None]
        return torch.stack(logits).amax(dim=0) if logits else None

    def changes(self, view: View) -> dict[str, np.ndarray]:
        """HxW bool masks of the pixels that the defenses change, as in `Defense.changes`."""
        masks: dict[str, np.ndarray] = {}
        for defense in self.defenses:
            for part, mask in defense.changes(_given(defense, view)).items():
                masks[part] = mask | masks.get(part, False)
            if defense is not self.defenses[-1]:
                shown = view.showing(defense.preprocess(_given(defense, view)))
                if not shown.lies_on(view):
                    return {}
                view = shown
        return masks

    def certified_mask(self, view: View) -> np.ndarray | None:
        """That of the first defense. Any later one could be shown other pixels."""
        if not self.defenses:
            return None
        return self.defenses[0].certified_mask(_given(self.defenses[0], view))

    def certificate(self, view: View) -> Certificate | None:
        """That of the first defense, whose box step has the last word."""
        if not self.defenses:
            return None
        return self.defenses[0].certificate(_given(self.defenses[0], view), self.classes)

    def depth_detector(self) -> Detector | None:
        """That of the first defense that has one, on this detector's device."""
        own = (defense.depth_detector(self.classes) for defense in self.defenses)
        return private_copy(next(filter(None, own), None), self.device)

    def fallback(self) -> Defended:
        """With each defense as it runs on frames without depth."""
        return Defended(self.detector, [d.fallback() for d in self.defenses], self.alarm_threshold)

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        """A context in which whatever it draws at random comes from `seed`."""
        return seeded(seed, needed=not self.is_deterministic)


def input_for(detector: Detector, view: View) -> Tensor:
    """The channels of `view` that `detector` takes."""
    return view.x if detector.reads_depth else view.rgb


def detect_in(detector: Detector, view: View) -> Detections:
    return detector.detect(input_for(detector, view).detach())


def straight_through(before: View, after: View) -> View:
    """`after`, with the identity as its backward pass to `before`, if it lies in place."""
    if not after.lies_on(before):
        return after

    def linked(old: Tensor, new: Tensor) -> Tensor:
        return new.detach() + (old - old.detach()) if old.requires_grad else new

    depth = after.depth_channels
    if depth is not None and before.depth_channels is not None:
        depth = linked(before.depth_channels, depth)
    return replace(after, rgb=linked(before.rgb, after.rgb), depth_channels=depth)


@dataclass(frozen=True)
class _Layer:
    """One defense around what lies behind it."""

    defense: Defense
    behind: Detect

    def __call__(self, view: View) -> Detections:
        found = self.defense.detect(_Inner(self.behind, view), _given(self.defense, view))
        if not isinstance(found, Detections):
            raise InputError(
                f"{type(self.defense).__name__}: gave a {type(found).__name__}, not `Detections`; "
                "index them to keep some, as in `found[found.scores > 0.5]`"
            )
        return found


@dataclass(frozen=True)
class _Inner:
    """Gives back the depth that a defense was not shown."""

    behind: Detect
    whole: View

    def detect(self, x: Tensor | View) -> Detections:
        return self.behind(_unmoved(self.whole.showing(x)))


def _given(defense: Defense, view: View) -> View:
    return view if defense.reads_depth else view.without_depth()


def _unmoved(view: View) -> View:
    """As the next defense gets it: it need not know where the picture came from."""
    return view if view.transform.is_identity else replace(view, transform=BoxTransform())


def _moved_back(found: Candidates, shown: View) -> Candidates:
    scale, shift = (found.boxes.new_tensor(part) for part in vars(shown.transform).values())
    found = found.transformed(1 / scale, -shift / scale)
    # A mirror swaps each box's two sides.
    order = torch.where(scale < 0, *scale.new_tensor([[2, 3, 0, 1], [0, 1, 2, 3]]).long())
    proposals = None if found.proposals is None else found.proposals[:, order]
    return replace(found, boxes=found.boxes[:, order], proposals=proposals)
