"""Building a plan's defenses and attacks."""

import inspect
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from armory_clamp._support.errors import InputError
from armory_clamp._support.imports import parameters_of
from armory_clamp._support.seeds import seeded
from armory_clamp.attacks.base import Attack, Budget
from armory_clamp.attacks.batches import objects_of
from armory_clamp.attacks.foreign import as_attack
from armory_clamp.attacks.threats import Threat
from armory_clamp.datasets.base import Source
from armory_clamp.defenses.adapt import as_defense
from armory_clamp.defenses.base import Defense
from armory_clamp.defenses.defended import Defended
from armory_clamp.evaluation.expansion import expanded_attacks
from armory_clamp.evaluation.plan import AttackEntry, DefenseEntry, Plan
from armory_clamp.frame import Frame, Objects

# Gives the frames to fit on: the study's own for None, or else those at these paths.
FittingFrames = Callable[[list[str | Path] | None], list[Source]]


@dataclass(frozen=True)
class ThreatenedAttack:
    """An attack in its threat model. `targeter` is one of Armory's, which makes targets."""

    attack: Attack
    threat: Threat
    use_label: bool = False
    targeter: Any = None

    def target(self, frame: Frame) -> Objects | None:
        """What the attack is told: a target, the true objects, or nothing."""
        if self.targeter is None or frame.site is None:
            return frame.objects if self.use_label else None
        site = frame.site.to_metadata()
        arguments: list[Any] = [[vars(frame.objects)], [site]]
        # Armory's targeters draw from NumPy's global generator, and only some take the site.
        takes_site = len(parameters_of(self.targeter.generate)) > 1
        with seeded(zlib.crc32(np.asarray(site["gs_coords"]).tobytes())):
            (target,) = self.targeter.generate(*(arguments if takes_site else arguments[:1]))
        return objects_of(target, frame.classes)


def build_defense(
    name: str, entry: DefenseEntry, fitting_frames: FittingFrames, detector: Defended
) -> Defense:
    """One that takes `fit_on`, and is given no profile, is fitted on the study's frames.

    If it also takes `for_detector`, it is given the detector.
    """
    section, found = f"defenses.{name}", entry.find(f"defenses.{name}")
    if entry.given is None and _is_a_builder(found, entry):
        more: dict[str, Any] = {}
        if named := entry.kwargs.get("fit_on"):
            more["fit_on"] = fitting_frames([named] if isinstance(named, str | Path) else named)
        elif _takes_frames(entry) and (sources := fitting_frames(None)):
            more["fit_on"] = sources
        if more and "for_detector" in _parameters(found):
            more["for_detector"] = detector
        found = entry.build(section, **more)
    elif entry.kwargs:
        found = partial(found, **entry.kwargs)
    try:
        return as_defense(found, entry.depth)
    except InputError as error:
        raise InputError(f"{section}: {error}") from None


def needs_fitting_frames(plan: Plan) -> bool:
    """Whether a defense, or a universal patch, must be fitted on frames that are not scored."""
    kinds = [entry.find("attacks") for entry in expanded_attacks(plan).values()]
    is_universal = any(hasattr(kind, "fit") and getattr(kind, "patch", 0) is None for kind in kinds)
    return is_universal or any(_takes_frames(each) for each in plan.defenses.values() if each)


def _takes_frames(entry: DefenseEntry) -> bool:
    """Whether it would be fitted on the study's frames."""
    if entry.given is not None or entry.args or {"profile", "fit_on"} & entry.kwargs.keys():
        return False
    return "fit_on" in _parameters(entry.find("defenses"))


def build_attack(
    name: str, entry: AttackEntry, detector: Defended, budget: Budget
) -> ThreatenedAttack:
    """The attack keeps to `budget`, and moves depth if its threat lets it."""
    section, threat = f"attacks.{name}", entry.threat
    try:
        attack = as_attack(entry.find(section), detector, entry.kwargs, entry.generate_kwargs)
    except InputError as error:
        raise InputError(f"{section}: {str(error).removeprefix(f'{section}: ')}") from None
    if attack.moves_depth and not threat.depth_metres:
        threat = threat.model_copy(update={"depth_metres": "dataset"})
    attack = attack.within(replace(budget, moves_depth=bool(threat.depth_metres)))
    targeter = entry.targeted_labels and entry.targeted_labels.build(f"{section}.targeted_labels")
    if targeter and threat.is_searched:
        raise InputError(f"{section}: `targeted_labels` needs a fixed site, not {threat}")
    if entry.kwargs.get("targeted") and not (targeter or entry.use_label):
        raise InputError(f"{section}: a targeted attack needs `targeted_labels`")
    return ThreatenedAttack(attack, threat, entry.use_label, targeter)


def _is_a_builder(found: Any, entry: DefenseEntry) -> bool:
    """A class is, and so is a function unless it has a parameter left over for the pixels."""
    if not inspect.isfunction(found):
        return isinstance(found, type)
    needed = [
        name
        for name, parameter in _parameters(found).items()
        if parameter.default is parameter.empty
        and parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    return set(needed[len(entry.args) :]) <= {*entry.kwargs, "fit_on", "for_detector"}


def _parameters(builder: Any) -> dict[str, inspect.Parameter]:
    try:
        return dict(parameters_of(builder))
    except TypeError, ValueError:  # built in, or not callable
        return {}
