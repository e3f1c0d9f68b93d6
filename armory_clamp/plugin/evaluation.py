"""One defense against one attack, under `armory run`."""

from typing import Any

import numpy as np
from armory.instrument import del_globals
from armory.logs import log
from armory.scenarios.carla_object_detection import CarlaObjectDetectionTask
from armory.scenarios.object_detection import ObjectDetectionTask

from armory_clamp._support.imports import blaming
from armory_clamp.api.running import run_study
from armory_clamp.classes import is_carla
from armory_clamp.datasets.selection import Selection
from armory_clamp.evaluation.config import Config
from armory_clamp.evaluation.progress import Status
from armory_clamp.evaluation.records import Record
from armory_clamp.evaluation.result_files import stored_form
from armory_clamp.evaluation.results import Results
from armory_clamp.evaluation.study_results import CLEAN
from armory_clamp.plugin.base import EngineScenario
from armory_clamp.plugin.datasets import batch_of
from armory_clamp.report.terminal import progress_lines

PAPER_METRICS = [
    "carla_od_AP_per_class",
    "carla_od_disappearance_rate",
    "carla_od_hallucinations_per_image",
    "carla_od_misclassification_rate",
    "carla_od_true_positive_rate",
]


class PatchEvaluation(EngineScenario, CarlaObjectDetectionTask):
    """A study of one defense and one attack, whose records also feed Armory's meters."""

    is_evaluation = True
    results: dict[str, Any]

    def _evaluate(self) -> None:
        self.study = study = self.load_study()
        self.attack_name = next(iter(study.evaluator.attacks), None)
        self.skip_attack = self.attack_name is None
        self.targeted = any(each.targeter for each in study.evaluator.attacks.values())
        self.test_dataset, self.i = study.frames, -1  # Armory's exporters ask for its length
        source = study.frames.frames
        self._image_ids = source.indices if isinstance(source, Selection) else range(len(source))
        self._load_meters()
        show = progress_lines(log.info)

        def on_status(status: Status) -> None:
            while study.aggregator.is_finished(self.i + 1):
                self._measure(self.i + 1)
            show(status)

        with self.profiler.measure("Evaluation"):
            outcome = run_study(
                study,
                on_status,
                save=lambda results: self.write(stored_form(Results.of(results))),
                draws_examples=False,
            )
        self.hub.set_context(stage="finished")
        self.finalize_results()
        self.summary = Results.of(outcome.results)
        self.results |= stored_form(self.summary)
        del_globals()

    def save(self) -> None:
        self.present(self.summary, self.write(self.results))

    def _load_meters(self) -> None:
        # Armory's CARLA metrics count labels 1 to 3 alone, which is wrong for other classes.
        tasks = PAPER_METRICS if is_carla(self.study.frames.classes) else []
        self.config["metric"] = _with_tasks(self.config["metric"], tasks)
        # Not the CARLA scenario's AP by distance from the patch: it keeps every frame's mask.
        with blaming("metric"):
            ObjectDetectionTask.load_metrics(self)
        self.load_export_meters()

    def _measure(self, index: int) -> None:
        """Show Armory's meters one frame, in the stages in which its own scenario would."""
        study, frame = self.study, self.study.frames[index]
        x, y = batch_of(frame, self._image_ids[index])
        labels, metadata = ([each] for each in y) if isinstance(y, tuple) else (y, None)
        self.i = index
        self.hub.set_context(stage="next", batch=index)
        self.probe.update(i=index, x=x, y=labels)
        if metadata:
            self.probe.update(y_patch_metadata=metadata)
        self.hub.set_context(stage="benign")
        self.probe.update(y_pred=[self._record(CLEAN).detections(frame.classes).as_dict()])
        if self.attack_name is None:
            return
        record, attack = self._record(self.attack_name), study.evaluator.attacks[self.attack_name]
        x_adv = record.patch.on(frame.levels())[None] / np.float32(255)
        self.hub.set_context(stage="adversarial")
        self.probe.update(x_adv=x_adv, y_pred_adv=[record.detections(frame.classes).as_dict()])
        if self.targeted and (target := attack.target(attack.threat.staged(frame))):
            self.probe.update(y_target=[vars(target)])

    def _record(self, attack: str) -> Record:
        record = self.study.stored(self.i, self.plan.defense_names[-1], attack)
        assert record
        return record


def _with_tasks(metric: Config | None, more: list[str]) -> Config:
    metric = metric or {"means": True, "record_metric_per_sample": False, "perturbation": None}
    tasks = metric.get("task") or []
    tasks = [tasks] if isinstance(tasks, str) else tasks
    missing = [task for task in more if task not in tasks]
    completed = metric | {"task": tasks + missing or None}
    if settings := metric.get("task_kwargs"):
        listed = [settings] if isinstance(settings, dict) else settings
        completed["task_kwargs"] = listed + [None] * len(missing)
    return completed
