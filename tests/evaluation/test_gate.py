import json

import pytest
from typer.testing import CliRunner

from armory_clamp._support.errors import InputError
from armory_clamp.cli import app


def cell(defense, attack, mean_ap, pixels=0):
    rates = dict.fromkeys(["disappearance_rate", "misclassification_rate", "true_positive_rate"])
    return {
        "defense": defense,
        "attack": attack,
        "frames": 4,
        "metrics": {"map": mean_ap, "ap_per_class": {}, "hallucinations_per_image": 1} | rates,
        "damage": 1,
        "patch_pixels": 9000,
        "pixels_changed": {"hsv": {"inside_patch": pixels, "outside_patch": 0}},
    }


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def check(*options, clean=0.6, attacked=0.3, pixels=8000, cells=2, **changes):
        source = {"name": "", "sha256": ""}
        study = {"title": "", "complete": True, "shortened_by": [], "environment": {}}
        study |= {"frames": 4, "frames_requested": 4, "records_computed": 8, "records_reused": 0}
        study |= {"scenes": 4, "data": source, "detector": source, "attacks": [], "defenses": []}
        study["cells"] = [cell("a|b", "clean", clean), cell("a|b", "x", attacked, pixels)][:cells]
        (tmp_path / "run").mkdir(exist_ok=True)
        (tmp_path / "run/r.json").write_text(json.dumps({"results": {"study": study | changes}}))
        return CliRunner().invoke(app, ["check", "run", "baseline.json", *options])

    assert check("--update").exit_code == 0
    return check


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({}, 0, "Passed; 0 figures moved"),
        ({"attacked": 0.35}, 0, "within tolerance"),
        ({"clean": 0.7}, 0, "better"),
        ({"clean": 0.58}, 1, "FAIL: worse"),
        ({"attacked": 0.1}, 1, "FAIL: worse"),
        ({"attacked": 0.5}, 1, "FAIL: the attack got weaker"),
        ({"attacked": None}, 1, "FAIL: missing"),
        ({"pixels": 100}, 1, "pixels_changed.hsv.inside_patch"),
        ({"cells": 1}, 1, "FAIL: missing"),
        ({"complete": False}, 1, "incomplete"),
        ({"shortened_by": ["--check"]}, 1, "only a --check"),
        ({"shortened_by": ["--index"]}, 1, "shortened by"),
        ({"frames": 3, "frames_requested": 3}, 1, "has 3 frames"),
    ],
)
def test_verdicts(check, changes, status, words):
    run = check(**changes)
    assert (run.exit_code, words in run.stdout) == (status, True)


def test_markdown_is_appended_with_names_as_text(check, tmp_path):
    (tmp_path / "summary.md").write_text("Before\n")
    check("--markdown", "summary.md", clean=0.5)
    text = (tmp_path / "summary.md").read_text()
    assert text.startswith("Before\n**Failed")
    assert r"| FAIL: worse | a\|b / clean | map | 0.6000 | 0.5000 |" in text


def test_updating_keeps_tolerances_and_refuses_partial_runs_and_other_files(check, tmp_path):
    path = tmp_path / "baseline.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"tolerances": {"*": {"absolute": 1}}})
    )
    check("--update", clean=0.9)
    assert check(clean=0.1).exit_code == 0
    assert "incomplete" in str(check("--update", complete=False).exception)
    path.write_text("{}")
    assert isinstance(check("--update").exception, InputError)
    assert path.read_text() == "{}"
