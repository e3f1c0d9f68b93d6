"""What a study is: defenses and attacks by name. `docs/studies.md` explains each setting."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from armory_clamp.components import Component
from armory_clamp.settings import Settings, unknown_setting

NONE = "none"  # the defense
CLEAN = "clean"  # the attack

Figure = Literal[
    "map",
    "disappearance_rate",
    "hallucinations_per_image",
    "misclassification_rate",
    "true_positive_rate",
    "training_pixels",
    "pixels",
    "map_drop",
    "valid_bins",
]


class DefenseEntry(Component):
    module: str = "armory_clamp.defenses"
    depth: bool = False


class AttackEntry(Component):
    module: str = "armory_clamp.attacks"
    against: list[str] | None = None
    use_label: bool = False


class PaperRow(Settings):
    """Published figures, to show beside a cell's."""

    defense: str
    attack: str
    figures: dict[Figure, float]


class Plan(Settings):
    title: str = "Study"
    defenses: dict[str, DefenseEntry | None] = Field(default={})
    attacks: dict[str, AttackEntry] = Field(default={})
    fit_on: list[Path] = Field(default=[])
    fit_split: str | None = None
    training_pixels: bool = False
    paper: list[PaperRow] = Field(default=[])
    records: Path | None = None
    resume: bool = True

    @model_validator(mode="after")
    def _names_agree(self) -> Self:
        if CLEAN in self.attacks:
            raise ValueError(f"attacks: {CLEAN!r} names the frames without a patch")
        if any((entry is None) != (name == NONE) for name, entry in self.defenses.items()):
            raise ValueError(f"defenses: {NONE!r} must be null, and no other may be")
        if self.fit_on and self.fit_split:
            raise ValueError("give `fit_on` or `fit_split`, not both")
        if self.training_pixels and not (self.fit_on or self.fit_split):
            raise ValueError("training_pixels needs `fit_on` or `fit_split`")
        for attack, entry in self.attacks.items():
            for name in entry.against or ():
                if name not in self.defense_names:
                    fault = unknown_setting(name, self.defense_names).replace("setting", "defense")
                    raise ValueError(f"attacks.{attack}.against: {fault}")
        return self

    @property
    def defense_names(self) -> list[str]:
        """The undefended model is always there, as the reference."""
        return [NONE, *(name for name in self.defenses if name != NONE)]

    def targets(self, attack: str) -> list[str]:
        """The defenses that `attack` runs against."""
        against = self.attacks[attack].against
        listed = (list(self.defenses) or [NONE]) if against is None else against
        return [name for name in self.defense_names if name in listed]
