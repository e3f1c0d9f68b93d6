"""Defenses against attacks, under `armory run`."""

from pathlib import Path

from armory.instrument import del_globals
from armory.logs import log

from armory_clamp.api.running import run_study
from armory_clamp.evaluation.result_files import stored_form
from armory_clamp.plugin.base import EngineScenario
from armory_clamp.report.terminal import progress_lines


class Study(EngineScenario):
    """The defenses and attacks in `scenario.kwargs`, and those of the config's own sections."""

    def _evaluate(self) -> None:
        self.outcome = run_study(
            self.load_study(),
            progress_lines(log.info),
            save=lambda results: self.write(stored_form(results)),
        )
        del_globals()

    def save(self) -> None:
        self.outcome.write_pictures(Path(self.scenario_output_dir))
        results = self.outcome.results
        self.present(results, self.write(stored_form(results)))
