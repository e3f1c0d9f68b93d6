"""From a config to a study that is ready to run, in the same way under every command."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from armory_clamp._support.components import Component
from armory_clamp._support.errors import InputError
from armory_clamp._support.imports import blaming, find
from armory_clamp._support.seeds import seeded
from armory_clamp.classes import CARLA
from armory_clamp.datasets.base import Frames, Source
from armory_clamp.datasets.selection import DATASETS, DEFAULT_SPLIT, Selection, open_for_fitting
from armory_clamp.datasets.streamed import StreamedFrames
from armory_clamp.defenses.adapt import as_defended, load_defended
from armory_clamp.defenses.defended import Defended
from armory_clamp.evaluation.config import PLUGIN, Config
from armory_clamp.evaluation.expansion import expanded_attacks
from armory_clamp.evaluation.plan import Plan
from armory_clamp.evaluation.precheck import check_detector
from armory_clamp.evaluation.records import RecordStore
from armory_clamp.evaluation.setup import Setup
from armory_clamp.evaluation.study import Study
from armory_clamp.models.loading import DETECTORS
from armory_clamp.models.relabelled import RelabelledDetector

_ARMORYS_KEYS = ("module", "name", "eval_split", "train_split")


@dataclass(frozen=True)
class Host:
    """Where weights and data sets are kept. `fetch_weights` gets a file that is not there."""

    saved_models: Path = Path("~/.armory/saved_models")
    datasets: Path = Path("~/.armory/datasets")
    fetch_weights: Callable[[str], str] | None = None


@dataclass(frozen=True)
class RunOptions:
    """Those of `armory run` that shorten a run, and whether to try the detector first."""

    check: bool = False
    num_eval_batches: int | None = None
    skip_attack: bool = False
    precheck: bool = False


def load_study(config: Config, plan: Plan, options: RunOptions, records: Path, host: Host) -> Study:
    """`plan` on the config's data and detector, with its records in the folder `records`."""
    dataset = config["dataset"]
    used = {
        "--check": options.check,
        "--num-eval-batches": options.num_eval_batches,
        "--index": dataset.get("index") is not None,
        "--classes": dataset.get("class_ids") is not None,
        "--skip-attack": options.skip_attack and plan.attacks,
    }
    if options.skip_attack:
        plan = plan.model_copy(update={"attacks": {}})
    for section, entries in (("defenses", plan.defenses), ("attacks", expanded_attacks(plan))):
        for name, entry in entries.items():
            if entry:
                entry.find(f"{section}.{name}")
    frames = load_frames(dataset, 1 if options.check else options.num_eval_batches, host)
    detector = load_model(config["model"], host)
    if options.precheck:
        check_detector(detector, frames)
    open_source = partial(open_for_fitting, dataset_settings=dataset)
    training: list[Source] = list(map(open_source, plan.fit_on))
    if plan.fit_split:
        training.append(_split_to_fit_on(dataset, plan.fit_split, host))
    title = _title(config["model"])
    setup = Setup(plan, detector, title, frames, training, open_source, options.check)
    return Study(setup, RecordStore(records), [option for option in used if used[option]])


def load_frames(dataset: Config, limit: int | None, host: Host) -> Frames:
    """The first `limit` frames of the split that is scored, or all."""
    split = dataset.get("eval_split", DEFAULT_SPLIT)
    frames: Frames
    if _is_ours(dataset, DATASETS):
        frames = open_dataset(dataset, split, host)[: limit or None]
    else:
        frames = StreamedFrames(dataset["name"], partial(_open_batches, dataset, split), limit)
    if limit and limit > len(frames):
        raise InputError(f"--num-eval-batches: {limit} is more than the {len(frames)} frames")
    return frames


