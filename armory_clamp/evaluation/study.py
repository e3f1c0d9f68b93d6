"""Running a study: every defense under every attack on every frame, each only once."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from armory_clamp._support.errors import InputError, printable
from armory_clamp._support.files import decoded
from armory_clamp._support.memory import keep_freed_memory
from armory_clamp.constraints.calibration.suitability import SAMPLE
from armory_clamp.datasets.base import Frames
from armory_clamp.evaluation.aggregation import Aggregator
from armory_clamp.evaluation.cluster import RayWorkers
from armory_clamp.evaluation.diagnostics import diagnose
from armory_clamp.evaluation.doubts import with_doubts
from armory_clamp.evaluation.evaluator import Task
from armory_clamp.evaluation.fingerprint import data_digest, digest, frame_digest
from armory_clamp.evaluation.progress import Clock, Status
from armory_clamp.evaluation.records import Record, RecordStore
from armory_clamp.evaluation.setup import Setup
from armory_clamp.evaluation.study_results import CLEAN, NONE, Source, StudyResults
from armory_clamp.evaluation.workers import LocalWorkers, Workers
from armory_clamp.frame import Frame

log = logging.getLogger(__name__)

_TRAINING = ""  # stands for the attack in tasks that only count pixels in training frames

Group = tuple[str, list[str]]  # an attack, and the defenses that share its patch


@dataclass(frozen=True)
class _Missing:
    """The keys, by defense, of the records that one frame still lacks under one patch."""

    attack: str
    made_against: str
    keys: dict[str, str]


class Study:
    """The engine. It computes the records of `setup` that `store` lacks, and sums them up.

    `shortened_by` lists the options that make it less than the whole study.
    """

    def __init__(self, setup: Setup, store: RecordStore, shortened_by: Sequence[str] = ()) -> None:
        self.setup, self.store, self.shortened_by = setup, store, list(shortened_by)
        self.plan, self.frames, self.evaluator = setup.plan, setup.frames, setup.evaluator
        self._groups: list[Group] = [(CLEAN, self.plan.defense_names)]
        for name, targets in setup.targets.items():
            each = self.evaluator.attacks[name]
            if each.attack.ignores_defenses and not each.threat.is_searched:
                self._groups.append((name, list(dict.fromkeys([NONE, *targets]))))
            else:
                self._groups += [(name, [defense]) for defense in targets]
        cells = [(defense, attack) for attack, group in self._groups for defense in group]
        self.aggregator = Aggregator(self.plan, cells, self.frames.classes)
        self.environment: dict[str, str] = {}
        self._attack_ids = setup.attack_ids | {_TRAINING: digest("pixels alone")}
        self._frame_ids: dict[int, str] = {}
        self._data_ids: dict[int, str] = {}
        self._sample: dict[int, Frame] = {}
        self._warnings = list(setup.warnings)
        self._counts: Counter[str] = Counter()
        self._finished = False

    def run(self, on_status: Callable[[Status], object] = lambda status: None) -> None:
        """Compute what is missing. `on_status` is called before and after every record."""
        evaluator, ray = self.evaluator, self.plan.ray
        steps = {
            (group[0], name): evaluator.attacks[name].attack.steps or 0
            for name, group in self._groups[1:]
        }
        self._clock, self._on_status = Clock(steps), on_status
        keep_freed_memory()
        workers: Workers = (
            RayWorkers(evaluator, ray)
            if ray
            else LocalWorkers(evaluator, self.plan.workers, self._clock.is_long)
        )
        with closing(workers):
            self.environment = workers.environment()
            self._setting = digest(self.environment, self.setup.detector.sha256)
            groups = self._after_alarms(workers)
            for name, each in evaluator.attacks.items():
                if count := each.attack.fitting_frames:
                    fitted_on = list(map(frame_digest, self.setup.frames_to_fit(count)))
                    self._attack_ids[name] = digest(self._attack_ids[name], fitted_on)
            sources: list[tuple[Frames, list[Group]]] = [(self.frames, groups)]
            if self.plan.training_pixels and "--check" not in self.shortened_by:
                counted = [(_TRAINING, self.plan.defense_names[1:])]
                sources += [(source, counted) for source in self.setup.training]
            self._compute(workers, sources)
        self._finished = True

    def results(self) -> StudyResults:
        """Those so far. Verdicts and intervals come only once the run is complete."""
        aggregator, done = self.aggregator, self._finished
        attacks = [
            summary.model_copy(
                update={
                    "patch_pixels": aggregator.patch_pixels(summary.name),
                    "sha256": self._attack_ids[summary.name],
                }
            )
            for summary in self.setup.attack_summaries()
        ]
        cells, verdicts = aggregator.conclude(attacks) if done else (aggregator.cells(), [])
        in_full = "--check" not in self.shortened_by
        results = StudyResults(
            title=self.plan.title,
            complete=done,
            shortened_by=self.shortened_by,
            frames=aggregator.frames_finished(),
            frames_requested=len(self.frames),
            scenes=aggregator.scenes(),
            classes=list(self.frames.classes.values()),
            records_computed=self._counts["computed"],
            records_reused=self._counts["reused"],
            environment=self.environment,
            data=Source(name=self.frames.name, sha256=digest(sorted(self._data_ids.values()))),
            detector=self.setup.detector,
            attacks=attacks,
            defenses=list(map(aggregator.completed, self.setup.defense_summaries())),
            cells=cells,
            verdicts=verdicts,
            findings=diagnose(cells, attacks, self.setup.entries, in_full) if done else [],
            warnings=self._warnings,
            paper=self.plan.paper,
        )
        return with_doubts(results)

    def stored(self, index: int, defense: str, attack: str) -> Record | None:
        """The record of one frame, if it has been made."""
        return self.store.load(self._key(self._frame_ids[index], defense, attack))

    def universal_patches(self) -> list[np.ndarray]:
        """hxwx3 uint8 pictures, in the order of the attacks, and for each that of the defenses."""
        records = (self._fitted(attack, group[0]) for attack, group in self._groups)
        return [decoded(record.patch.pictures[0]) for record in records if record]

    def _after_alarms(self, workers: Workers) -> list[Group]:
        """Score the clean frames under each alarm, since attacks must know its threshold.

        Returns the groups that are left.
        """
        alarms = [name for name in self.plan.defense_names if self.setup.has_alarm(name)]
        if alarms:
            self._compute(workers, [(self.frames, [(CLEAN, alarms)])], is_the_last=False)
            self.aggregator.choose_thresholds(alarms)
        others = [name for name in self.plan.defense_names if name not in alarms]
        return [(CLEAN, others), *self._groups[1:]]

    def _compute(
        self,
        workers: Workers,
        sources: list[tuple[Frames, list[Group]]],
        is_the_last: bool = True,
    ) -> None:
        # Reading every frame first finds a bad one, and tells how much is left to do.
        pending = [
            (source, index, missing)
            for source, groups in sources
            for index in range(len(source))
            if (missing := self._take_stock(source, index, groups))
        ]
        if is_the_last:
            self._review_defenses()
        self._knows_all = is_the_last
        self._announce(None)
        for task, defense, record in workers.run(self._tasks(pending)):
            self.store.save(record)
            attack = task.attack if task.detects else _TRAINING
            self._count(task.index, task.frame, defense, attack, record, "computed")
            self._clock.tick((defense, attack))
            following = list(task.keys)[list(task.keys).index(defense) + 1 :]
            self._announce((task.frame.name, (following or [defense])[0], task.attack))

    def _announce(self, doing: tuple[str, str, str] | None) -> None:
        clock = self._clock
        left = clock.seconds_left() if self._knows_all else None
        self._on_status(Status(clock.done, clock.total, self._counts["reused"], doing, left))

    def _review_defenses(self) -> None:
        sample, self._sample = list(self._sample.values()), {}
        for name, defense in self.evaluator.defenses.items():
            self._warnings += [f"{name}: {text}" for text in defense.warnings(sample)]
        for warning in self._warnings:
            log.warning("%s", printable(warning))

    def _take_stock(self, source: Frames, index: int, groups: list[Group]) -> list[_Missing]:
        """Count one frame's stored records, and list those that it lacks."""
        frame = source[index]
        frame_id = frame_digest(frame)
        if source is self.frames and index not in self._frame_ids:
            self._frame_ids[index], self._data_ids[index] = frame_id, data_digest(frame)
            self.setup.check_frame(frame, first=index == 0)
            if index % -(-len(source) // SAMPLE) == 0:
                self._sample[index] = frame
        missing = []
        for attack, defenses in groups:
            keys = {}
            for defense in defenses:
                key = self._key(frame_id, defense, attack)
                if record := self.store.load(key):
                    self._count(index, frame, defense, attack, record, "reused")
                else:
                    keys[defense] = key
                    self._clock.expect((defense, attack))
            if keys:
                missing.append(_Missing(attack, defenses[0], keys))
        return missing

    def _tasks(self, pending: list[tuple[Frames, int, list[_Missing]]]) -> Iterator[Task]:
        for source, index, missing in pending:
            frame = source[index]
            if source is self.frames and frame_digest(frame) != self._frame_ids[index]:
                raise InputError(f"{frame.name}: changed while the study was running")
            for each in missing:
                self._announce((frame.name, next(iter(each.keys)), each.attack or CLEAN))
                if each.attack in (CLEAN, _TRAINING):
                    yield Task(index, frame, CLEAN, each.keys, detects=each.attack == CLEAN)
                    continue
                against = each.made_against
                yield Task(
                    index,
                    frame,
                    each.attack,
                    each.keys,
                    against,
                    made=self.stored(index, against, each.attack),
                    fitted=self._fitted(each.attack, against),
                    alarm_threshold=self.aggregator.thresholds.get(against),
                )

    def _fitted(self, attack: str, defense: str) -> Record | None:
        """A universal attack's picture, made the first time that it is needed."""
        if attack == CLEAN or not (count := self.evaluator.attacks[attack].attack.fitting_frames):
            return None
        key = self._key("the picture itself", defense, attack)
        if not (record := self.store.load(key)):
            frames = self.setup.frames_to_fit(count)
            self.store.save(record := self.evaluator.fit_patch(attack, defense, frames, key))
        return record

    def _key(self, frame_id: str, defense: str, attack: str) -> str:
        threshold = None if attack == CLEAN else self.aggregator.thresholds.get(defense)
        defense_id, attack_id = self.setup.defense_ids[defense], self._attack_ids[attack]
        return digest(self._setting, frame_id, defense_id, threshold, attack_id)

    def _count(
        self, index: int, frame: Frame, defense: str, attack: str, record: Record, how: str
    ) -> None:
        self._counts[how] += 1
        if attack == _TRAINING:
            self.aggregator.add_training(defense, record)
        else:
            self.aggregator.add(index, frame, defense, attack, record)
