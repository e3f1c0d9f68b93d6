"""An Armory config as a plan, with the checks that Armory leaves out. It does not import Armory."""

from typing import Any

from armory_clamp._support.errors import InputError, unknown_setting
from armory_clamp._support.imports import blaming
from armory_clamp._support.settings import parse
from armory_clamp.evaluation.plan import Plan, by_name

Config = dict[str, Any]

PLUGIN = "armory_clamp.plugin"
SCENARIOS = ("Study", "PatchEvaluation")

# Armory ignores any other key, so a misspelt one would silently change the evaluation.
_KEYS = {
    "attack": "module name kwargs knowledge type use_label targeted_labels generate_kwargs threat",
    "defense": "module name kwargs args type depth",
    "model": "module name model_kwargs wrapper_kwargs weights_file fit fit_kwargs predict_kwargs",
    "scenario": "module name kwargs export_batches",
    "metric": "task task_kwargs perturbation means record_metric_per_sample profiler_type "
    "max_record_size",
}
_SECTIONS = [*_KEYS, "dataset", "adhoc", "sysconfig", "user_init", "eval_id"]
_EVALUATION_SETTINGS = ("coco_ap",)


def check_config(config: Any) -> None:
    """Refuse unknown keys and missing sections. Keys that start with an underscore are comments."""
    _check_keys("config", config, _SECTIONS)
    for section, known in _KEYS.items():
        _check_keys(section, config.get(section) or {}, known.split())
    for section in ("scenario", "dataset", "model", "defense", "attack"):
        entry = config.get(section)
        is_named = isinstance(entry, dict) and entry.get("module") and entry.get("name")
        if not is_named and (entry or section not in ("defense", "attack")):
            raise InputError(f"{section}: needs a `module` and a `name`")
    if config["model"].get("fit"):
        raise InputError("model: fit must be false; `armory-clamp train` trains the detector")
    if (config.get("defense") or {}).get("type", "Preprocessor") != "Preprocessor":
        raise InputError("defense: type must be 'Preprocessor', whatever the defense's form")
    if kind := (config.get("attack") or {}).get("type"):
        raise InputError(f"attack: type {kind!r} does not apply to this scenario")


def is_an_evaluation(config: Config) -> bool:
    """Whether its scenario is `PatchEvaluation` rather than `Study`."""
    return bool(config["scenario"]["name"] == "PatchEvaluation")


def plan_of(config: Config, settings: Config, is_evaluation: bool) -> Plan:
    """From the scenario's `settings`, joined by the config's own `defense` and `attack`."""
    settings = dict(settings)
    if is_evaluation:
        _check_keys("scenario: kwargs", settings, list(_EVALUATION_SETTINGS))
        settings["resume"] = False
    for section in ("defense", "attack"):
        if given := config.get(section):
            with blaming(f"{section}s"):
                listed = by_name(settings.get(f"{section}s", {}))
            if given["name"] in listed:
                raise InputError(f"{section}: the study already has one named {given['name']!r}")
            entry = _entry(given)
            if split := entry["kwargs"].pop("fit_split", None):
                if "fit_on" in entry["kwargs"]:
                    raise InputError("defense: give `fit_split` or `fit_on`, not both")
                settings["fit_split"] = split
            settings[f"{section}s"] = listed | {given["name"]: entry}
    plan = parse(Plan, settings, "scenario.kwargs")
    if is_evaluation and any(entry.threat.is_searched for entry in plan.attacks.values()):
        raise InputError(
            "attack: threat: a search for the patch's place needs the scenario `Study`"
        )
    return plan


def _entry(section: Config) -> Config:
    """One of Armory's sections, as an entry of a plan."""
    entry = {
        key: value
        for key, value in section.items()
        if key not in ("type", "knowledge", "targeted_labels") and not key.startswith("_")
    }
    entry["kwargs"] = dict(entry.get("kwargs") or {})
    if entry["kwargs"].get("targeted") and (targeter := section.get("targeted_labels")):
        if targeter.get("scheme") == "object_detection_fixed":  # Armory's older spelling
            kwargs = {key: targeter[key] for key in ("value", "score") if key in targeter}
            name = "ObjectDetectionFixedLabelTargeter"
            targeter = {"module": "armory.utils.labels", "name": name, "kwargs": kwargs}
        entry["targeted_labels"] = targeter
    return entry


def _check_keys(section: str, entry: Any, known: list[str]) -> None:
    if not isinstance(entry, dict):
        raise InputError(f"{section}: expected a JSON object")
    for key in entry:
        if key not in known and not key.startswith("_"):
            raise InputError(f"{section}: {unknown_setting(key, known)}")
