"""What our scenarios do otherwise than Armory's."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from armory import logs, paths
from armory.logs import log
from armory.scenarios.scenario import Scenario
from armory.utils import json_utils

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import write_atomically
from armory_clamp._support.imports import blaming
from armory_clamp.api.result import REPORT_FILE
from armory_clamp.evaluation import study
from armory_clamp.evaluation.config import Config, check_config, plan_of
from armory_clamp.evaluation.loading import RunOptions, load_study
from armory_clamp.evaluation.results import Results
from armory_clamp.evaluation.study_results import StudyResults
from armory_clamp.plugin.host import armorys_host
from armory_clamp.plugin.logs import join_armorys_log
from armory_clamp.report.page import Run, write_report
from armory_clamp.report.terminal import print_summary

_FLAGS = ("num_eval_batches", "skip_benign", "skip_attack", "skip_misclassified", "check_run")
_INTERRUPTED = 130  # the exit status


class EngineScenario(Scenario):
    """Runs a config on our engine, and keeps its results wherever they are sent."""

    is_evaluation: ClassVar[bool] = False

    def __init__(self, config: Config, **settings: Any) -> None:
        flags = {flag: settings.pop(flag, None) for flag in _FLAGS}
        with one_line_errors():
            check_config(config)
            if flags["skip_benign"] or flags["skip_misclassified"]:
                raise InputError(
                    "this scenario takes neither --skip-benign nor --skip-misclassified"
                )
            self.plan = plan_of(config, settings, self.is_evaluation)
            with blaming("scenario"):  # Armory's --check fails on an attack that is null
                super().__init__(config | {"attack": config["attack"] or {}}, **flags)
            self.original_config["attack"] = config["attack"]
        join_armorys_log(self.scenario_output_dir)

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
            try:
                self._evaluate()
            except KeyboardInterrupt:
                resumes = "the same command resumes" if self.plan.resume else "it must start again"
                log.warning(f"Stopped. The results are incomplete, and {resumes}.")
                sys.exit(_INTERRUPTED)
            self.save()

    def load_study(self) -> study.Study:
        """The engine, set up from the config and Armory's options."""
        self.user_init()
        records = Path(self.scenario_output_dir, "records")
        if self.plan.resume:
            shared = Path(paths.runtime_paths().output_dir, "armory-clamp-records")
            records = self.plan.records.expanduser() if self.plan.records else shared
        options = RunOptions(self.check_run, self.num_eval_batches, self.skip_attack)
        return load_study(self.config, self.plan, options, records, armorys_host())

    def write(self, results: dict[str, Any]) -> Path:
        """Write the results file, with `results` in Armory's envelope."""
        output = self.prepare_results() | {"results": results}
        name = self.config["sysconfig"].get("output_filename") or self.config["scenario"]["name"]
        path = Path(self.scenario_output_dir, f"{name}_{output['timestamp']}.json")
        # Sorted keys would put the classes in another order when the report is made again.
        write_atomically(path, json_utils.dumps(output, sort_keys=False).encode())
        return path

    def present(self, results: Results | StudyResults, path: Path) -> None:
        """Print the results, and write their report beside them."""
        print_summary(results)
        print(f"Results: {path}", flush=True)
        write_report([Run(results, path.parent)], path.with_name(REPORT_FILE))
        print(f"Report: {path.with_name(REPORT_FILE)}", flush=True)


@contextmanager
def one_line_errors() -> Iterator[None]:
    """End the run with status 1 and one line, or with `--debug` a traceback, on bad input."""
    try:
        yield
    except InputError as error:
        log.opt(exception=error if logs.is_debug() else None).error(str(error))
        sys.exit(1)
