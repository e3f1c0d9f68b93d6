"""Running a study to its end, with its results on disk always telling the truth."""

import time
from collections.abc import Callable

from armory_clamp.api.result import AuditResult
from armory_clamp.evaluation.examples import with_examples
from armory_clamp.evaluation.progress import Status
from armory_clamp.evaluation.study import Study
from armory_clamp.evaluation.study_results import StudyResults

_WORK_PER_SAVING = 20


def run_study(
    study: Study,
    on_status: Callable[[Status], object],
    save: Callable[[StudyResults], object] | None = None,
    draws_examples: bool = True,
) -> AuditResult:
    """Compute what is missing. `save` gets the unfinished results now and then.

    The process may be killed at any time, so they cannot wait for the end. Writing them takes
    longer with each frame, and is spaced out to match.
    """
    next_save, saved = 0.0, -1

    def report(status: Status) -> None:
        nonlocal next_save, saved
        if save and status.done != saved and (began := time.monotonic()) >= next_save:
            save(study.results())
            next_save, saved = began + _WORK_PER_SAVING * (time.monotonic() - began), status.done
        on_status(status)

    study.run(report)
    results = study.results()
    if not draws_examples:
        return AuditResult(results)
    if save:
        save(results)  # first, in case the pictures fail
    return AuditResult(*with_examples(study, results))
