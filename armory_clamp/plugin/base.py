"""What our scenarios do otherwise than Armory's."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from armory import logs, paths
from armory.logs import log
from armory.scenarios.scenario import Scenario
from armory.utils import json_utils

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import write_atomically
from armory_clamp.evaluation.results import Results
from armory_clamp.evaluation.study_results import StudyResults
from armory_clamp.report.evaluation_tables import extent
from armory_clamp.report.page import Run, write_report

FLAGS = ("num_eval_batches", "skip_benign", "skip_attack", "skip_misclassified", "check_run")
_WORK_PER_SAVING = 20


class CarefulScenario(Scenario):
    """Keeps its results wherever they are sent, and reports the user's faults as one line."""

    _next_save = 0.0

    def _set_output_dir(self, eval_id: str) -> None:
        folders = paths.runtime_paths()
        output = Path(folders.output_dir, eval_id).resolve()
        if output == Path(folders.tmp_dir, eval_id).resolve():
            # Armory deletes `<output_dir>_<time>` as its temporary folder, but not `<output_dir>`.
            prefix, _, started = eval_id.rpartition("_")
            eval_id = str(Path(folders.output_dir, prefix, started).resolve())
            Path(eval_id).mkdir(parents=True, exist_ok=True)
        super()._set_output_dir(eval_id)

    def evaluate(self) -> None:
        with one_line_errors():
            self._evaluate()
            self.save()

    def save_progress(self, write: Callable[[], object]) -> None:
        """Armory kills this process on Ctrl-C, so the file on disk must always tell the truth.

        Writing it takes longer with each frame, and is spaced out to match.
        """
        if (began := time.monotonic()) >= self._next_save:
            write()
            self._next_save = began + _WORK_PER_SAVING * (time.monotonic() - began)

    def shortened_by(self, attack_was_skipped: bool) -> list[str]:
        options = {
            "--check": self.check_run,
            "--num-eval-batches": self.num_eval_batches,
            "--index": self.config["dataset"].get("index") is not None,
            "--classes": self.config["dataset"].get("class_ids") is not None,
            "--skip-attack": attack_was_skipped,
        }
        return [option for option, used in options.items() if used]

    def write(self, results: dict[str, Any]) -> Path:
        output = self.prepare_results() | {"results": results}
        name = self.config["sysconfig"].get("output_filename") or self.config["scenario"]["name"]
        path = Path(self.scenario_output_dir, f"{name}_{output['timestamp']}.json")
        write_atomically(path, json_utils.dumps(output).encode())
        return path

    def present(self, results: Results | StudyResults, path: Path) -> None:
        """Print the results, and write their report beside them."""
        run = Run(results, path.parent)
        print(f"\n{extent(results)}")
        for name, table in run.tables().items():
            if name != "matrix":
                table.print()
        if isinstance(results, StudyResults):
            for warning in results.warnings:
                print(warning)
            for finding in results.findings:
                print(f"{finding.defense}: {finding.kind}. {finding.sign} {finding.advice}")
            for verdict in results.verdicts:
                if verdict.unconverged:
                    print(f"{verdict.defense}: not converged: {', '.join(verdict.unconverged)}")
        print(f"Results: {path}", flush=True)
        write_report([run], path.with_name("report.html"))
        print(f"Report: {path.with_name('report.html')}", flush=True)


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        log.opt(exception=error if logs.is_debug() else None).error(str(error))
        sys.exit(1)
