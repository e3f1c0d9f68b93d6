"""What our scenarios do otherwise than Armory's."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from armory import logs, paths
from armory.logs import log
from armory.scenarios.scenario import Scenario
from armory.utils import json_utils

from armory_clamp.errors import InputError
from armory_clamp.files import write_atomically

FLAGS = ("num_eval_batches", "skip_benign", "skip_attack", "skip_misclassified", "check_run")


class CarefulScenario(Scenario):
    """Keeps its results wherever they are sent, and reports the user's faults as one line."""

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


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        log.opt(exception=error if logs.is_debug() else None).error(str(error))
        sys.exit(1)
