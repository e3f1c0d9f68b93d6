"""Checks of an Armory config that Armory leaves out, and the defaults that it lacks."""

from pathlib import Path
from typing import Any

from armory import paths

from armory_clamp._support.components import Component
from armory_clamp._support.errors import InputError
from armory_clamp._support.settings import unknown_setting
from armory_clamp.models.weights import BUNDLED

Config = dict[str, Any]

PAPER_METRICS = [
    "carla_od_AP_per_class",
    "carla_od_disappearance_rate",
    "carla_od_hallucinations_per_image",
    "carla_od_misclassification_rate",
    "carla_od_true_positive_rate",
]

# Armory ignores any other key, so a misspelt one would silently change the evaluation.
_KEYS = {
    "attack": "module name kwargs knowledge type use_label targeted_labels generate_kwargs",
    "defense": "module name kwargs args type",
    "model": "module name model_kwargs wrapper_kwargs weights_file fit fit_kwargs predict_kwargs",
    "scenario": "module name kwargs export_batches",
    "metric": "task task_kwargs perturbation means record_metric_per_sample profiler_type "
    "max_record_size",
}
_SECTIONS = [*_KEYS, "dataset", "adhoc", "sysconfig", "user_init", "eval_id"]


def check_config(config: Config) -> None:
    """Refuse unknown keys. Those that start with an underscore are comments."""
    _check_keys("config", config, _SECTIONS)
    for section, known in _KEYS.items():
        _check_keys(section, config.get(section) or {}, known.split())
    if config["model"]["fit"]:
        raise InputError("model: fit must be false; `armory-clamp train` trains the detector")
    if (config.get("defense") or {}).get("type", "Preprocessor") != "Preprocessor":
        raise InputError(
            "defense: type must be 'Preprocessor'; ART's detectors call no other. The box "
            "constraint goes in the profile"
        )
    if (config.get("attack") or {}).get("type"):
        raise InputError(
            f"attack: type {config['attack']['type']!r} does not apply to this scenario"
        )


def check_names(config: Config) -> None:
    for section in ("model", "dataset", "defense", "attack"):
        if entry := config.get(section):
            Component(module=entry["module"], name=entry["name"]).find(section)


def with_paper_metrics(metric: Config | None) -> Config:
    metric = metric or {"means": True, "record_metric_per_sample": False, "perturbation": None}
    tasks = metric.get("task") or []
    tasks = [tasks] if isinstance(tasks, str) else tasks
    missing = [task for task in PAPER_METRICS if task not in tasks]
    completed = metric | {"task": tasks + missing}
    if settings := metric.get("task_kwargs"):
        listed = [settings] if isinstance(settings, dict) else settings
        completed["task_kwargs"] = listed + [None] * len(missing)
    return completed


def locate_weights(model: Config) -> Any:
    """Armory looks only in its own folder, and then asks S3 even for a mistyped path."""
    name, ours = model["weights_file"], model["module"].startswith("armory_clamp.")
    if name is None and ours and model["name"] == "compact_detector":
        return str(BUNDLED)
    if not isinstance(name, str):
        return name
    path = Path(name).expanduser()
    for candidate in (path, Path(paths.runtime_paths().saved_model_dir) / path):
        if candidate.is_file():
            return str(candidate.resolve())
    if ours or path.name != name:
        raise InputError(f"weights_file: {name}: no such file")
    return name


def _check_keys(section: str, entry: Config, known: list[str]) -> None:
    for key in entry:
        if key not in known and not key.startswith("_"):
            raise InputError(f"{section}: {unknown_setting(key, known)}")
