"""From what a user names (a profile, data to fit on, constraints) to one profile."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from armory_clamp.constraints import AnyConstraint, Constraint
from armory_clamp.constraints.calibration import PRESETS, Pictures, cached_profile
from armory_clamp.constraints.profile import Profile
from armory_clamp.datasets import FrameFolder
from armory_clamp.errors import InputError
from armory_clamp.settings import parse

Choice = str | Mapping[str, Any] | Constraint
FitOn = str | Path | Sequence[str | Path | Pictures]

_KINDS = {kind().kind: kind for kind in get_args(AnyConstraint)}


def select_profile(
    profile: Profile | str | Path | None,
    fit_on: FitOn | None,
    choices: Sequence[Choice] | None,
    owner: str,
) -> Profile:
    if profile is not None and fit_on is not None:
        raise InputError(f"{owner}: give `profile` or `fit_on`, not both")
    if isinstance(profile, str | Path):
        profile = Profile.load(profile)
    constraints = profile.constraints if profile else PRESETS["paper"]
    if choices is not None:
        if isinstance(choices, str | Mapping):
            raise InputError(f"{owner}: constraints: expected a list")
        constraints = tuple(_choose(choice, constraints, owner) for choice in choices)
    if fit_on is not None:
        named = [fit_on] if isinstance(fit_on, str | Path) else fit_on
        if not named:
            raise InputError(f"{owner}: fit_on: names no data")
        sources = [FrameFolder(s) if isinstance(s, str | Path) else s for s in named]
        return cached_profile(sources, constraints)
    fitted_on = profile.fitted_on if profile else ()
    return parse(Profile, {"constraints": constraints, "fitted_on": fitted_on}, owner)


def _choose(choice: Choice, available: Sequence[AnyConstraint], owner: str) -> AnyConstraint:
    settings = {"kind": choice} if isinstance(choice, str) else dict(choice)
    kind = settings.get("kind")
    if kind not in _KINDS:
        raise InputError(f"{owner}: unknown constraint {kind!r}; choose from {', '.join(_KINDS)}")
    stored = next((dict(c) for c in available if c.kind == kind), {})
    return parse(_KINDS[kind], stored | settings, f"{owner}: {kind}")
