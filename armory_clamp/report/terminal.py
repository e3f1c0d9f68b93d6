"""What a terminal shows: a run's progress, and then its results."""

import io
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column

from armory_clamp._support.errors import printable
from armory_clamp.evaluation.progress import Status
from armory_clamp.evaluation.results import Results
from armory_clamp.evaluation.study_results import StudyResults
from armory_clamp.report.evaluation_tables import evaluation_tables, extent
from armory_clamp.report.headlines import verdict_lines
from armory_clamp.report.study_tables import study_tables
from armory_clamp.report.table import plain_console

_SECONDS_BETWEEN_LINES = 10
_IN_THE_REPORT_ONLY = ("matrix", "losses")
_MOST_CLASSES_PRINTED = 8

OnStatus = Callable[[Status], None]


@contextmanager
def progress_display(shown: bool = True) -> Iterator[OnStatus]:
    """One bar on standard error or, where that is no terminal, a plain line now and then."""
    console = Console(stderr=True)
    if not shown:
        yield lambda status: None
    elif not (console.is_terminal or console.is_jupyter):
        yield progress_lines(lambda line: print(line, file=sys.stderr, flush=True))
    else:
        doing = Column(ratio=3, no_wrap=True, overflow="ellipsis")
        columns = (
            BarColumn(bar_width=None, table_column=Column(ratio=1)),
            MofNCompleteColumn(),
            TextColumn("{task.fields[left]}", markup=False),
            TextColumn("{task.description}", markup=False, table_column=doing),
        )
        with Progress(*columns, console=console, transient=True, expand=True) as bar:
            task = bar.add_task("reading the frames", total=None, left="")
            yield lambda status: bar.update(
                task,
                total=status.total,
                completed=status.done,
                description=_doing(status),
                left=_time_left(status),
            )


def progress_lines(write: Callable[[str], object]) -> OnStatus:
    """Says how much there is to do, and then every few seconds where the run is."""
    last, announced = -float("inf"), False

    def report(status: Status) -> None:
        nonlocal last, announced
        if status.doing is None:
            write(
                f"{status.reused} records are stored, and {status.total - status.done} to compute"
            )
        elif time.monotonic() - last >= _SECONDS_BETWEEN_LINES or (
            status.seconds_left is not None and not announced
        ):
            last, announced = time.monotonic(), status.seconds_left is not None
            write(
                f"{status.done} of {status.total} records; {_doing(status)}; {_time_left(status)}"
            )

    return report


def print_summary(results: Results | StudyResults, console: Console | None = None) -> None:
    """The tables, whatever casts doubt on them, and last the verdicts."""
    console = console or plain_console()
    console.out(f"\n{extent(results)}")
    if isinstance(results, StudyResults):
        tables, doubts = study_tables(results, with_reasons=False), list(_doubts(results))
    else:
        tables, doubts = evaluation_tables(results), []
    for name, table in tables.items():
        is_wide = name == "classes" and len(results.classes) > _MOST_CLASSES_PRINTED
        if name not in _IN_THE_REPORT_ONLY and not is_wide:
            table.print(console)
    for line in doubts:
        console.out(printable(line))


def summary_text(results: StudyResults) -> str:
    """What `print_summary` prints."""
    text = io.StringIO()
    print_summary(results, plain_console(text))
    return text.getvalue().strip("\n")


def _doubts(results: StudyResults) -> Iterator[str]:
    yield from results.warnings
    for finding in results.findings:
        yield f"{finding.defense}: {finding.kind}. {finding.sign} {finding.advice}"
    yield from verdict_lines(results)


def _doing(status: Status) -> str:
    if status.doing is None:
        return ""
    return printable("frame {}, defense {}, attack {}".format(*status.doing))


def _time_left(status: Status) -> str:
    if status.seconds_left is None:
        return "time left not yet known"
    return f"about {timedelta(seconds=round(status.seconds_left))} left"
