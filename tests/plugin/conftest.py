import copy
import json
import logging
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

CONFIGS = Path(__file__).parents[2] / "configs"
SCENARIOS = CONFIGS.with_name("scenarios")
BIN = Path(sys.executable).parent


@pytest.fixture
def config():
    """The demo, cut down to three small frames and two steps."""
    config = json.loads((CONFIGS / "demo.json").read_text())
    config["dataset"] |= {"size": 3, "train_size": 3, "width": 400, "height": 300}
    config["attack"]["kwargs"]["max_iter"] = 2
    config["scenario"].pop("export_batches")
    return config


@pytest.fixture
def evaluate(tmp_path, private_home, monkeypatch):
    """Run a config as `armory run`'s child process does, but without its start-up time."""
    from armory import instrument, logs, paths
    from armory.scenarios import main

    for attribute in ("handlers", "propagate"):  # the scenario takes these over
        logger = logging.getLogger("armory_clamp")
        monkeypatch.setattr(logger, attribute, getattr(logger, attribute))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(paths, "NO_DOCKER", True)

    def evaluate(config, **flags):
        name = f"run{len(list(tmp_path.glob('run*.json')))}"
        (tmp_path / f"{name}.json").write_text(json.dumps(config | {"eval_id": name}))
        instrument.del_globals()
        logs.logfile_directory = None
        logs.update_filters([])
        main.run_config(f"{name}.json", **flags)
        (path,) = (private_home / ".armory/outputs" / name).glob("*.json")
        return json.loads(path.read_text())["results"]

    yield evaluate
    logs.log.remove()


@pytest.fixture
def study():
    """The regression study, cut down to two small frames and two steps, and resumable."""
    config = json.loads((SCENARIOS / "regression.json").read_text())
    config["dataset"] |= {"size": 2, "train_size": 2, "width": 320, "height": 240}
    plan = config["scenario"]["kwargs"]
    plan["resume"] = True
    plan["attacks"]["clamping"].pop("against")
    for attack in plan["attacks"].values():
        attack["kwargs"]["max_iter"] = 2
    return config


def armory_run(config, folder, *options):
    """The results of the real command, run in `folder` with the config on standard input."""
    output = Path(tempfile.mkdtemp(dir=folder))
    command = [BIN / "armory", "run", "-", "--output-dir", output, *options]
    run = subprocess.run(
        command, input=json.dumps(config), cwd=folder, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    (path,) = output.glob("*/*.json")
    return json.loads(path.read_text())["results"]


def figures(results):
    """A study's results, less timings and the count of reused records."""
    study = copy.deepcopy(results["study"])
    for defense in study["defenses"]:
        del defense["milliseconds"]
    return {key: value for key, value in study.items() if not key.startswith("records_")}
