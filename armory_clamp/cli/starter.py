"""A shipped study, pointed at the user's frames, detector and defenses."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import read_json
from armory_clamp._support.sampling import spread
from armory_clamp._support.settings import parse
from armory_clamp.classes import check_class_map, entries_for
from armory_clamp.datasets import FolderSettings, FrameFolder
from armory_clamp.datasets.selection import Selection, fitting_settings, open_for_fitting
from armory_clamp.datasets.summary import describe_data
from armory_clamp.evaluation.config import PLUGIN, Config
from armory_clamp.evaluation.loading import Host, open_dataset
from armory_clamp.evaluation.parts import needs_fitting_frames
from armory_clamp.evaluation.plan import Plan, by_name, defense_entry
from armory_clamp.models.sections import model_section

STUDIES = Path(__file__).parents[1] / "scenarios"
_SYNTHETIC = "synthetic_streets"


@dataclass(frozen=True)
class Choices:
    """The options that `init` and `audit` share. `cli/study_options.py` describes each."""

    data: Path
    reading: FolderSettings
    study: str
    fit_on: list[Path]
    frames: int | None
    defense: list[str]
    only: bool
    detector: str | None
    weights: Path | None
    classes: str | None
    two_stream: bool
    steps: int | None
    attack: list[str]
    threat: list[str]
    patch_size: int | None
    coco_ap: bool


def starter_config(choices: Choices) -> tuple[Config, Selection]:
    """The config, and the frames that it scores. No defense is fitted on those."""
    names = sorted(path.stem for path in STUDIES.glob("*.json"))
    if choices.study not in names:
        raise InputError(
            f"--study: no study is named {choices.study!r}; choose from {', '.join(names)}"
        )
    config = read_json(STUDIES / f"{choices.study}.json")
    plan, reading = config["scenario"]["kwargs"], choices.reading
    model = model_section(
        choices.detector, choices.weights, choices.classes, reading.class_map, choices.two_stream
    )
    config["model"] |= {"module": PLUGIN} | model
    config["dataset"] = dataset = _dataset(choices, model["model_kwargs"].get("class_map", {}))
    _choose_attacks(plan, choices)
    _add_defenses(plan, choices)
    plan.pop("fit_split", None)
    parsed = parse(Plan, plan, "options")
    if choices.fit_on:
        plan["fit_on"] = list(map(str, choices.fit_on))
    elif needs_fitting_frames(parsed):
        plan["fit_split"] = "train"
        dataset |= fitting_settings(dataset.get("path", _SYNTHETIC), reading)
    frames = open_dataset(dataset, "dev", Host())
    _check_frames(frames, choices)
    if choices.frames and choices.frames < len(frames):
        dataset["index"] = spread(len(frames), choices.frames)
        frames = open_dataset(dataset, "dev", Host())
    config["_description"] = f"{plan['title']}, on {frames.name}."
    return config, frames


def describe(config: Config, frames: Selection) -> str:
    """What was found in the data, and how the config uses it."""
    plan, model, dataset = config["scenario"]["kwargs"], config["model"], config["dataset"]
    whole = {key: value for key, value in dataset.items() if key not in ("index", "hold_out_every")}
    data = open_dataset(whole, "dev", Host()) if whole != dataset else frames
    detector = [model["name"], *(v for v in model["model_kwargs"].values() if isinstance(v, str))]
    defenses = ", ".join(plan["defenses"]) or "none"
    fitting = ""
    if "hold_out_every" in dataset:
        fitting = f"Training: fitted on {len(data) - len(frames.source)} frames held out\n"
    elif "fit_split" in plan or "fit_on" in plan:
        fitting = f"Training: fitted on {', '.join(plan.get('fit_on', ['the train split']))}\n"
    return (
        f"{describe_data(data)}\n"
        f"Detector: {', '.join(detector)}\n"
        f"Defenses: {defenses}\n"
        f"{fitting}Scored:   {len(frames)} frames"
    )


def _dataset(choices: Choices, mapped_in_detector: dict[str, Any]) -> Config:
    section = {"module": PLUGIN, "name": _SYNTHETIC, "batch_size": 1}
    reading, categories = choices.reading, []
    if str(choices.data) != _SYNTHETIC:
        categories = FrameFolder(choices.data, reading).categories
        reading = reading.model_copy(
            update={"class_map": entries_for(categories, reading.class_map)}
        )
        section |= {"name": "coco_folder", "path": str(choices.data)}
        section |= reading.model_dump(mode="json", exclude_defaults=True)
        section |= {"patch_size": choices.patch_size} if choices.patch_size else {}
    known = [*categories, *mapped_in_detector]
    check_class_map(known, choices.reading.class_map, "the data or detector")
    return section


def _choose_attacks(plan: Config, choices: Choices) -> None:
    if choices.attack:
        plan["attacks"] = choices.attack
        plan.pop("paper", None)
    if choices.threat:
        plan["threats"] = [{"on": place} for place in choices.threat]
    if choices.patch_size:
        plan["threats"] = [
            each | {"size": choices.patch_size} for each in plan.get("threats", [{}])
        ]
    if choices.steps is not None:
        plan["max_iter"] = choices.steps
        for entry in plan["attacks"].values() if isinstance(plan["attacks"], dict) else ():
            if isinstance(entry, dict) and entry.get("kwargs", {}).get("max_iter"):
                del entry["kwargs"]["max_iter"]
    if choices.coco_ap:
        plan["coco_ap"] = True


def _add_defenses(plan: Config, choices: Choices) -> None:
    """They face all of the study's attacks."""
    entries = [defense_entry(text, "--defense") for text in choices.defense]
    names = [
        Path(text).stem if entry["name"] == "DistributionClamp" else entry["name"]
        for text, entry in zip(choices.defense, entries, strict=True)
    ]
    added = dict(
        zip(names if len(set(names)) == len(names) else choices.defense, entries, strict=True)
    )
    own = {} if choices.only else plan["defenses"]
    if clashes := own.keys() & added:
        raise InputError(f"--defense: the study already has one named {min(clashes)!r}")
    plan["defenses"] = own | added
    for attack in by_name(plan["attacks"]).values():
        if isinstance(attack, dict) and "against" in attack:
            kept = [name for name in attack["against"] if name in own or name == "none"]
            attack["against"] = [*kept, *added]


def _check_frames(frames: Selection, choices: Choices) -> None:
    if choices.two_stream and frames[0].depth is None:
        raise InputError(f"--two-stream: {choices.data} has no depth")
    for path in choices.fit_on:
        if (
            open_for_fitting(path, choices.reading).name == frames.name
            and path.resolve() == choices.data.resolve()
        ):
            raise InputError(f"--fit-on: {path} is the data being scored")
