"""Defenses against attacks, under `armory run`."""

from pathlib import Path
from typing import Any

from armory import paths
from armory.instrument import del_globals
from armory.utils import config_loading

from armory_clamp._support.components import Component
from armory_clamp._support.errors import InputError
from armory_clamp._support.imports import blaming
from armory_clamp._support.seeds import seeded
from armory_clamp._support.settings import parse
from armory_clamp.attacks.loop import PatchAttack
from armory_clamp.evaluation.cluster import RayWorkers
from armory_clamp.evaluation.plan import Plan
from armory_clamp.evaluation.records import RecordStore
from armory_clamp.evaluation.study import StudyRun
from armory_clamp.evaluation.study_results import StudyResults
from armory_clamp.evaluation.workers import PlainLoop
from armory_clamp.plugin import config as configs
from armory_clamp.plugin.base import FLAGS, CarefulScenario, one_line_errors
from armory_clamp.plugin.frames import folders_to_fit_on, frames_to_fit_on, scored_frames
from armory_clamp.plugin.logs import join_armorys_log
from armory_clamp.report.pictures import save_pictures


class Study(CarefulScenario):
    """The defenses and attacks in `scenario.kwargs`, and those of the config's own sections."""

    def __init__(self, config: configs.Config, **settings: Any) -> None:
        flags = {flag: settings.pop(flag, None) for flag in FLAGS}
        with one_line_errors():
            configs.check_config(config)
            if flags["skip_benign"] or flags["skip_misclassified"]:
                raise InputError("a study takes neither --skip-benign nor --skip-misclassified")
            self.plan = parse(Plan, _with_sections(settings, config), "scenario.kwargs").expanded()
            with blaming("scenario"):
                super().__init__(config | {"attack": config["attack"] or {}}, **flags)
            self.original_config["attack"] = config["attack"]
            self._attack_was_skipped = bool(self.skip_attack and self.plan.attacks)
            if self.skip_attack:
                self.plan = self.plan.model_copy(update={"attacks": {}})
            elif self.check_run:
                self.plan = _with_one_step(self.plan)
        join_armorys_log(self.scenario_output_dir)

    def _evaluate(self) -> None:
        self.user_init()
        self.study = self._load_study()
        bench, ray = self.study.bench, self.plan.ray
        workers = RayWorkers(bench, ray) if ray else PlainLoop(bench)
        self.study.run(workers, lambda: self.save_progress(lambda: self._write(self._results())))
        del_globals()

    def save(self) -> None:
        results = self._results()
        self._write(results)  # first, in case the pictures fail
        examples = save_pictures(self.study, results, Path(self.scenario_output_dir))
        results = results.model_copy(update={"examples": examples})
        self.present(results, self._write(results))

    def _load_study(self) -> StudyRun:
        plan, model, dataset = self.plan, self.config["model"], self.config["dataset"]
        configs.check_names(self.config)
        frames = scored_frames(dataset, 1 if self.check_run else self.num_eval_batches)
        training: list[Any] = folders_to_fit_on(dataset, plan.fit_on)
        training += [frames_to_fit_on(dataset, plan.fit_split)] if plan.fit_split else []
        model["weights_file"] = configs.locate_weights(model)
        builder = Component(
            module=model["module"],
            name=model["name"],
            kwargs=model["model_kwargs"] | {"wrapper": model["wrapper_kwargs"]},
        )
        with blaming("model"), seeded(0):
            estimator, _ = config_loading.load_model(model)
        if self.check_run:
            plan = plan.model_copy(update={"training_pixels": False})
        return StudyRun(plan, builder, estimator, frames, training, RecordStore(self._records()))

    def _records(self) -> Path:
        if not self.plan.resume:
            return Path(self.scenario_output_dir, "records")
        shared = Path(paths.runtime_paths().output_dir, "armory-clamp-records")
        return self.plan.records.expanduser() if self.plan.records else shared

    def _results(self) -> StudyResults:
        return self.study.results(self.shortened_by(self._attack_was_skipped))

    def _write(self, results: StudyResults) -> Path:
        return self.write({"complete": results.complete, "study": results.model_dump(mode="json")})


def _with_sections(settings: configs.Config, config: configs.Config) -> configs.Config:
    """Armory's `defense` and `attack` sections join the study, under their classes' names."""
    for section, keys in (("defense", ()), ("attack", ("use_label",))):
        if given := config[section]:
            known = ("module", "name", "kwargs", *keys)
            ignored = {key for key in given if not key.startswith("_")} - {"type", "knowledge"}
            if ignored := ignored - set(known):
                raise InputError(f"{section}: a study does not take {min(ignored)!r}")
            listed = settings.get(f"{section}s", {})
            listed = {name: name for name in listed} if isinstance(listed, list) else listed
            if given["name"] in listed:
                raise InputError(f"{section}: the study already has one named {given['name']!r}")
            entry = {key: given[key] for key in known if key in given}
            settings = settings | {f"{section}s": listed | {given["name"]: entry}}
    return settings


def _with_one_step(plan: Plan) -> Plan:
    attacks = dict(plan.attacks)
    for name, entry in plan.attacks.items():
        kind = entry.find(f"attacks.{name}")
        is_ours = isinstance(kind, type) and issubclass(kind, PatchAttack)
        usual = kind.settings_type.model_fields["max_iter"].default if is_ours else 0
        if entry.kwargs.get("max_iter", usual):
            attacks[name] = entry.model_copy(update={"kwargs": entry.kwargs | {"max_iter": 1}})
    return plan.model_copy(update={"attacks": attacks})
