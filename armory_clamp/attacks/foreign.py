"""Other people's ART attacks, as the engine wants an attack."""

import copy
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from art.estimators.estimator import BaseEstimator

from armory_clamp._support.errors import InputError
from armory_clamp._support.imports import blaming
from armory_clamp._support.seeds import seeded
from armory_clamp.attacks.base import Access, Attack, Budget, Staged, Winner, most_harmful
from armory_clamp.attacks.loop import PatchAttack
from armory_clamp.attacks.trace import Trace
from armory_clamp.defenses.defended import Defended
from armory_clamp.frame import Frame, Objects
from armory_clamp.models.estimator import as_estimator


@dataclass(frozen=True)
class ArtAttack:
    """`build(estimator, **kwargs)` gives an attack whose `generate` takes `y_patch_metadata`."""

    build: Callable[..., Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    generate_kwargs: dict[str, Any] = field(default_factory=dict)
    access: Access = "white"
    ignores_defenses = moves_depth = False
    batch_size = None
    fitting_frames, aims = 0, 1
    places = 3  # each costs a whole run

    @property
    def steps(self) -> int | None:
        return self.kwargs.get("max_iter")

    def within(self, budget: Budget) -> Self:
        cut = budget.one_step and self.steps
        return replace(self, kwargs=self.kwargs | {"max_iter": 1}) if cut else self

    def fit_patch(
        self, frames: Sequence[Frame], detector: Defended, targets: Sequence[Objects | None]
    ) -> tuple[np.ndarray, Trace]:
        raise NotImplementedError("it makes a patch for each frame")

    def perturb(
        self,
        frame: Frame,
        detector: Defended,
        target: Objects | None,
        patch: np.ndarray | None = None,
    ) -> tuple[np.ndarray, None]:
        x, sites = frame.as_input()[None], [frame.site.to_metadata()] if frame.site else None
        for site in sites or ():  # Armory's attacks size arrays with the corners
            site["gs_coords"] = np.rint(site["gs_coords"]).astype(np.int64)
        y = target and [vars(target) | {"scores": np.ones(len(target.labels), np.float32)}]
        with seeded(zlib.crc32(frame.levels().tobytes())):
            attack = self.build(as_estimator(detector), **self.kwargs)
            attacked = attack.generate(x.copy(), y, y_patch_metadata=sites, **self.generate_kwargs)
        if np.shape(attacked) != x.shape or not np.isfinite(attacked).all():
            raise InputError(f"the attack must return finite frames of shape {x.shape}")
        return np.rint(np.clip(attacked[0], 0, 1) * 255).astype(np.uint8), None

    def perturb_best(
        self, staged: Sequence[Staged], target: Objects | None, patch: np.ndarray | None = None
    ) -> Winner:
        return most_harmful(self, staged, target, patch)


@dataclass(frozen=True)
class _Rebound:
    """Copies of a built attack, each with another estimator in place of the one that it had."""

    attack: Any
    placeholder: object

    @classmethod
    def of(cls, attack: Any) -> Self:
        placeholder: list[None] = []
        held = {id(attack.estimator): placeholder} if getattr(attack, "estimator", None) else {}
        return cls(copy.deepcopy(attack, held), placeholder)

    def __call__(self, estimator: BaseEstimator) -> Any:
        return copy.deepcopy(self.attack, {id(self.placeholder): estimator})


def as_attack(
    given: Any, detector: Defended, kwargs: dict[str, Any], generate_kwargs: dict[str, Any]
) -> Attack:
    """From an ART attack, or from its class and `kwargs`. Its settings are tried on `detector`."""
    is_built = hasattr(given, "generate") and not isinstance(given, type)
    name = getattr(given, "__name__", type(given).__name__)
    if is_built and kwargs:
        raise InputError(f"{name}: is already built, so it takes no `kwargs`")
    with blaming(name), seeded(0):
        attack = given if is_built else given(as_estimator(detector), **kwargs)
    if isinstance(attack, PatchAttack):
        if generate_kwargs:
            raise InputError(f"{name}: takes no `generate_kwargs`")
        return attack
    if not hasattr(attack, "generate"):
        raise InputError(f"{name}: is not an ART attack, since it has no `generate`")
    return ArtAttack(_Rebound.of(attack) if is_built else given, kwargs, generate_kwargs)
