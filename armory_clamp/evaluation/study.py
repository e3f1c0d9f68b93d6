"""Running a study: every defense under every attack on every frame, each only once."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from art.estimators.estimator import BaseEstimator

from armory_clamp._support.components import Component
from armory_clamp._support.errors import InputError
from armory_clamp._support.files import decoded
from armory_clamp._support.sampling import spread
from armory_clamp.attacks.loop import PatchAttack
from armory_clamp.attacks.universal import UniversalPatch
from armory_clamp.constraints.calibration.suitability import Suitability
from armory_clamp.defenses import DistributionClamp
from armory_clamp.evaluation.bench import Bench, Job, build_defense
from armory_clamp.evaluation.clock import Clock
from armory_clamp.evaluation.diagnostics import diagnose
from armory_clamp.evaluation.fingerprint import digest, identity
from armory_clamp.evaluation.plan import Plan
from armory_clamp.evaluation.records import Record, RecordStore
from armory_clamp.evaluation.study_results import CLEAN, NONE, AttackSummary, Source, StudyResults
from armory_clamp.evaluation.study_tally import StudyTally
from armory_clamp.evaluation.workers import Workers
from armory_clamp.frame import Frame

log = logging.getLogger(__name__)

_TRAINING = ""  # stands for the attack in jobs that only count pixels in training frames


class Frames(Protocol):
    @property
    def name(self) -> str: ...
    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> Frame: ...


class StudyRun:
    """`plan` on `frames`, with the detector that `model` built."""

    def __init__(
        self,
        plan: Plan,
        model: Component,
        estimator: BaseEstimator,
        frames: Frames,
        training: Sequence[Any],
        store: RecordStore,
    ) -> None:
        self.plan, self.frames, self.training, self.store = plan, frames, training, store
        self.detector = Source(name=_title(model), sha256=identity(model, estimator))
        entries = {name: entry for name, entry in plan.defenses.items() if entry}
        defenses = {name: build_defense(name, entry, training) for name, entry in entries.items()}
        self.bench = Bench(estimator, defenses, plan.attacks)
        self._suitability = {
            name: Suitability(defense.profile, len(frames))
            for name, defense in defenses.items()
            if isinstance(defense, DistributionClamp)
        }
        self._defense_ids = {NONE: digest(None)} | {
            name: identity(entries[name], defense) for name, defense in defenses.items()
        }
        self._attack_ids = {CLEAN: digest(None), _TRAINING: digest("pixels alone")}
        self._attacks: list[AttackSummary] = []
        self._groups = [(CLEAN, plan.defense_names)]  # the defenses of a group share one patch
        self._universal: dict[str, list[int]] = {}  # the frames that each such attack fits on
        for name in plan.attacks:
            self._add_attack(name)
        cells = [(defense, attack) for attack, group in self._groups for defense in group]
        self.tally = StudyTally(plan, cells)
        self.environment: dict[str, str] = {}
        self._frame_ids: list[str] = []
        self._counts: Counter[str] = Counter()
        self._finished = False

    def run(self, workers: Workers, on_progress: Callable[[], object] = lambda: None) -> None:
        self.environment = workers.environment()
        self._setting = digest(self.environment, self.detector.sha256)
        for name, indices in self._universal.items():
            fitted_on = [_frame_id(self.frames[index]) for index in indices]
            self._attack_ids[name] = digest(self._attack_ids[name], fitted_on)
        # Reading every frame first finds a bad one, and tells how much is left to do.
        pending = [
            (source, index, missing)
            for source, groups in self._sources()
            for index in range(len(source))
            if (missing := self._take_stock(source, index, groups))
        ]
        clock = Clock(attack for *_, missing in pending for attack, keys in missing for _ in keys)
        log.info("%d records are stored, and %d to compute", self._counts["reused"], clock.total)
        for warning in self._warnings():
            log.warning("%s", warning)
        on_progress()
        for job, defense, record in workers.run(self._jobs(pending)):
            self.store.save(record)
            attack = job.attack if job.detects else _TRAINING
            self._count(job.index, job.frame, defense, attack, record, "computed")
            if left := clock.tick(attack):
                log.info("Record %d of %d; about %s left", clock.done, clock.total, left)
                on_progress()
        self._finished = True

    def results(self, shortened_by: list[str]) -> StudyResults:
        """Verdicts and intervals come only once the run is complete."""
        tally, done = self.tally, self._finished
        attacks = [
            attack.model_copy(update={"patch_pixels": tally.patch_pixels(attack.name)})
            for attack in self._attacks
        ]
        cells, verdicts = tally.conclude(attacks) if done else (tally.cells(), [])
        in_full = "--check" not in shortened_by
        return StudyResults(
            title=self.plan.title,
            complete=done,
            shortened_by=shortened_by,
            frames=tally.frames_finished(),
            frames_requested=len(self.frames),
            scenes=tally.scenes(),
            records_computed=self._counts["computed"],
            records_reused=self._counts["reused"],
            environment=self.environment,
            data=Source(name=self.frames.name, sha256=digest(sorted(self._frame_ids))),
            detector=self.detector,
            attacks=attacks,
            defenses=tally.defenses(self.bench.defenses, self._defense_ids),
            cells=cells,
            verdicts=verdicts,
            findings=diagnose(cells, attacks, self.plan.attacks, in_full) if done else [],
            warnings=self._warnings(),
            paper=self.plan.paper,
        )

    def stored(self, index: int, defense: str, attack: str) -> Record | None:
        return self.store.load(self._key(self._frame_ids[index], defense, attack))

    def universal_patches(self) -> list[np.ndarray]:
        """In the order of the attacks, and for each that of the defenses."""
        records = (self._fitted(attack, group[0]) for attack, group in self._groups)
        return [decoded(record.patch.pictures[0]) for record in records if record]

    def _warnings(self) -> list[str]:
        by_defense = self._suitability.items()
        return [f"{name}: {text}" for name, each in by_defense for text in each.warnings()]

    def _add_attack(self, name: str) -> None:
        entry, estimator = self.plan.attacks[name], self.bench.estimator
        attack, targets = self.bench.attack(name, estimator), self.plan.targets(name)
        options = entry.model_dump(exclude={"module", "name", "kwargs", "against"})
        self._attack_ids[name] = digest(identity(entry, attack, without=estimator), options)
        is_ours = isinstance(attack, PatchAttack)
        if is_ours and attack.ignores_defenses:
            self._groups.append((name, list(dict.fromkeys([NONE, *targets]))))
        else:
            self._groups += [(name, [defense]) for defense in targets]
        if isinstance(attack, UniversalPatch):
            self._universal[name] = spread(len(self.frames), attack.settings.frames)
        self._attacks.append(
            AttackSummary(
                name=name,
                sha256=self._attack_ids[name],
                access=attack.access if is_ours else "white",
                steps=attack.settings.max_iter if is_ours else entry.kwargs.get("max_iter"),
                threat=str(entry.threat),
                threat_of_any_size=str(entry.threat.model_copy(update={"size": None})),
            )
        )

    def _fitted(self, attack: str, defense: str) -> Record | None:
        """A universal attack's picture, made the first time that it is needed."""
        if attack not in self._universal:
            return None
        key = self._key("the picture itself", defense, attack)
        if not (record := self.store.load(key)):
            log.info("Fitting the universal patch %r against %r", attack, defense)
            frames = [self.frames[index] for index in self._universal[attack]]
            self.store.save(record := self.bench.fit_universal(attack, defense, frames, key))
        return record

    def _sources(self) -> Iterator[tuple[Frames, list[tuple[str, list[str]]]]]:
        yield self.frames, self._groups
        for source in self.training if self.plan.training_pixels else ():
            yield source, [(_TRAINING, self.plan.defense_names[1:])]

    def _take_stock(
        self, source: Frames, index: int, groups: list[tuple[str, list[str]]]
    ) -> list[tuple[str, dict[str, str]]]:
        """Count one frame's stored records, and list by attack and defense the keys of the rest."""
        frame = source[index]
        frame_id = _frame_id(frame)
        if source is self.frames:
            self._frame_ids.append(frame_id)
            for suitability in self._suitability.values():
                suitability.refuse_if_fitted_on(frame)
                suitability.observe(index, frame)
        missing = []
        for attack, defenses in groups:
            keys = {}
            for defense in defenses:
                key = self._key(frame_id, defense, attack)
                if record := self.store.load(key):
                    self._count(index, frame, defense, attack, record, "reused")
                else:
                    keys[defense] = key
            missing += [(attack, keys)] if keys else []
        return missing

    def _jobs(self, pending: list[tuple[Frames, int, Any]]) -> Iterator[Job]:
        shared = {attack for attack, group in self._groups if len(group) > 1} - {CLEAN}
        for source, index, missing in pending:
            frame = source[index]
            if source is self.frames and _frame_id(frame) != self._frame_ids[index]:
                raise InputError(f"{frame.name}: changed while the study was running")
            for attack, keys in missing:
                if attack == _TRAINING:
                    yield Job(index, frame, CLEAN, keys, detects=False)
                elif attack in shared:
                    made = self.stored(index, NONE, attack)
                    yield Job(index, frame, attack, keys, made, self._fitted(attack, NONE))
                else:
                    universal = self._fitted(attack, next(iter(keys)))
                    yield Job(index, frame, attack, keys, None, universal)

    def _key(self, frame_id: str, defense: str, attack: str) -> str:
        return digest(self._setting, frame_id, self._defense_ids[defense], self._attack_ids[attack])

    def _count(
        self, index: int, frame: Frame, defense: str, attack: str, record: Record, how: str
    ) -> None:
        self._counts[how] += 1
        if attack == _TRAINING:
            self.tally.add_training(defense, record)
        else:
            self.tally.add(index, frame, defense, attack, record)


def _frame_id(frame: Frame) -> str:
    return digest(replace(frame, scene=None))  # the name seeds the choice of a site


def _title(model: Component) -> str:
    shown = [str(value) for value in model.kwargs.values() if isinstance(value, str)]
    return f"{model.name} ({', '.join(shown)})" if shown else model.name
