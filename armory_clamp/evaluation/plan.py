"""What a study is: defenses and attacks by name. `docs/studies.md` explains each setting."""

from pathlib import Path
from typing import Any, Self, get_args

from pydantic import Field, PositiveInt, field_validator, model_validator

from armory_clamp._support.components import Component
from armory_clamp._support.settings import Settings, unknown_setting
from armory_clamp.attacks.catalogue import CATALOGUE
from armory_clamp.attacks.defaults import DEFAULT
from armory_clamp.attacks.threats import Threat
from armory_clamp.constraints.calibration.calibrate import Preset
from armory_clamp.evaluation.study_results import CLEAN, NONE, PaperRow
from armory_clamp.models.sections import dotted_path


class _Entry(Component):
    """Named by `module` and `name` or, from Python, `given` as an object."""

    name: str = ""
    given: Any = None

    @model_validator(mode="after")
    def _is_one_thing(self) -> Self:
        if bool(self.name) == (self.given is not None):
            raise ValueError("needs a `name`")
        return self

    def find(self, section: str) -> Any:
        return super().find(section) if self.given is None else self.given


class DefenseEntry(_Entry):
    """`depth` gives six channels to an ART preprocessor, a module or a function."""

    module: str = "armory_clamp.defenses"
    depth: bool = False


class AttackEntry(_Entry):
    """`use_label` gives it the true objects, and `targeted_labels` makes a target instead.

    With `by_kind`, a patch that may be anywhere is made for each kind of place in turn.
    """

    module: str = "armory_clamp.attacks"
    against: list[str] | None = None
    use_label: bool = False
    targeted_labels: Component | None = None
    generate_kwargs: dict[str, Any] = Field(default={})
    threat: Threat = Threat()
    by_kind: bool = True


class RaySettings(Settings):
    """`threads` and `gpus` are each worker's."""

    address: str | None = None
    workers: PositiveInt | None = None
    threads: PositiveInt = 1
    gpus: float | None = Field(default=None, ge=0, le=1)


class Plan(Settings):
    """Every defense under every attack, in each threat model."""

    title: str = "Study"
    defenses: dict[str, DefenseEntry | None] = Field(default={})
    attacks: dict[str, AttackEntry] = Field(default={})
    threats: list[Threat] = Field(default=[Threat()], min_length=1)
    max_iter: PositiveInt | None = None
    fit_on: list[Path] = Field(default=[])
    fit_split: str | None = None
    training_pixels: bool = False
    classes: list[str] | None = Field(default=None, min_length=1)
    coco_ap: bool = False
    false_alarm_rate: float = Field(default=0.05, ge=0, lt=1)
    paper: list[PaperRow] = Field(default=[])
    records: Path | None = None
    resume: bool = True
    workers: PositiveInt | None = None
    ray: RaySettings | None = None

    @field_validator("defenses", mode="before")
    @classmethod
    def _as_defense_entries(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: defense_entry(entry, f"defenses.{name}") for name, entry in given.items()}

    @field_validator("attacks", mode="before")
    @classmethod
    def _as_attack_entries(cls, given: Any) -> Any:
        if not isinstance(given := by_name(given), dict):
            return given
        return {name: attack_entry(entry, f"attacks.{name}") for name, entry in given.items()}

    @field_validator("threats", mode="before")
    @classmethod
    def _as_threats(cls, given: Any) -> Any:
        """A name stands for the place alone."""
        if not isinstance(given, list | tuple):
            return given
        return [{"on": each} if isinstance(each, str) else each for each in given]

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
        for attack, entry in self.attacks.items():
            if entry.use_label and entry.targeted_labels:
                raise ValueError(f"attacks.{attack}: a targeted attack cannot have `use_label`")
            for name in entry.against or ():
                if name not in self.defense_names:
                    fault = unknown_setting(name, self.defense_names, "defense")
                    raise ValueError(f"attacks.{attack}.against: {fault}")
        return self

    @property
    def defense_names(self) -> list[str]:
        """The undefended detector is always there, as the reference."""
        return [NONE, *(name for name in self.defenses if name != NONE)]

    def targets(self, attack: AttackEntry) -> list[str]:
        """The defenses that `attack` runs against."""
        listed = (list(self.defenses) or [NONE]) if attack.against is None else attack.against
        return [name for name in self.defense_names if name in listed]


def by_name(listed: Any) -> Any:
    """A list of names or objects as a dict, with each object under the name of its class."""
    if not isinstance(listed, list | tuple) or any(isinstance(each, dict) for each in listed):
        return listed
    names = [each if isinstance(each, str) else type(each).__name__ for each in listed]
    if len(set(names)) < len(names):
        raise ValueError("two have the same name; give a dict with a name for each")
    return dict(zip(names, listed, strict=True))


def defense_entry(entry: Any, section: str) -> Any:
    """Text is a preset, a profile's path or a dotted path."""
    if entry is None or isinstance(entry, dict | DefenseEntry):
        return entry
    if not isinstance(entry, str | Path):
        return {"given": entry}
    if entry in get_args(Preset):
        return {"name": "DistributionClamp", "kwargs": {"preset": entry}}
    if isinstance(entry, Path) or entry.lower().endswith(".json") or Path(entry).is_file():
        return {"name": "DistributionClamp", "kwargs": {"profile": entry}}
    return dotted_path(entry, section)


def attack_entry(entry: Any, section: str) -> Any:
    """A name stands for a ready-made attack, and `like` starts from one."""
    if isinstance(entry, str):
        entry = dotted_path(entry, section) if "." in entry or ":" in entry else {"like": entry}
    if not isinstance(entry, dict | AttackEntry):
        return {"given": entry, "use_label": not getattr(entry, "targeted", False)}
    if isinstance(entry, AttackEntry) or "like" not in entry:
        return entry
    known = CATALOGUE | {DEFAULT: {"name": DEFAULT}}
    if not (ready := known.get(like := str(entry["like"]))):
        raise ValueError(unknown_setting(like, known, "attack"))
    merged = ready | {key: value for key, value in entry.items() if key != "like"}
    for key in ("kwargs", "threat"):
        if key in ready and isinstance(entry.get(key), dict):
            merged[key] = ready[key] | entry[key]
    return merged
