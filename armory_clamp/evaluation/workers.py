"""What does a study's tasks. `cluster` has the other kind."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from itertools import chain, islice
from pickle import PicklingError
from typing import Protocol

import torch
from loky import cpu_count

from armory_clamp._support.memory import spare_bytes, used_bytes
from armory_clamp._support.processes import Processes
from armory_clamp._support.threads import ordered_map
from armory_clamp.attacks.base import frames_at_once
from armory_clamp.evaluation.evaluator import Evaluator, Task
from armory_clamp.evaluation.fingerprint import environment, local_packages_of
from armory_clamp.evaluation.records import Record

log = logging.getLogger(__name__)

Finished = tuple[Task, str, Record]  # with the name of the record's defense

_GROWTH = 2  # a worker may come to need this many times the memory that this process has


class Workers(Protocol):
    """`run` may be called many times before `close`."""

    def environment(self) -> dict[str, str]: ...
    def run(self, tasks: Iterable[Task]) -> Iterator[Finished]: ...
    def close(self) -> None: ...


class LocalWorkers:
    """This process and, once the work that is left `is_long`, one on each core in its place.

    Every task gets one thread, so that its records are the same wherever it runs. On a GPU, or with
    a `batch_size`, this process keeps several frames in hand instead.
    `count` is that of the workers, if it is not to follow from the cores and the memory.
    """

    def __init__(
        self, evaluator: Evaluator, count: int | None, is_long: Callable[[], bool]
    ) -> None:
        self.evaluator, self._count, self._is_long = evaluator, count, is_long
        asked = [each.attack.batch_size or 0 for each in evaluator.attacks.values()]
        self._at_once = frames_at_once(max(asked, default=0), evaluator.detector.device)
        self._is_alone = count == 1 or evaluator.detector.device.type != "cpu"
        self._processes: Processes[Evaluator] | None = None
        self._threads_before = torch.get_num_threads()
        torch.set_num_threads(1)

    def environment(self) -> dict[str, str]:
        return environment(self.evaluator.detector.device)

    def run(self, tasks: Iterable[Task]) -> Iterator[Finished]:
        tasks = iter(tasks)
        if self._at_once > 1:
            batches = ordered_map(lambda task: list(self._here(task)), tasks, self._at_once)
            yield from chain.from_iterable(batches)
        for task in tasks:
            yield from self._shared(task, tasks) if self._has_workers() else self._here(task)

    def close(self) -> None:
        self._dismiss()
        torch.set_num_threads(self._threads_before)

    def _here(self, task: Task) -> Iterator[Finished]:
        return ((task, *finished) for finished in self.evaluator.run(task))

    def _has_workers(self) -> bool:
        """Start them when that is worth it. They take some seconds, in which this one goes on."""
        if not (self._is_alone or self._processes) and (self._count or self._is_long()):
            count = self._count or min(_cores_to_use(), spare_bytes() // (_GROWTH * used_bytes()))
            self._is_alone = count < 2
            if not self._is_alone:
                try:
                    own_code = local_packages_of(self.evaluator)
                    self._processes = Processes(self.evaluator, count, own_code)
                    self._started = self._processes.submit(bool)
                except (PicklingError, TypeError) as error:  # it holds a lock, a file or the like
                    self._go_on_alone(error)
        return bool(self._processes and (self._count or self._started.done()))

    def _shared(self, first: Task, others: Iterator[Task]) -> Iterator[Finished]:
        assert self._processes
        processes, upcoming = self._processes, chain([first], others)
        given: dict[Task, Future[list[tuple[str, Record]]] | None] = {}
        try:
            while True:
                for task in islice(upcoming, processes.count + 1 - len(given)):
                    given[task] = None  # so that it is not lost if the workers are
                    given[task] = processes.submit(_records, task)
                if not (tasks := {future: task for task, future in given.items() if future}):
                    return
                for done in wait(tasks, return_when=FIRST_COMPLETED).done:
                    yield from [(tasks[done], *finished) for finished in done.result()]
                    del given[tasks[done]]
        except BrokenExecutor as error:
            self._go_on_alone(error)
            yield from chain.from_iterable(map(self._here, given))

    def _go_on_alone(self, error: Exception) -> None:
        cause = str(error).partition("\n")[0]
        log.warning("Other processes cannot do this study, so it goes on in one (%s)", cause)
        self._is_alone = True
        self._dismiss()

    def _dismiss(self) -> None:
        if self._processes:
            self._processes.close()
        self._processes = None


def _records(evaluator: Evaluator, task: Task) -> list[tuple[str, Record]]:
    return list(evaluator.run(task))


def _cores_to_use() -> int:
    limit = os.getenv("OMP_NUM_THREADS", "")
    return min(cpu_count(), int(limit)) if limit.isdigit() else cpu_count()
