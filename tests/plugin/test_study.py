import json
import os
import signal
import subprocess
import sys
import time

import pytest

from armory_clamp.attacks import RobustDPatch
from armory_clamp.evaluation import evaluator, fingerprint
from tests.plugin.conftest import BIN, armory_run, figures

MINE = """
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch

class Dim(PreprocessorPyTorch):
    def __init__(self, table=None):
        super().__init__()
        self.calls = 0

    def forward(self, x, y=None):
        from my_helper import FACTOR
        self.calls += 1
        assert x.shape[1] == 3
        return x * FACTOR ** self.calls, y
"""


def counts(results):
    return results["study"]["records_computed"], results["study"]["records_reused"]


def cells(results):
    return {(cell["defense"], cell["attack"]): cell for cell in results["study"]["cells"]}


def records(home):
    return sorted(home.glob(".armory/outputs/armory-clamp-records/*/*.jsonl"))


def spy_on(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)

    def spy(*arguments, **settings):
        calls.append(arguments)
        return original(*arguments, **settings)

    monkeypatch.setattr(owner, name, spy)
    return calls


def test_shared_work_is_done_once_and_a_second_run_does_none(study, evaluate, monkeypatch):
    attacks = spy_on(monkeypatch, RobustDPatch, "perturb")
    predictions = spy_on(monkeypatch, evaluator, "detect_in")
    first = evaluate(study)
    assert (counts(first), len(attacks), len(predictions)) == ((16, 0), 2, 16)
    second = evaluate(study)
    assert (counts(second), len(attacks), len(predictions)) == ((0, 16), 2, 16)
    assert figures(second) == figures(first)
    study["scenario"]["kwargs"]["defenses"]["dct"] = {"name": "DCTConstraint"}
    assert (counts(evaluate(study)), len(attacks)) == ((6, 16), 2)


def test_cells_are_those_of_single_evaluations(study, config, evaluate):
    config["dataset"] = study["dataset"]
    single, found = evaluate(config)["armory_clamp"], cells(evaluate(study))
    for row, cell in {
        "undefended_benign": ("none", "clean"),
        "undefended_adversarial": ("none", "non-adaptive"),
        "benign": ("paper", "clean"),
        "adversarial": ("paper", "non-adaptive"),
    }.items():
        assert found[cell]["metrics"] == single["metrics"][row]
        assert found[cell]["pixels_changed"] == single["pixels_changed"].get(row, {})


@pytest.mark.thorough
def test_each_changed_input_makes_its_records_stale(study, evaluate, monkeypatch, tmp_path):
    from armory_clamp.models.bundled import bundled_detector
    from armory_clamp.models.weights import save_weights

    study["dataset"]["size"] = 1
    plan = study["scenario"]["kwargs"]
    del plan["attacks"]["clamping"]

    def reweigh():
        model = bundled_detector().model
        model.rpn.head.cls_logits.bias.data[0] += 0.5
        save_weights(model, model.classes, tmp_path / "other.safetensors", {})
        study["model"]["weights_file"] = "other.safetensors"

    for change, stale in [
        (lambda: None, 6),
        (lambda: plan.update(title="Other", defenses=dict(reversed(plan["defenses"].items()))), 0),
        (lambda: plan["attacks"]["non-adaptive"]["kwargs"].update(seed=1), 3),
        (lambda: plan["attacks"]["non-adaptive"].update(use_label=True), 3),
        (lambda: plan["defenses"]["hsv"]["kwargs"].update(backward="masked"), 2),
        (lambda: study["dataset"].update(train_size=3), 4),
        (lambda: study["dataset"].update(modality="rgb"), 6),
        (lambda: study["model"]["model_kwargs"].update(attack_losses=["loss_classifier"]), 6),
        (reweigh, 6),
        (lambda: monkeypatch.setattr(fingerprint, "_version", lambda name: "0"), 6),
        (lambda: monkeypatch.setattr(fingerprint, "_PRESENTATION", ("cli",)), 6),
    ]:
        change()
        assert counts(evaluate(study)) == (stale, 6 - stale)


