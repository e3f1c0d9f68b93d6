"""The default audit's main attack: many aims at once, of which the best gets the steps."""

from typing import Any

import numpy as np
from pydantic import Field, PositiveInt

from armory_clamp.attacks.base import Staged
from armory_clamp.attacks.composed import ComposedPatch, ComposedSettings
from armory_clamp.attacks.trace import Trace
from armory_clamp.defenses.defended import Defended
from armory_clamp.frame import Frame, Objects

_ENTRANTS: list[dict[str, Any]] = [
    {"objective": "hallucinate"},
    {"objective": "lure"},
    {"objective": "hallucinate", "cell_scale": 1.6},
    {"objective": "hide"},
]
_ON_OBJECTS: list[dict[str, Any]] = [
    {"objective": "hallucinate"},
    {"objective": "hide"},
    {"objective": "relabel"},
    {"objective": "armory_clamp.attacks.ranking.Outranking"},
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

    def variants(self, on_object: bool) -> list[dict[str, Any]]:
        return self.settings.entrants_on_objects if on_object else self.settings.entrants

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
