"""The settings of the one loop. `docs/attacks.md` explains each."""

from typing import Any, Literal, Self

import numpy as np
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from armory_clamp._support.components import Component
from armory_clamp._support.imports import find
from armory_clamp._support.settings import Settings
from armory_clamp.attacks.objectives import OBJECTIVES, Objective
from armory_clamp.attacks.optimisers import OPTIMISERS, Optimiser, Schedule
from armory_clamp.models.windowed.window import Windowing
from armory_clamp.site import Outline, opacity

Backward = Literal["own", "identity", "auto", "bypass"]


class AttackSettings(Settings):
    """What every attack takes. The defaults are the paper's."""

    max_iter: NonNegativeInt = 100
    learning_rate: NonNegativeFloat = 0.05
    learning_rate_scale: float = Field(default=1, gt=0, le=1)
    step: Any = "sign"
    schedule: Schedule = "constant"
    restarts: PositiveInt = 1
    keep: Literal["last", "best"] = "last"
    judge_every: PositiveInt = 10
    places: PositiveInt = 6

    objective: Any = "detector"
    targeted: bool = False
    cell: int | None = Field(default=None, ge=4)
    cell_scale: PositiveFloat = 1
    evasion: NonNegativeFloat = 0
    total_variation: NonNegativeFloat = 0
    printability: NonNegativeFloat = 0

    transfer: bool = False
    surrogate: Component | None = None
    backward: Backward = "own"

    outline: Outline = "square"
    feather: float = Field(default=0, ge=0, le=1)

    brightness_range: tuple[NonNegativeFloat, NonNegativeFloat] = (1.0, 1.0)
    brightness_on: Literal["frame", "patch"] = "frame"
    pose: float = Field(default=0, ge=0, le=0.5)
    noise: NonNegativeFloat = 0
    sample_size: PositiveInt = 1
    random_samples: PositiveInt = 1
    hold_draws: PositiveInt = 1

    seed: NonNegativeInt = 0
    batch_size: PositiveInt | None = None
    windowed: Windowing = "cut"
    verbose: bool = False

    def opacity(self) -> np.ndarray | None:
        """The patch's shape, unless it is a plain square."""
        is_plain = self.outline == "square" and not self.feather
        return None if is_plain else opacity((128, 128), self.outline, self.feather)

    @field_validator("step", "objective")
    @classmethod
    def _named_or_given(cls, given: Any, about: ValidationInfo) -> Any:
        """One of ours stays a name. A dotted path becomes what it names."""
        field, ours = (
            str(about.field_name),
            OPTIMISERS if about.field_name == "step" else OBJECTIVES,
        )
        if isinstance(given, str) and "." in given:
            module, _, name = given.rpartition(".")
            return find(module, name, field)
        if isinstance(given, str) and given not in ours:
            raise ValueError(f"choose from {', '.join(ours)}, or give a dotted path, not {given!r}")
        if not isinstance(given, str | Optimiser | Objective) and not callable(given):
            raise ValueError(f"expected a name, a dotted path or an object, not {given!r:.60}")
        return given

    @model_validator(mode="after")
    def _agree(self) -> Self:
        for name in ("learning_rate", "noise"):
            if (size := getattr(self, name)) > 1:
                raise ValueError(
                    f"{name} is on a scale of 0-1, so {size:g} levels of 255 are {size / 255:.3g}"
                )
        if self.brightness_range[0] > self.brightness_range[1]:
            raise ValueError("brightness_range must be (low, high)")
        if self.targeted and self.objective != "detector":
            raise ValueError("targeted needs the objective 'detector'")
        if self.restarts > 1 and self.keep == "last":
            raise ValueError("restarts need `keep` to be 'best'")
        return self