def test_an_edit_to_a_users_defense_reuses_none_of_its_records(
    study, evaluate, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    plan = study["scenario"]["kwargs"]
    del plan["attacks"]["clamping"], plan["defenses"]["paper"]
    plan["defenses"]["mine"] = {"module": "mine", "name": "Dim", "kwargs": {"table": "table.txt"}}
    files = {"mine.py": MINE, "my_helper.py": "FACTOR = 1", "table.txt": "1"}
    edits = [{"mine.py": MINE + "# more"}, {"table.txt": "2"}, {"my_helper.py": "FACTOR = 0"}]
    for edit, expected in zip([files, {}, *edits], [12, 0, 4, 4, 4], strict=True):
        for name, text in edit.items():
            (tmp_path / name).write_text(text)
        for module in ("mine", "my_helper"):
            sys.modules.pop(module, None)
        results = evaluate(study)
        assert counts(results)[0] == expected
    assert cells(results)["mine", "clean"]["metrics"]["map"] == 0
    assert cells(results)["none", "clean"]["metrics"]["map"] > 0.2


def test_a_frames_records_do_not_depend_on_what_else_ran(study, evaluate, tmp_path):
    noise = {"augmentation": False, "apply_predict": True, "sigma": 0.05, "clip_values": [0, 1]}
    plan = study["scenario"]["kwargs"]
    plan["defenses"] = {
        "noise": {"module": "art.defences.preprocessor", "name": "GaussianAugmentation"}
        | {"kwargs": noise}
    }
    plan["records"] = "together"
    together = figures(evaluate(study))
    plan["records"], study["dataset"]["index"] = "apart", [1]
    assert evaluate(study)["study"]["shortened_by"] == ["--index"]
    del study["dataset"]["index"]
    assert figures(evaluate(study)) == together


def test_damaged_records_are_computed_again(study, evaluate, private_home):
    study["dataset"]["size"] = 1
    whole = evaluate(study)
    empty, altered, misplaced, *others = records(private_home)
    empty.write_bytes(b"")
    altered.write_bytes(altered.read_bytes().replace(b'"patch_pixels":', b'"patch_pixels":1'))
    misplaced.write_bytes(others[0].read_bytes())
    again = evaluate(study)
    assert counts(again) == (3, 5)
    assert figures(again) == figures(whole)


@pytest.mark.thorough
def test_a_killed_study_resumes_to_the_same_results(study, evaluate, private_home, tmp_path):
    study["dataset"]["size"] = 4
    (tmp_path / "study.json").write_text(json.dumps(study))
    command = [BIN / "armory", "run", tmp_path / "study.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as run:
        while len(records(private_home)) < 12:
            assert run.poll() is None
            time.sleep(0.05)
        os.killpg(run.pid, signal.SIGKILL)
        assert b" left" in run.stdout.read()
    finished = len(records(private_home))
    (path,) = private_home.glob(".armory/outputs/*/Study_*.json")
    assert json.loads(path.read_text())["results"]["complete"] is False
    resumed = armory_run(study, tmp_path)
    assert counts(resumed) == (32 - finished, finished)
    study["scenario"]["kwargs"]["resume"] = False
    unbroken = evaluate(study)
    assert counts(unbroken) == (32, 0)
    assert figures(resumed) == figures(unbroken)


def test_armorys_own_sections_join_the_study(study, evaluate):
    study["scenario"]["kwargs"] |= {"defenses": {}, "attacks": {}}
    study["defense"] = {"module": "art.defences.preprocessor", "name": "JpegCompression"}
    study["defense"] |= {"type": "Preprocessor", "kwargs": {"clip_values": [0, 1]}}
    study["attack"] = {
        "module": "armory.art_experimental.attacks.carla_obj_det_patch",
        "name": "CARLADapricotPatch",
        "knowledge": "white",
        "kwargs": {"max_iter": 9, "learning_rate": 0.05, "batch_size": 1, "verbose": False},
    }
    cell = cells(evaluate(study, check_run=True))["JpegCompression", "CARLADapricotPatch"]
    assert cell["pixels_changed"]["all"]["inside_patch"] > 0.9 * cell["patch_pixels"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"defences": {}}, "did you mean 'defenses'"),
        ({"defenses": {"x": {"name": "HSVConstrant"}}}, "did you mean 'HSVConstraint'"),
        ({"defenses": {"x": {"module": "builtins", "name": "dict"}}}, "is not a defense"),
        ({"defenses": {"none": {"name": "HSVConstraint"}}}, "'none' must be null"),
        (
            {"defenses": {"x": {"name": "HSVConstraint", "kwargs": {"apply_predict": False}}}},
            "would never run",
        ),
        ({"attacks": {"x": {"name": "RobustDPatch", "against": ["papr"]}}}, "did you mean 'paper'"),
        ({"attacks": {"x": {"name": "RobustDPatch", "kwargs": {"steps": 1}}}}, "setting 'steps'"),
        ({"fit_split": "dev"}, "the split being scored"),
    ],
)
def test_a_bad_study_gets_one_line(study, evaluate, capsys, changes, message):
    study["scenario"]["kwargs"] |= changes
    with pytest.raises(SystemExit, match="1"):
        evaluate(study)
    assert message in capsys.readouterr().out.splitlines()[-1]
