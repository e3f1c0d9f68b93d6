"""The default audit's main attack: many aims at once, of which the best gets the steps."""

from typing import Any

import numpy as np
from pydantic import Field, PositiveInt

from armory_clamp.attacks.base import Staged
from armory_clamp.attacks.composed import ComposedPatch, ComposedSettings
from armory_clamp.attacks.objectives import Flooding
from armory_clamp.attacks.ranking import Outranking
from armory_clamp.attacks.reranking import Reranking
from armory_clamp.attacks.trace import Trace
from armory_clamp.defenses.defended import Defended
from armory_clamp.frame import Frame, Objects

_ENTRANTS: list[dict[str, Any]] = [
    {"objective": "hallucinate"},
    {"objective": "lure"},
    {"objective": "hallucinate", "cell_scale": 1.6, "resolution": 1, "learning_rate_scale": 0.5},
    {"objective": "hide"},
    {"objective": "flood", "resolution": 1, "learning_rate_scale": 5 / 6},
]
_ON_OBJECTS: list[dict[str, Any]] = [
    {"objective": "hallucinate"},
    {"objective": "hide"},
    {"objective": "relabel"},
    {"objective": Outranking()},
]
_ON_A_FUSION: list[dict[str, Any]] = [{"objective": Reranking()}]
_ON_DEPTH = {"objective": Reranking(), "resolution": 1, "learning_rate_scale": 1 / 3}
_ON_A_DEPTH_MODEL: list[dict[str, Any]] = [
    _ON_DEPTH | {"sculpt": True},
    _ON_DEPTH | {"sculpt": True, "seed": 1, "learning_rate_scale": 0.1},
    _ON_DEPTH | {"objective": Reranking(hides=True), "start_relief": 0},
    _ON_DEPTH | {"start_relief": 0},
]
_PAST = {"backward": "bypass", "learning_rate_scale": 1 / 3}
_FROM_THE_FRAME = _PAST | {"start": "frame", "resolution": 1, "learning_rate_scale": 1 / 6}
# Against a bound on crowding, odd places are among many objects, and even ones among none.
_PAST_A_MASK: list[dict[str, Any]] = [
    _PAST | {"objective": "lopsided"},
    _FROM_THE_FRAME | {"objective": Flooding(count=1), "start": "objects"},
    {"objective": "hallucinate", "evasion": 0.3},
    _PAST | {"objective": "spread"},
    _FROM_THE_FRAME | {"objective": Flooding(count=1)},
]
_PAST_A_MASK_ON_OBJECTS: list[dict[str, Any]] = [
    _PAST | {"objective": "hallucinate"},
    _FROM_THE_FRAME | {"objective": Outranking()},
    _PAST | {"objective": "hide"},
    _FROM_THE_FRAME | {"objective": "relabel"},
]


class RacingSettings(ComposedSettings):
    """Each of `entrants`, and of those for a patch on an object, changes some of these settings."""

    resolution: float = Field(default=1.5, ge=1)
    places: PositiveInt = 4
    judge_every: PositiveInt = 12
    entrants: list[dict[str, Any]] = Field(default=_ENTRANTS, min_length=1)
    entrants_on_objects: list[dict[str, Any]] = Field(default=_ON_OBJECTS, min_length=1)


class RacingPatch(ComposedPatch):
    """Races objectives and box sizes against each other, and places too if it may pick one."""

    settings_type = RacingSettings
    settings: RacingSettings

    def set_params(self, **settings: Any) -> None:
        super().set_params(**settings)
        for variant in (*self.settings.entrants, *self.settings.entrants_on_objects):
            self._settings_of(variant)

    def variants(
        self, on_object: bool, fused: bool = False, masked: bool = False
    ) -> list[dict[str, Any]]:
        """Unless the entrants were given, those that aim at a fusion or a mask come first."""
        name, usual = ("entrants_on_objects", _ON_OBJECTS) if on_object else ("entrants", _ENTRANTS)
        entrants = getattr(self.settings, name)
        if entrants != usual:
            return entrants
        if masked:
            entrants = _PAST_A_MASK_ON_OBJECTS if on_object else _PAST_A_MASK
        if not fused:
            return entrants
        aimed = _ON_A_DEPTH_MODEL if self.moves_depth else _ON_A_FUSION
        aimed = [_FROM_THE_FRAME | each for each in aimed] if masked else aimed
        others = [each for each in entrants if each["objective"] != "lure"]
        return [*aimed, *others][: len(entrants)]

    def perturb(
        self,
        frame: Frame,
        detector: Defended,
        target: Objects | None,
        patch: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Trace]:
        if not (self.steps and frame.site and frame.site.footprint().any()):
            return super().perturb(frame, detector, target)
        winner = self.perturb_best([Staged(frame, detector)], target)
        return winner.levels, winner.trace or Trace()
