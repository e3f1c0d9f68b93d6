"""What does a study's jobs. `cluster` has the other kind."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from armory_clamp.evaluation.bench import Bench, Job
from armory_clamp.evaluation.fingerprint import environment
from armory_clamp.evaluation.records import Record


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
