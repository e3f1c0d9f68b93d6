"""Through the real commands, in processes of their own."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

BIN = Path(sys.executable).parent


def results_in(folder):
    (path,) = folder.glob("*/*.json")
    return json.loads(path.read_text())["results"], path.parent


def test_the_demo_runs_from_any_folder_into_an_absolute_one(tmp_path):
    options = ["--check", "--index", "1", "--output-dir", tmp_path / "out"]
    command = [BIN / "armory-clamp", "demo", *options]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    results, folder = results_in(tmp_path / "out")
    assert results["complete"]
    assert results["study"]["shortened_by"] == ["--check", "--index"]
    assert "Worst cases" in run.stdout
    assert run.stdout.splitlines()[-1] == f"Report: {folder / 'report.html'}"
    courses = [cell["course"] for cell in results["study"]["cells"] if cell["course"]]
    assert {path for course in courses for path in course["paths"]} == {"windowed"}


def test_an_evaluation_exports_samples_and_a_report(config, evaluate, private_home):
    config["scenario"]["export_batches"], config["dataset"]["index"] = 1, [2]
    evaluate(config)
    _, folder = results_in(private_home / ".armory/outputs")
    assert "Defended, attacked" in (folder / "report.html").read_text()
    assert (folder / "saved_samples/batch_0_ex_0_scenario.x_adv_with_boxes.png").is_file()
    truth = json.loads((folder / "saved_samples/ground_truth_boxes_coco_format.json").read_text())
    assert {box["image_id"] for box in truth} == {2}


@pytest.mark.thorough
def test_ctrl_c_leaves_results_marked_incomplete(config, private_home, tmp_path):
    config["dataset"]["size"], config["defense"] = 100, None
    (tmp_path / "config.json").write_text(json.dumps(config))
    command = [BIN / "armory", "run", tmp_path / "config.json"]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it

    def finished():
        if not list(private_home.glob(".armory/outputs/*/*.json")):
            return 0
        return results_in(private_home / ".armory/outputs")[0]["armory_clamp"]["frames"]

    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True, preexec_fn=heed
    ) as run:
        while finished() < 2:
            assert run.poll() is None
            time.sleep(0.1)
        os.killpg(run.pid, signal.SIGINT)
        run.communicate(timeout=60)
    results, _ = results_in(private_home / ".armory/outputs")
    assert results["complete"] is False
    assert 1 <= results["armory_clamp"]["frames"] < results["armory_clamp"]["frames_requested"]
