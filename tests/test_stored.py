"""What earlier releases wrote opens whole. Each folder in `stored/` is from that release."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from armory_clamp.cli import app
from armory_clamp.constraints.profile import Profile
from armory_clamp.evaluation.gate import Baseline
from armory_clamp.evaluation.records import RecordStore
from armory_clamp.evaluation.result_files import read_results

pytestmark = pytest.mark.parametrize(
    "release", sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda path: path.name
)


def assert_holds(opened, stored):
    """A later release may add keys and raise the version, but lose nothing."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"version"}:
            assert_holds(opened[key], stored[key])
    elif isinstance(stored, list):
        for pair in zip(opened, stored, strict=True):
            assert_holds(*pair)
    else:
        assert opened == stored


@pytest.mark.parametrize(
    ("name", "load", "within"),
    [
        ("profile", Profile.load, []),
        ("baseline", Baseline.load, []),
        ("study", read_results, ["results", "study"]),
        ("evaluation", read_results, ["results", "armory_clamp"]),
    ],
)
def test_files_open_whole(release, name, load, within):
    stored = json.loads((release / f"{name}.json").read_text())
    for key in within:
        stored = stored[key]
    assert_holds(load(release / f"{name}.json").model_dump(mode="json"), stored)


def test_records_open_whole(release):
    (path,) = release.glob("records/*/*.jsonl")
    record = RecordStore(release / "records").load(path.stem)
    assert record.patch.pictures
    assert_holds(record.model_dump(mode="json"), json.loads(path.read_text().splitlines()[0]))


def test_results_still_pass_their_gate_and_make_a_report(release, tmp_path):
    study, page = str(release / "study.json"), tmp_path / "report.html"
    assert CliRunner().invoke(app, ["check", study, str(release / "baseline.json")]).exit_code == 0
    assert CliRunner().invoke(app, ["report", study, "-o", str(page)]).exit_code == 0
    assert "Worst cases" in page.read_text()
