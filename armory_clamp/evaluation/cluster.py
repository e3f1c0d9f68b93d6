"""Running a study's tasks on Ray. Workers get all they need from the driver, which stores."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

from armory_clamp._support.devices import chosen_device, private_copy
from armory_clamp._support.errors import InputError
from armory_clamp.evaluation.evaluator import Evaluator, Task
from armory_clamp.evaluation.fingerprint import environment, local_packages_of
from armory_clamp.evaluation.plan import RaySettings
from armory_clamp.evaluation.records import Record

log = logging.getLogger(__name__)

_ATTEMPTS = 4
_PATIENCE_SECONDS = 120


class _Worker:
    def start(self, evaluator: bytes, threads: int, on_gpu: bool) -> dict[str, str]:
        from ray import cloudpickle

        torch.set_num_threads(threads)
        device = chosen_device("gpu" if on_gpu else "cpu")
        self.evaluator: Evaluator = private_copy(cloudpickle.loads(evaluator), device)
        return environment(device)

    def run(self, task: Task) -> list[tuple[str, Record]]:
        return list(self.evaluator.run(task))


class RayWorkers:
    """One task at a time on each worker. That of a worker that is lost goes to another."""

    def __init__(self, evaluator: Evaluator, settings: RaySettings) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ImportError:
            raise InputError("ray: needs the extra: pip install '.[ray]'") from None
        self._ray, self._settings = ray, settings
        # Ray's memory monitor kills a worker with an error of its own.
        self._lost = ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError
        self._calls: dict[Any, tuple[Any, Task | None]] = {}
        self._idle: list[Any] = []
        self._environment: dict[str, str] = {}
        with ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(settings.threads)  # the driver fits universal patches
            if not ray.is_initialized():  # or else it is the user's, and stays up
                self._connect()
                stack.callback(ray.shutdown)
            resources = ray.cluster_resources()
            self._gpus = settings.gpus if settings.gpus is not None else float("GPU" in resources)
            room = resources.get("CPU", 0) // settings.threads
            room = min(room, resources.get("GPU", 0) // self._gpus) if self._gpus else room
            if not (count := settings.workers or int(room)):
                raise InputError(f"ray: the cluster has no room for a worker: {resources}")
            self._evaluator = ray.put(self._pickled(evaluator))
            stack.callback(self._dismiss)
            for _ in range(count):
                self._hire()
            self._cleanup = stack.pop_all()

    def environment(self) -> dict[str, str]:
        """That of the first worker to start. The others must match it."""
        try:
            self._environment = self._answer(self._next_call())
        except self._lost as error:
            raise InputError(f"ray: a worker could not start ({error})") from None
        return self._environment

    def close(self) -> None:
        self._cleanup.close()

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, str, Record]]:
        upcoming, idle = iter(tasks), self._idle
        waiting: list[Task] = []
        losses: Counter[Task] = Counter()
        while True:
            if not waiting and (following := next(upcoming, None)):
                waiting.append(following)
            if waiting and idle:
                worker, task = idle.pop(), waiting.pop()
                self._calls[worker.run.remote(task)] = worker, task
                continue
            if not waiting and not any(task for _, task in self._calls.values()):
                return
            call = self._next_call()
            worker, given = self._calls.pop(call)
            try:
                answer = self._answer(call)
            except self._lost:
                log.warning("A worker was lost; its work goes to another")
                if given:
                    losses[given] += 1
                    if losses[given] == _ATTEMPTS:
                        raise InputError(
                            f"{given.frame.name}: {_ATTEMPTS} workers died on it"
                        ) from None
                    waiting.append(given)
                self._ray.kill(worker)  # frees its place, if it still holds one
                self._hire()
                continue
            if given:
                yield from ((given, defense, record) for defense, record in answer)
            elif differing := sorted(answer.items() ^ self._environment.items()):
                raise InputError(f"ray: workers differ, so their results would too: {differing}")
            idle.append(worker)

    def _connect(self) -> None:
        address = self._settings.address
        # Left to itself, Ray counts Armory's CUDA_VISIBLE_DEVICES=-1 as one GPU.
        usable = torch.cuda.device_count() if torch.cuda.is_available() else 0
        own = {} if address else {"include_dashboard": False, "num_gpus": usable}
        try:
            self._ray.init(address or "local", logging_level=logging.WARNING, **own)
        except (ConnectionError, self._ray.exceptions.RayError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"ray: cannot join {address} ({cause})") from None

    def _dismiss(self) -> None:
        for worker in [*self._idle, *(worker for worker, _ in self._calls.values())]:
            self._ray.kill(worker)

    def _hire(self) -> None:
        needs = {"num_cpus": self._settings.threads, "num_gpus": self._gpus}
        worker = self._ray.remote(**needs)(_Worker).remote()
        started = worker.start.remote(self._evaluator, self._settings.threads, self._gpus > 0)
        self._calls[started] = worker, None

    def _next_call(self) -> Any:
        while not (done := self._ray.wait(list(self._calls), timeout=_PATIENCE_SECONDS)[0]):
            if not any(task for _, task in self._calls.values()):
                log.warning("Still waiting for the cluster to start a worker")
        return done[0]

    def _answer(self, call: Any) -> Any:
        try:
            return self._ray.get(call)
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError):
                raise error.cause from None
            raise

    def _pickled(self, evaluator: Evaluator) -> bytes:
        """The user's own modules travel with it, since workers may not have them."""
        pickler = self._ray.cloudpickle
        for name in local_packages_of(evaluator) & sys.modules.keys():
            pickler.register_pickle_by_value(sys.modules[name])
        return pickler.dumps(private_copy(evaluator, torch.device("cpu")))
