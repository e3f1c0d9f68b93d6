"""What does a study's tasks. `cluster` has the other kind."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from armory_clamp._support.threads import ordered_map
from armory_clamp.attacks.base import frames_at_once
from armory_clamp.evaluation.evaluator import Evaluator, Task
from armory_clamp.evaluation.fingerprint import environment
from armory_clamp.evaluation.records import Record

Finished = tuple[Task, str, Record]  # with the name of the record's defense


class Workers(Protocol):
    """`run` may be called many times before `close`."""

    def environment(self) -> dict[str, str]: ...
    def run(self, tasks: Iterable[Task]) -> Iterator[Finished]: ...
    def close(self) -> None: ...


class LocalWorkers:
    """This process, with a thread for each frame that the attacks want in hand at once."""

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator = evaluator
        asked = [each.attack.batch_size or 0 for each in evaluator.attacks.values()]
        self._threads = frames_at_once(max(asked, default=0), evaluator.detector.device)

    def environment(self) -> dict[str, str]:
        return environment(self.evaluator.detector.device)

    def run(self, tasks: Iterable[Task]) -> Iterator[Finished]:
        def finish(task: Task) -> Iterator[Finished]:
            return ((task, *finished) for finished in self.evaluator.run(task))

        if self._threads == 1:
            return (finished for task in tasks for finished in finish(task))
        batches = ordered_map(lambda task: list(finish(task)), tasks, self._threads)
        return (finished for batch in batches for finished in batch)

    def close(self) -> None:
        pass
