"""The constraints as ART preprocessors, with BPDA backward passes."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch
from torch import Tensor

from armory_clamp._support.settings import Settings, parse
from armory_clamp.certificate import Certificate
from armory_clamp.classes import Classes, translation
from armory_clamp.constraints import (
    DCT,
    HSV,
    AnyConstraint,
    Boxes,
    ColorAnomaly,
    Constraint,
    Crowding,
    PatchMask,
    Surface,
)
from armory_clamp.constraints.arrays import clamp_batch
from armory_clamp.constraints.calibration.calibrate import Preset
from armory_clamp.constraints.calibration.selection import Choice, FitOn, select_profile
from armory_clamp.constraints.calibration.suitability import (
    refuse_if_fitted_on,
    suitability_warnings,
)
from armory_clamp.constraints.mask import BUNDLED_MASK
from armory_clamp.constraints.pipeline import ALL, Replacement, changed_pixels, pull_back
from armory_clamp.constraints.profile import Profile
from armory_clamp.defenses.base import Defense
from armory_clamp.defenses.evasion import over_thresholds
from armory_clamp.defenses.view import View, channels_last
from armory_clamp.depth import ChannelEncoding, Depth
from armory_clamp.frame import Detections, Frame
from armory_clamp.models.detector import Detector
from armory_clamp.models.mask.inference import pixel_logits
from armory_clamp.models.relabelled import RelabelledDetector
from armory_clamp.models.weights import BUNDLED_DEPTH
from armory_clamp.models.windowed.window import Box


class Options(Settings):
    """What every defense takes besides its constraints."""

    preset: Preset | None = None
    backward: Literal["exact", "identity", "masked"] = "exact"
    depth_encoding: ChannelEncoding = "auto"
    apply_fit: bool = False
    apply_predict: bool = True
    device_type: Literal["cpu", "gpu"] = "gpu"


class _Bpda(torch.autograd.Function):
    """The true defense forward, and backward whatever `Options.backward` asks for."""

    @staticmethod
    def forward(context: Any, x: Tensor, defense: DistributionClamp, depth: Depth | None) -> Tensor:
        defended, replacements = defense._clamped(channels_last(x), depth)
        context.replaced, context.how = replacements, defense.options.backward
        return torch.from_numpy(defended).permute(0, 3, 1, 2).to(x.device)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        smoothed = any(each.field for frame in context.replaced for each in frame)
        if context.how == "identity" or (context.how == "exact" and not smoothed):
            return gradients[0], None, None
        frames = channels_last(gradients[0]).copy()
        for gradient, replacements in zip(frames, context.replaced, strict=True):
            if context.how == "exact":
                pull_back(replacements, gradient)
            else:
                for replacement in replacements:
                    gradient[replacement.mask, :3] = 0
        return torch.from_numpy(frames).permute(0, 3, 1, 2).to(gradients[0].device), None, None


class DistributionClamp(Defense, PreprocessorPyTorch):
    """Runs constraints in order on frames of 3 (RGB) or 6 (RGB, depth) channels in 0-1.

    profile: a `Profile` or the path of one.
    fit_on: instead, data to fit `preset` on, or the default.
    for_detector: with `fit_on`, the `Detector` whose clean accuracy the default must keep.
    constraints: which to run, in order, each as a kind (`"dct"`) or as settings with a kind
        (`{"kind": "dct", "min_area": 2000}`). Settings override those of the profile.
    options: see `Options`.

    As an ART preprocessor it can change only pixels, so it then runs its profile's `fallback`.
    """

    params: ClassVar[list[str]] = ["backward", "depth_encoding"]
    is_deterministic = keeps_gradients_local = True

    def __init__(
        self,
        profile: Profile | str | Path | None = None,
        *,
        fit_on: FitOn | None = None,
        for_detector: Detector | None = None,
        constraints: Sequence[Choice] | None = None,
        **options: Any,
    ) -> None:
        owner = type(self).__name__
        self.options = parse(
            Options, options, owner, also_known=("profile", "fit_on", "constraints")
        )
        super().__init__(
            is_fitted=True,
            **self.options.model_dump(include={"apply_fit", "apply_predict", "device_type"}),
        )
        self.profile = select_profile(
            profile, fit_on, constraints, owner, self.options.preset, for_detector
        )
        self.reads_depth = any(each.reads_depth for each in self.constraints)

    def __call__(self, x: np.ndarray, y: Any = None) -> tuple[np.ndarray, Any]:
        """Defend an NxHxWxC batch. NxCxHxW works too, unless W is 3 or 6."""
        if _channels_first(x):
            return self.explain(x.transpose(0, 2, 3, 1))[0].transpose(0, 3, 1, 2), y
        return self.explain(x)[0], y

    def forward(self, x: Tensor, y: Any = None) -> tuple[Tensor, Any]:
        """Defend an NxCxHxW batch, as estimators pass it, with the BPDA gradient attached."""
        return _Bpda.apply(x, self.fallback(), None), y

    def explain(
        self, x: np.ndarray, depth: Depth | None = None
    ) -> tuple[np.ndarray, list[list[Replacement]]]:
        """Defend an NxHxWxC batch, and say what each constraint replaced in each frame.

        `depth` goes with frames of three channels.
        """
        return self.fallback()._clamped(x, depth)

    def certified(self, x: np.ndarray, depth: Depth | None = None) -> np.ndarray | None:
        """NxHxW bool: RGB that provably has no effect. None unless a strict fill runs first."""
        first = self.fallback().constraints[0]
        if not (isinstance(first, Surface) and first.strict):
            return None
        frames = clamp_batch([first], x, self.options.depth_encoding, depth)[1]
        return np.array([filled.mask for (filled,) in frames], bool).reshape(x.shape[:3])

    @property
    def constraints(self) -> Sequence[Constraint]:
        return self.profile.constraints

    def pixels(self, view: View) -> Tensor:
        defense, depth = self._running(view)
        if not any(each.changes_pixels for each in defense.constraints):
            return view.rgb
        return _Bpda.apply(view.rgb, defense, depth)

    def boxes(self, found: Detections, view: View) -> Detections:
        defense, depth = self._running(view)
        for constraint in defense.constraints:
            if isinstance(constraint, Boxes) and depth:
                found = found[constraint.keeps(found.boxes, found.names.tolist(), depth)]
            elif isinstance(constraint, Crowding):
                found = constraint.limit_in(found, view.rgb.shape[2:])
        fusion = defense.profile.fusion
        return fusion.fuse(found, depth) if fusion and depth else found

    def certificate(self, view: View, classes: Classes) -> Certificate | None:
        fusion, depth = self.profile.fusion, self._depth(view)
        return fusion.certificate(classes, *fusion.proposals(depth)) if fusion and depth else None

    def depth_detector(self, classes: Classes) -> Detector | None:
        if not (fusion := self.profile.fusion):
            return None
        model = fusion.model()
        labels = {
            own: label for label, own in reversed(translation(classes, model.classes).items())
        }
        return RelabelledDetector(model, classes, labels) if labels else None

    def fallback(self) -> Self:
        if not self.profile.fallback:
            return self
        twin = copy.copy(self)
        twin.profile = self.profile.falling_back()
        return twin

    def files(self) -> Sequence[str | Path]:
        masks = [each.weights or BUNDLED_MASK for each in self._masks() + self.fallback()._masks()]
        return (
            [*masks, fusion.weights or BUNDLED_DEPTH] if (fusion := self.profile.fusion) else masks
        )

    @property
    def suspects(self) -> bool:
        return bool(self._masks())

    def suspicion(self, view: View, box: Box) -> Tensor | None:
        if not (masks := self._running(view)[0]._masks()):
            return None
        return pixel_logits(masks[0].network(), view.rgb, box) - masks[0].threshold

    def penalty(self, region: Tensor) -> Tensor:
        return over_thresholds(self.constraints, region)

    def certified_mask(self, view: View) -> np.ndarray | None:
        masks = self.certified(channels_last(view.rgb), self._depth(view))
        return None if masks is None else masks[0]

    def changes(self, view: View) -> dict[str, np.ndarray]:
        defense, depth = self._running(view)
        if not (kinds := [each.kind for each in defense.constraints if each.changes_pixels]):
            return {ALL: np.zeros(view.rgb.shape[2:], bool)}
        (replaced,) = defense._clamped(channels_last(view.rgb), depth)[1]
        groups = {kind: [each for each in replaced if each.kind == kind] for kind in kinds}
        return {kind: changed_pixels(group) for kind, group in (groups | {ALL: replaced}).items()}

    def for_frame(self, footprint: np.ndarray) -> Self:
        return self  # it keeps no state

    def check_frame(self, frame: Frame) -> None:
        refuse_if_fitted_on(self.profile, frame)

    def warnings(self, frames: Sequence[Frame]) -> list[str]:
        return suitability_warnings(self.profile, frames)

    def _clamped(
        self, x: np.ndarray, depth: Depth | None
    ) -> tuple[np.ndarray, list[list[Replacement]]]:
        return clamp_batch(self.constraints, np.asarray(x), self.options.depth_encoding, depth)

    def _running(self, view: View) -> tuple[Self, Depth | None]:
        """Itself or, on a frame without depth, its fallback; and that depth."""
        depth = self._depth(view)
        return self if depth else self.fallback(), depth

    def _masks(self) -> list[PatchMask]:
        return [each for each in self.constraints if isinstance(each, PatchMask)]

    def _depth(self, view: View) -> Depth | None:
        depth, encoding = view.depth, self.options.depth_encoding
        if depth and not view.known_depth and encoding != "auto":
            return Depth.of(depth.values, encoding)
        return depth

    def estimate_gradient(self, x: np.ndarray, grad: np.ndarray) -> np.ndarray:
        """The gradient at `x`, from that at the defended batch. Both have the same layout."""
        if _channels_first(x):
            return super().estimate_gradient(x, grad)
        first = (array.transpose(0, 3, 1, 2) for array in (x, grad))
        return super().estimate_gradient(*first).transpose(0, 2, 3, 1)

    def set_params(self, **options: Any) -> None:
        """Change some `Options`."""
        self.options = parse(Options, self.options.model_dump() | options, type(self).__name__)
        self._apply_fit, self._apply_predict = self.options.apply_fit, self.options.apply_predict


class _OneConstraint(DistributionClamp):
    """Takes its constraint's settings as keyword arguments, beside the options."""

    constraint: ClassVar[type[AnyConstraint]]

    def __init__(
        self,
        profile: Profile | str | Path | None = None,
        *,
        fit_on: FitOn | None = None,
        **settings: Any,
    ) -> None:
        options = {key: settings[key] for key in settings if key in Options.model_fields}
        own = {key: settings[key] for key in settings if key not in options}
        choice: Mapping[str, Any] = own | {"kind": self.constraint().kind}
        super().__init__(profile, fit_on=fit_on, constraints=[choice], **options)


class DCTConstraint(_OneConstraint):
    """Blacks out a rectangle of fine detail that holds no depth edge. Settings: `DCT`."""

    constraint = DCT


class HSVConstraint(_OneConstraint):
    """Blacks out pixels amid many saturated hues. Settings: `HSV`."""

    constraint = HSV


class ColorAnomalyConstraint(_OneConstraint):
    """Moves rare colours to the nearest common one. Needs `profile` or `fit_on`."""

    constraint = ColorAnomaly


def _channels_first(x: np.ndarray) -> bool:
    return np.ndim(x) == 4 and np.shape(x)[3] not in (3, 6) and np.shape(x)[1] in (3, 6)
