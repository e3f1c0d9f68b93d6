import json
from pathlib import Path

import pytest

from armory_clamp.constraints.calibration.calibrate import calibrate
from armory_clamp.datasets.synthetic import StreetSettings, SyntheticStreets
from armory_clamp.defenses.adapt import as_defended

DEMO = Path(__file__).parents[1] / "scenarios/demo.json"
pytestmark = pytest.mark.thorough


def test_its_default_is_what_calibration_fits(detector):
    config = json.loads(DEMO.read_text())
    (written,) = config["scenario"]["kwargs"]["defenses"]["default"]["kwargs"]["constraints"]
    size = {side: config["dataset"][side] for side in ("width", "height")}
    streets = SyntheticStreets(StreetSettings(**size), "train")
    (fitted,) = calibrate([streets], detector=as_defended(detector)).constraints
    assert {"kind": fitted.kind, "say": fitted.say} == written


def test_the_default_holds_where_the_papers_defense_falls(run, tmp_path):
    assert not run(f"run {DEMO} -o out")

    verdicts = json.loads((tmp_path / "out/results.json").read_text())["results"]["study"][
        "verdicts"
    ]
    worst = {each["defense"]: each["metrics"]["map"] for each in verdicts}
    assert worst["default"] > 0.9 > 0.6 > worst["paper"]
