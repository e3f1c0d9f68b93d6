"""What a study is: defenses and attacks by name. `docs/studies.md` explains each setting."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from armory_clamp._support.components import Component
from armory_clamp._support.settings import Settings, unknown_setting
from armory_clamp.attacks.catalogue import CATALOGUE
from armory_clamp.attacks.threats import Threat
from armory_clamp.evaluation.study_results import CLEAN, NONE, PaperRow


class DefenseEntry(Component):
    module: str = "armory_clamp.defenses"
    depth: bool = False


class AttackEntry(Component):
    module: str = "armory_clamp.attacks"
    against: list[str] | None = None
    use_label: bool = False
    threat: Threat = Threat()


class RaySettings(Settings):
    """`threads` and `gpus` are each worker's."""

    address: str | None = None
    workers: PositiveInt | None = None
    threads: PositiveInt = 1
    gpus: float | None = Field(default=None, ge=0, le=1)


class Plan(Settings):
    title: str = "Study"
    defenses: dict[str, DefenseEntry | None] = Field(default={})
    attacks: dict[str, AttackEntry] = Field(default={})
    threats: list[Threat] = Field(default=[Threat()], min_length=1)
    max_iter: PositiveInt | None = None
    fit_on: list[Path] = Field(default=[])
    fit_split: str | None = None
    training_pixels: bool = False
    paper: list[PaperRow] = Field(default=[])
    records: Path | None = None
    resume: bool = True
    ray: RaySettings | None = None

    @field_validator("attacks", mode="before")
    @classmethod
    def _from_catalogue(cls, given: Any) -> Any:
        """A name stands for a ready-made attack, and `like` starts from one."""
        if isinstance(given, list) and all(isinstance(name, str) for name in given):
            given = {name: name for name in given}
        if not isinstance(given, dict):
            return given
        entries = {}
        for name, entry in given.items():
            entry = {"like": entry} if isinstance(entry, str) else entry
            if isinstance(entry, dict) and "like" in entry:
                if not (ready := CATALOGUE.get(like := str(entry["like"]))):
                    raise ValueError(unknown_setting(like, CATALOGUE, "attack"))
                entry = ready | entry | {"kwargs": ready["kwargs"] | entry.get("kwargs", {})}
                del entry["like"]
            entries[name] = entry
        return entries

    @model_validator(mode="after")
    def _names_agree(self) -> Self:
        if "" in self.attacks:
            raise ValueError("attacks: each needs a name")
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
                    fault = unknown_setting(name, self.defense_names, "defense")
                    raise ValueError(f"attacks.{attack}.against: {fault}")
        return self

    def expanded(self) -> Self:
        """With an entry for each attack under each threat, and `max_iter` filled in."""
        attacks = {}
        for name, entry in self.attacks.items():
            kwargs = dict(entry.kwargs)
            if self.max_iter and entry.is_ours and entry.name != "ImagePatch":
                kwargs.setdefault("max_iter", self.max_iter)
            has_own = "threat" in entry.model_fields_set
            for threat in [entry.threat] if has_own else self.threats:
                plain = has_own or len(self.threats) == 1
                depth = (
                    {"depth": True} if threat.depth_metres and kwargs.get("max_iter") != 0 else {}
                )
                changes = {"threat": threat, "kwargs": kwargs | depth}
                attacks[name if plain else f"{name} ({threat})"] = entry.model_copy(update=changes)
        return self.model_copy(update={"attacks": attacks, "threats": [Threat()]})

    @property
    def defense_names(self) -> list[str]:
        """The undefended model is always there, as the reference."""
        return [NONE, *(name for name in self.defenses if name != NONE)]

    def targets(self, attack: str) -> list[str]:
        """The defenses that `attack` runs against."""
        against = self.attacks[attack].against
        listed = (list(self.defenses) or [NONE]) if against is None else against
        return [name for name in self.defense_names if name in listed]
