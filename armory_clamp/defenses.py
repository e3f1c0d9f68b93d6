"""The constraints as ART preprocessors, with BPDA backward passes."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch
from art.estimators.estimator import BaseEstimator
from torch import Tensor

from armory_clamp.constraints import DCT, HSV, AnyConstraint, ColorAnomaly, Constraint
from armory_clamp.constraints.arrays import clamp_batch
from armory_clamp.constraints.pipeline import Replacement
from armory_clamp.constraints.profile import Profile
from armory_clamp.constraints.selection import Choice, FitOn, select_profile
from armory_clamp.depth import ChannelEncoding
from armory_clamp.settings import Settings, parse

__all__ = [
    "ColorAnomalyConstraint",
    "DCTConstraint",
    "DistributionClamp",
    "HSVConstraint",
    "defend",
]


class Options(Settings):
    """What every defense takes besides its constraints."""

    backward: Literal["identity", "masked"] = "identity"
    depth_encoding: ChannelEncoding = "auto"
    apply_fit: bool = False
    apply_predict: bool = True
    device_type: Literal["cpu", "gpu"] = "gpu"


class _Bpda(torch.autograd.Function):
    """The true defense forward. Backward, the gradient as it came or without replaced pixels."""

    @staticmethod
    def forward(context: Any, x: Tensor, defense: "DistributionClamp") -> Tensor:
        defended, replacements = defense.explain(x.detach().permute(0, 2, 3, 1).cpu().numpy())
        context.replaced = replacements if defense.options.backward == "masked" else []
        return torch.from_numpy(defended).permute(0, 3, 1, 2).to(x.device)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        gradient = gradients[0].clone() if context.replaced else gradients[0]
        for index, replacements in enumerate(context.replaced):
            for replacement in replacements:
                rows, columns = np.divmod(replacement.pixels, gradient.shape[3])
                gradient[index, :3, torch.from_numpy(rows), torch.from_numpy(columns)] = 0
        return gradient, None


class DistributionClamp(PreprocessorPyTorch):
    """Runs constraints in order on frames of 3 (RGB) or 6 (RGB, depth) channels in 0-1.

    profile: a `Profile` or the path of one.
    fit_on: instead, data to fit the paper's preset on. The result is cached.
    constraints: which to run, in order, each as a kind (`"dct"`) or as settings with a kind
        (`{"kind": "dct", "min_area": 2000}`). Settings override those of the profile.
    options: see `Options`.
    """

    params: ClassVar[list[str]] = ["backward", "depth_encoding"]

    def __init__(
        self,
        profile: Profile | str | Path | None = None,
        *,
        fit_on: FitOn | None = None,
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
        self.profile = select_profile(profile, fit_on, constraints, owner)

    def __call__(self, x: np.ndarray, y: Any = None) -> tuple[np.ndarray, Any]:
        """Defend an NxHxWxC batch. NxCxHxW works too, unless W is 3 or 6."""
        if _channels_first(x):
            return self.explain(x.transpose(0, 2, 3, 1))[0].transpose(0, 3, 1, 2), y
        return self.explain(x)[0], y

    def forward(self, x: Tensor, y: Any = None) -> tuple[Tensor, Any]:
        """Defend an NxCxHxW batch, as estimators pass it, with the BPDA gradient attached."""
        return _Bpda.apply(x, self), y

    def explain(self, x: np.ndarray) -> tuple[np.ndarray, list[list[Replacement]]]:
        """Defend an NxHxWxC batch, and say what each constraint replaced in each frame."""
        return clamp_batch(self.profile.constraints, np.asarray(x), self.options.depth_encoding)

    def estimate_gradient(self, x: np.ndarray, grad: np.ndarray) -> np.ndarray:
        if _channels_first(x):
            return super().estimate_gradient(x, grad)
        first = (array.transpose(0, 3, 1, 2) for array in (x, grad))
        return super().estimate_gradient(*first).transpose(0, 2, 3, 1)

    def set_params(self, **options: Any) -> None:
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


def defend(
    estimator: BaseEstimator, profile: Profile | str | Path, **options: Any
) -> BaseEstimator:
    """An estimator that shares `estimator`'s model and applies `profile` to every input."""
    defenses = [*(estimator.preprocessing_defences or ()), DistributionClamp(profile, **options)]
    return with_defenses(estimator, defenses)


def with_defenses(estimator: BaseEstimator, defenses: Sequence[Any]) -> BaseEstimator:
    """An estimator with the same model and exactly these preprocessing defenses."""
    twin = copy.copy(estimator)
    twin.preprocessing_operations = []  # ART refills this list in place
    twin.set_params(preprocessing_defences=list(defenses) or None)
    return twin


def active_clamps(estimator: BaseEstimator) -> list[DistributionClamp]:
    defenses = estimator.preprocessing_defences or ()
    return [d for d in defenses if isinstance(d, DistributionClamp) and d.apply_predict]


def active_constraints(estimator: BaseEstimator) -> list[Constraint]:
    return [c for clamp in active_clamps(estimator) for c in clamp.profile.constraints]


def _channels_first(x: np.ndarray) -> bool:
    return np.ndim(x) == 4 and np.shape(x)[3] not in (3, 6) and np.shape(x)[1] in (3, 6)
