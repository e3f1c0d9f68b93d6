import json
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from tests.helpers import stored_records
from tests.plugin.conftest import figures

WITNESS = """
import os, sys
from pathlib import Path
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch

class Witness(PreprocessorPyTorch):
    def forward(self, x, y=None):
        if "RAY_JOB_ID" in os.environ:
            assert not {"tensorflow", "armory", "witness"} & set(sys.modules)
            Path(f"worker-{os.getpid()}").touch()
        return x * 0.9, y
"""
ISOLATED = ["unshare", "--map-root-user", "--net"]


@pytest.mark.thorough
def test_two_nodes_with_one_killed_give_the_plain_loops_records(
    study, evaluate, tmp_path, private_home, monkeypatch, request
):
    pytest.importorskip("ray")
    if sys.platform != "linux" or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs a network namespace")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "witness.py").write_text(WITNESS)
    plan = study["scenario"]["kwargs"]
    study["dataset"]["size"] = 8
    plan["defenses"] = {"mine": {"module": "witness", "name": "Witness"}}
    plan["attacks"] = {"dpatch": {"name": "RobustDPatch", "kwargs": {"max_iter": 8}}}
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)
    plan["records"] = "plain"
    plain = evaluate(study)

    plan |= {"records": "ray", "ray": {"address": "127.0.0.2:6390"}}
    study["sysconfig"]["output_dir"] = "ray"
    (tmp_path / "study.json").write_text(json.dumps(study))
    options = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "1000"}
    options |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    with tempfile.TemporaryDirectory() as scratch:  # short, since Ray puts sockets in it
        script = [sys.executable, Path(__file__).with_name("two_nodes.py"), "study.json", scratch]
        run = subprocess.run(
            [*ISOLATED, *script],
            env=os.environ | options,
            capture_output=True,
            text=True,
            timeout=400,
        )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "A worker was lost" in run.stdout
    assert len(stored_records(tmp_path / "plain")) == 24
    assert stored_records(tmp_path / "ray") == stored_records(tmp_path / "plain")
    (path,) = private_home.glob(".armory/outputs/ray_*/*.json")
    assert figures(json.loads(path.read_text())["results"]) == figures(plain)
