"""The settings of the one loop. `docs/attacks.md` explains each."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from armory_clamp._support.components import Component
from armory_clamp._support.settings import Settings
from armory_clamp.attacks.objectives import Objective
from armory_clamp.attacks.steps import Schedule, StepName


class AttackSettings(Settings):
    """The defaults are the paper's."""

    max_iter: NonNegativeInt = 100
    learning_rate: NonNegativeFloat = 0.05
    step: StepName = "sign"
    schedule: Schedule = "constant"
    restarts: PositiveInt = 1
    keep: Literal["last", "best"] = "last"
    judge_every: PositiveInt = 10

    objective: Objective = "detector"
    targeted: bool = False
    cell: int = Field(default=20, ge=4)
    evasion: NonNegativeFloat = 0
    total_variation: NonNegativeFloat = 0
    printability: NonNegativeFloat = 0

    transfer: bool = False
    surrogate: Component | None = None
    backward: Literal["own", "identity", "auto"] = "own"

    brightness_range: tuple[NonNegativeFloat, NonNegativeFloat] = (1.0, 1.0)
    brightness_on: Literal["frame", "patch"] = "frame"
    pose: float = Field(default=0, ge=0, le=0.5)
    noise: NonNegativeFloat = 0
    sample_size: PositiveInt = 1
    random_samples: PositiveInt = 1
    hold_draws: PositiveInt = 1

    seed: NonNegativeInt = 0
    batch_size: PositiveInt | None = None
    windowed: bool = True
    verbose: bool = False

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.brightness_range[0] > self.brightness_range[1]:
            raise ValueError("brightness_range must be (low, high)")
        if self.targeted and self.objective != "detector":
            raise ValueError("targeted needs the objective 'detector'")
        if self.restarts > 1 and self.keep == "last":
            raise ValueError("restarts need `keep` to be 'best'")
        return self
