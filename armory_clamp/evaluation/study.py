"""Running a study: every defense under every attack on every frame, each only once."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, Protocol

import numpy as np
from art.estimators.estimator import BaseEstimator

from armory_clamp.components import Component
from armory_clamp.evaluation.bench import Bench, Job, build_defense
from armory_clamp.evaluation.fingerprint import digest, environment, identity
from armory_clamp.evaluation.plan import CLEAN, NONE, Plan
from armory_clamp.evaluation.records import Record, RecordStore
from armory_clamp.evaluation.study_results import Source, StudyResults
from armory_clamp.evaluation.study_tally import StudyTally
from armory_clamp.frame import Frame

log = logging.getLogger(__name__)

_TRAINING = ""  # stands for the attack in jobs that only count pixels in training frames
_SECONDS_BETWEEN_REPORTS = 5


class Frames(Protocol):
    @property
    def name(self) -> str: ...
    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> Frame: ...


class Workers(Protocol):
    def environment(self) -> dict[str, str]: ...
    def run(self, jobs: Iterable[Job]) -> Iterator[tuple[Job, str, Record]]: ...


class PlainLoop:
    def __init__(self, bench: Bench) -> None:
        self.bench = bench

    def environment(self) -> dict[str, str]:
        return environment(self.bench.device)

    def run(self, jobs: Iterable[Job]) -> Iterator[tuple[Job, str, Record]]:
        return ((job, *finished) for job in jobs for finished in self.bench.run(job))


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
        self._defense_ids = {NONE: digest(None)} | {
            name: identity(entries[name], defense) for name, defense in defenses.items()
        }
        self._attack_ids = {CLEAN: digest(None), _TRAINING: digest("pixels alone")}
        # Each group of defenses shares one patch.
        self._groups = [(CLEAN, plan.defense_names)]
        for name, entry in plan.attacks.items():
            attack, targets = self.bench.attack(name, estimator), plan.targets(name)
            options = entry.model_dump(exclude={"module", "name", "kwargs", "against"})
            self._attack_ids[name] = digest(identity(entry, attack, without=estimator), options)
            if getattr(attack, "ignores_defenses", False):
                self._groups.append((name, list(dict.fromkeys([NONE, *targets]))))
            else:
                self._groups += [(name, [defense]) for defense in targets]
        cells = [(defense, attack) for attack, group in self._groups for defense in group]
        self.tally = StudyTally(plan, cells)
        self.environment: dict[str, str] = {}
        self._frame_ids: list[str] = []
        self._counts: Counter[str] = Counter()
        self._finished = False

    def run(self, workers: Workers, on_progress: Callable[[], object] = lambda: None) -> None:
        self.environment = workers.environment()
        self._setting = digest(self.environment, self.detector.sha256)
        # Reading every frame first finds a bad one, and tells how much is left to do.
        pending = [
            (source, index, missing)
            for source, groups in self._sources()
            for index in range(len(source))
            if (missing := self._take_stock(source, index, groups))
        ]
        clock = _Clock(attack for *_, missing in pending for attack, keys in missing for _ in keys)
        log.info("%d records are stored, and %d to compute", self._counts["reused"], clock.total)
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
        attacks = [Source(name=name, sha256=self._attack_ids[name]) for name in self.plan.attacks]
        return StudyResults(
            title=self.plan.title,
            complete=self._finished,
            shortened_by=shortened_by,
            frames=self.tally.frames_finished(),
            frames_requested=len(self.frames),
            records_computed=self._counts["computed"],
            records_reused=self._counts["reused"],
            environment=self.environment,
            data=Source(name=self.frames.name, sha256=digest(sorted(self._frame_ids))),
            detector=self.detector,
            attacks=attacks,
            defenses=self.tally.defenses(self.bench.defenses, self._defense_ids),
            cells=self.tally.cells(),
            paper=self.plan.paper,
        )

    def _sources(self) -> Iterator[tuple[Frames, list[tuple[str, list[str]]]]]:
        yield self.frames, self._groups
        for source in self.training if self.plan.training_pixels else ():
            yield source, [(_TRAINING, self.plan.defense_names[1:])]

    def _take_stock(
        self, source: Frames, index: int, groups: list[tuple[str, list[str]]]
    ) -> list[tuple[str, dict[str, str]]]:
        """Count one frame's stored records, and list by attack and defense the keys of the rest."""
        frame = source[index]
        frame_id = digest(replace(frame, name="", scene=None))
        if source is self.frames:
            self._frame_ids.append(frame_id)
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
            for attack, keys in missing:
                if attack == _TRAINING:
                    yield Job(index, frame, CLEAN, keys, detects=False)
                    continue
                made = self.stored(index, NONE, attack) if attack in shared else None
                yield Job(index, frame, attack, keys, made)

    def stored(self, index: int, defense: str, attack: str) -> Record | None:
        return self.store.load(self._key(self._frame_ids[index], defense, attack))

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


class _Clock:
    """The time left, from how long each attack's records have taken so far."""

    def __init__(self, attacks: Iterable[str]) -> None:
        self._left = Counter(attacks)
        self.total, self.done = self._left.total(), 0
        self._seconds: dict[str, list[float]] = defaultdict(list)
        self._last = time.monotonic()
        self._reported = -np.inf

    def tick(self, attack: str) -> str | None:
        """Count a record, and now and then say how long the rest will take."""
        now = time.monotonic()
        self._seconds[attack].append(now - self._last)
        self._left[attack] -= 1
        self._last, self.done = now, self.done + 1
        if now - self._reported < _SECONDS_BETWEEN_REPORTS:
            return None
        self._reported = now
        pace = {name: float(np.mean(seconds)) for name, seconds in self._seconds.items()}
        slowest = max(pace.values())
        left = sum(count * pace.get(name, slowest) for name, count in self._left.items())
        return str(timedelta(seconds=round(left)))


def _title(model: Component) -> str:
    shown = [str(value) for value in model.kwargs.values() if isinstance(value, str)]
    return f"{model.name} ({', '.join(shown)})" if shown else model.name
