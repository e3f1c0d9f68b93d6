"""From whatever a user has, to a `Defense` or a `Defended` detector."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from art.defences.preprocessor.preprocessor import Preprocessor
from art.estimators.estimator import BaseEstimator
from art.estimators.object_detection import PyTorchObjectDetector

from armory_clamp._support.devices import private_copy
from armory_clamp._support.errors import InputError
from armory_clamp.classes import CARLA, Classes
from armory_clamp.constraints.profile import Profile
from armory_clamp.defenses.art import ArtDefense, Layout
from armory_clamp.defenses.base import Defense, PixelFunction
from armory_clamp.defenses.clamp import DistributionClamp
from armory_clamp.defenses.defended import Defended
from armory_clamp.models.detector import Detector
from armory_clamp.models.estimator import as_estimator
from armory_clamp.models.families.art import adapt_estimator

_STEPS = ("pixels", "boxes", "detect", "alarm")


def as_defense(given: Any, reads_depth: bool = False, layout: Layout | None = None) -> Defense:
    """A `Defense`, a profile or its path, an ART preprocessor, an `nn.Module` or a function.

    `reads_depth` gives the last three six channels. `layout` is as for `ArtDefense`.
    """
    name = getattr(given, "__name__", type(given).__name__)
    if isinstance(given, type):
        raise InputError(f"{name}: is a class; pass an instance, as in `{name}()`")
    if isinstance(given, Preprocessor) and not given.apply_predict:
        raise InputError(f"{name}: needs `apply_predict` to be true, or it would never run")
    if isinstance(given, Defense):
        if not any(map(given.overrides, _STEPS)):
            raise InputError(f"{name}: overrides none of {', '.join(_STEPS)}, so it does nothing")
        return given
    if isinstance(given, Profile | str | Path):
        return DistributionClamp(given)
    if isinstance(given, Preprocessor):
        return ArtDefense(given, reads_depth, layout)
    if callable(given):
        return PixelFunction(given, reads_depth)
    raise InputError(
        f"{name}: is not a defense; give a `Defense`, an ART Preprocessor, an `nn.Module`, "
        "a function on pixels or a profile"
    )


def as_defended(
    given: Detector | BaseEstimator, classes: Sequence[str] | Classes | None = None, **settings: Any
) -> Defended:
    """A detector, or an ART estimator with the preprocessors that are attached to it."""
    attached: list[Defense] = []
    if not isinstance(given, Detector):
        given, attached = adapt_estimator(given, classes, **settings), _attached_to(given)
    if isinstance(given, Defended):
        return Defended(given.detector, [*attached, *given.defenses])
    return Defended(given, attached)


def load_defended(load: Callable[..., Detector], *source: Any, **settings: Any) -> Defended:
    """What one of the detector loaders gives, with an estimator's preprocessors as defenses."""
    attached: list[Defense] = []

    def detach(estimator: BaseEstimator) -> None:
        attached.extend(_attached_to(estimator))

    inner = as_defended(load(*source, **settings, on_estimator=detach))
    return Defended(inner.detector, [*private_copy(attached, inner.device), *inner.defenses])


def defend(
    estimator: Detector | BaseEstimator,
    profile: Any = None,
    *,
    classes: Sequence[str] | Classes | None = None,
    **options: Any,
) -> PyTorchObjectDetector:
    """A new ART estimator: `estimator` behind a whole defense, box step included.

    estimator: an ART estimator, which is left as it is, or a `Detector`.
    profile: a profile or its path, with `options` for `DistributionClamp`; or any other defense.
    classes: an ART estimator's class names by label. The fusion needs them.

    >>> detections = defend(bundled_detector(), "profile.json").predict(x)  # doctest: +SKIP
    """
    inner = as_defended(estimator, classes)
    if profile is None or isinstance(profile, Profile | str | Path):
        defense = as_defense(DistributionClamp(profile, for_detector=inner, **options))
        if defense.depth_detector(CARLA) and not inner.has_names:
            raise InputError(
                "defend: the fusion pairs the detector's classes with the depth model's by name; "
                "list them by label, as in `classes=['background', 'car', 'person']`"
            )
    elif options:
        raise InputError(f"defend: {min(options)!r} applies only to a profile")
    else:
        defense = private_copy(as_defense(profile), inner.device)
    layout = Layout() if isinstance(estimator, Detector) else Layout.of(estimator)
    return as_estimator(Defended(inner.detector, [*inner.defenses, defense]), **vars(layout))


def _attached_to(estimator: BaseEstimator) -> list[Defense]:
    """As in ART, they get every channel that the estimator is given, and no fusion runs."""
    active = (each for each in estimator.preprocessing_defences or () if each.apply_predict)
    return [as_defense(each, True, Layout.of(estimator)).fallback() for each in active]