def open_dataset(dataset: Config, split: str, host: Host) -> Selection:
    """A split of one of our own data sets."""
    settings = {key: value for key, value in dataset.items() if key not in _ARMORYS_KEYS}
    for key, only in (("batch_size", 1), ("framework", "numpy")):
        if (given := settings.pop(key, only)) != only:
            raise InputError(f"dataset: {key} must be {only!r}, not {given!r}")
    if dataset["name"] == "official_release":
        settings.setdefault("cache", host.datasets / "armory-clamp")
    return DATASETS[dataset["name"]](**{"split": split} | settings)


def load_model(model: Config, host: Host) -> Defended:
    """The detector in a config's `model` section, with any defenses that come with it."""
    kwargs, wrapper = model.get("model_kwargs") or {}, model.get("wrapper_kwargs") or {}
    with blaming("model"), seeded(0):
        if _is_ours(model, DETECTORS):
            weights = _weights(model, host)
            detector = load_defended(DETECTORS[model["name"]], weights, **kwargs | wrapper)
        else:
            build = find(model["module"], model["name"], "model")
            built = build(kwargs, wrapper, _weights(model, host))
            detector = as_defended(built, predict_kwargs=model.get("predict_kwargs"))
    if detector.has_names or model["module"] == PLUGIN:
        return detector
    # Armory's model functions have no way to name their classes, and its labels are CARLA's.
    classes = {label: name for label, name in CARLA.items() if label in detector.classes}
    named = RelabelledDetector(detector.detector, classes, {label: label for label in classes})
    return Defended(named, detector.defenses)


def run_user_init(config: Config) -> None:
    """Import the module that Armory's `user_init` names, and call its function if it has one."""
    if section := config.get("user_init"):
        module, name = section.get("module"), section.get("name")
        find(module, name or "__name__", "user_init")
        if name:
            Component(module=module, name=name, kwargs=section.get("kwargs") or {}).build(
                "user_init"
            )


def _is_ours(section: Config, known: dict[str, Any]) -> bool:
    return section["module"] == PLUGIN and section["name"] in known


def _open_batches(dataset: Config, split: str) -> Any:
    """Call a data set function as Armory does."""
    settings = {key: value for key, value in dataset.items() if key not in _ARMORYS_KEYS}
    usual = {"framework": "numpy", "epochs": 1, "split": split, "shuffle_files": False}
    if settings.setdefault("batch_size", 1) != 1:
        raise InputError("dataset: batch_size must be 1")
    with blaming("dataset"):
        return find(dataset["module"], dataset["name"], "dataset")(**usual | settings)


def _split_to_fit_on(dataset: Config, split: str, host: Host) -> Source:
    if split == dataset.get("eval_split", DEFAULT_SPLIT):
        raise InputError(f"fit_split: {split!r} is the split being scored; fit on another")
    if not _is_ours(dataset, DATASETS):
        raise InputError(f"fit_split: needs a dataset of {PLUGIN}; use `fit_on`")
    whole = {key: value for key, value in dataset.items() if key not in ("index", "class_ids")}
    return open_dataset(whole, split, host).source


def _weights(model: Config, host: Host) -> Any:
    """Armory looks only in its own folder, and then asks S3 even for a mistyped path."""

    def locate(name: str) -> str:
        path, is_ours = Path(name).expanduser(), model["module"].startswith("armory_clamp.")
        fetch = None if is_ours else host.fetch_weights
        for candidate in (path, host.saved_models.expanduser() / path):
            if candidate.is_file():
                return (fetch or str)(str(candidate.resolve()))  # Armory unpacks archives
        if not fetch or path.name != name:
            raise InputError(f"weights_file: {name}: no such file")
        return fetch(name)

    named = model.get("weights_file")
    if isinstance(named, dict):
        return {key: locate(name) for key, name in named.items()}
    return list(map(locate, named)) if isinstance(named, list) else named and locate(named)


def _title(model: Config) -> str:
    given = [*(model.get("model_kwargs") or {}).values()]
    given += [Path(name).name] if isinstance(name := model.get("weights_file"), str) else []
    shown = [value for value in given if isinstance(value, str)]
    return f"{model['name']} ({', '.join(shown)})" if shown else model["name"]
