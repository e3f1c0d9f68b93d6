import json
import re

import numpy as np
import pytest
import torch
from torchvision.models import detection
from typer.testing import CliRunner

from armory_clamp.cli import app
from armory_clamp.datasets.synthetic import StreetSettings, SyntheticStreets
from tests.helpers import write_coco
from tests.plugin.conftest import CONFIGS, SCENARIOS

SHIPPED = sorted([*CONFIGS.glob("*.json"), *SCENARIOS.glob("*.json")])


@pytest.fixture
def init(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_coco(tmp_path / "mine", SyntheticStreets(StreetSettings(size=3, width=320, height=240)))
    return lambda *options: CliRunner().invoke(app, ["init", "mine", *options])


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_shipped_configs_are_valid_and_name_no_path_of_ours(path):
    from armory.utils.configuration import load_config

    from armory_clamp.plugin.config import check_config, check_names

    config = load_config(str(path))
    check_config(config)
    check_names(config)
    assert "shared" not in path.read_text()


@pytest.mark.parametrize("name", sorted(path.stem for path in SCENARIOS.glob("*.json")))
def test_every_study_runs_on_a_users_folder(name, init, evaluate):
    made = init("--study", name)
    assert "3 in 3 scenes; the first is 320x240" in made.stderr
    assert "Depth:    log" in made.stderr
    assert "1 frames held out, which leaves 2 to score" in made.stderr
    study = evaluate(json.loads(made.stdout), check_run=True)["study"]
    cells = {(cell["defense"], cell["attack"]) for cell in study["cells"]}
    assert study["complete"]
    assert {(row["defense"], row["attack"]) for row in study["paper"]} <= cells


def test_table_1_counts_both_splits_beside_the_papers(init, evaluate, capsys):
    study = evaluate(json.loads(init("--study", "table1").stdout))["study"]
    defenses = {defense["name"]: defense for defense in study["defenses"]}
    assert defenses["HSV, hue only"]["training_pixels"] > defenses["HSV"]["training_pixels"]
    assert f"{defenses['CA']['valid_bins']} [1362]" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--study", "table9"], "choose from .*table1, table2, table3"),
        (["--study", "table1", "--fit-on", "./mine/"], "the data being scored"),
        (["-o", "mine/annotations.json"], "exists"),
    ],
)
def test_mistakes_are_named(init, options, message):
    with pytest.raises(ValueError, match=message):
        raise init(*options).exception


def test_from_a_recording_and_a_detector_of_ones_own_to_a_verdict(evaluate, tmp_path, monkeypatch):
    for name, split in (("mine", "dev"), ("clean", "train")):
        frames = list(SyntheticStreets(StreetSettings(size=1, width=320, height=240), split))
        write_coco(tmp_path / name, frames, depth=False)
        (tmp_path / name / "depth").mkdir()
        np.save(tmp_path / name / f"depth/{frames[0].name}.npy", frames[0].depth.metres())
    page = (CONFIGS.parent / "docs/detectors.md").read_text()
    (tmp_path / "my_detector.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    monkeypatch.syspath_prepend(tmp_path)
    torch.manual_seed(0)
    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=3)
    torch.save(model.state_dict(), tmp_path / "my_weights.pt")
    line = ["init", "mine", "--fit-on", "clean", "--depth-encoding", "metres"]
    config = json.loads(CliRunner().invoke(app, line).stdout)
    config |= json.loads("{" + re.findall(r"```json\n(.*?)```", page, re.S)[-1] + "}")
    study = evaluate(config, check_run=True)["study"]
    assert len(study["verdicts"][-1]["attacks"]) == 6
    assert study["cells"][-1]["pixels_changed"]["surface"]["outside_patch"] > 10_000

    config["scenario"]["kwargs"]["fit_on"] = ["mine"]
    with pytest.raises(SystemExit, match="1"):
        evaluate(config)
