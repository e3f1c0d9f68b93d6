import importlib
import json
import re
import shlex
import sys

import numpy as np
import pytest
import torch
from torchvision.models import detection
from typer.testing import CliRunner

from armory_clamp.cli import app
from armory_clamp.datasets.synthetic import StreetSettings, SyntheticStreets
from armory_clamp.evaluation.plan import Plan
from tests.helpers import examples, write_coco
from tests.plugin.conftest import CONFIGS, SCENARIOS

SHIPPED = sorted([*CONFIGS.glob("*.json"), *SCENARIOS.glob("*.json")])


@pytest.fixture
def init(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_coco(tmp_path / "mine", SyntheticStreets(StreetSettings(size=3, width=320, height=240)))
    return lambda *options: CliRunner().invoke(app, ["init", "mine", "--no-precheck", *options])


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_shipped_configs_are_valid_and_name_no_path_of_ours(path):
    from armory.utils.configuration import load_config

    from armory_clamp.evaluation.config import check_config

    config = load_config(str(path))
    check_config(config)
    for section in filter(None, map(config.get, ("model", "dataset", "defense", "attack"))):
        assert hasattr(importlib.import_module(section["module"]), section["name"])
    assert "shared" not in path.read_text()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(path.stem, marks=[pytest.mark.thorough] * (path.stem in ("audit", "limits")))
        for path in sorted(SCENARIOS.glob("*.json"))
    ],
)
def test_every_study_runs_on_a_users_folder(name, init, evaluate):
    made = init("--study", name)
    assert "3 in 3 scenes; the first is 320x240" in made.stderr
    assert "Depth:    log" in made.stderr
    fitted = "fitted on 1 frames held out\nScored:   2 frames"
    assert ("Scored:   3 frames" if name == "baselines" else fitted) in made.stderr
    study = evaluate(json.loads(made.stdout), check_run=True)["study"]
    cells = {(cell["defense"], cell["attack"]) for cell in study["cells"]}
    assert study["complete"]
    assert {(row["defense"], row["attack"]) for row in study["paper"]} <= cells


@pytest.mark.thorough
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
        (["--class-map", "ridder=pedestrian"], "no category 'ridder'"),
        (["--class-map", "vehicle"], "expected NAME=CLASS"),
        (["--defense", "blur.py"], "expected MODULE.NAME"),
        (["--defense", "armory_clamp.baselines.JPG"], "did you mean 'JPEG'"),
        (["--study", "baselines", "--defense", "armory_clamp.baselines.JPEG"], "already has"),
        (["--detector", "ssd300_vgg16"], "--classes: name those"),
        (["--detector", "mine.build", "--classes", "coco"], "numbered in several ways"),
        (["--detector", "ssd300_vgg16", "--classes", "coco"], "--weights: .* needs a file"),
        (["--detector", "mine/annotations.json"], "is a file"),
        (["--weights", "absent.pt"], "no such file"),
        (["--detector", "facebook/detr-resnet-50", "--two-stream"], "does not apply"),
    ],
)
def test_mistakes_are_named(init, options, message):
    with pytest.raises(ValueError, match=message):
        raise init(*options).exception


@pytest.mark.parametrize(
    ("options", "name", "kwargs"),
    [
        ("--two-stream", "compact_detector", {"streams": "rgb+depth"}),
        ("--detector some/model.v2", "huggingface_detector", {"model": "some/model.v2"}),
        (
            "--detector ssd300_vgg16 --classes bg,Auto --class-map auto=car --weights w.pt",
            "torchvision_detector",
            {
                "architecture": "ssd300_vgg16",
                "classes": ["bg", "Auto"],
                "class_map": {"auto": "car"},
            },
        ),
        (
            "--detector ./lab/net.py:build --classes bg,car --two-stream",
            "art_detector",
            {
                "module": "lab.net",
                "name": "build",
                "classes": ["bg", "car"],
                "class_map": {},
                "depth": True,
            },
        ),
    ],
)
def test_detectors_are_named_as_people_name_them(
    init, tmp_path, monkeypatch, options, name, kwargs
):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/net.py").write_text("def build(): ...")
    (tmp_path / "w.pt").touch()
    monkeypatch.syspath_prepend(tmp_path)
    config = json.loads(init(*options.split()).stdout)
    assert (config["model"]["name"], config["model"]["model_kwargs"]) == (name, kwargs)
    assert "class_map" not in config["dataset"]


@pytest.mark.parametrize(
    "detector", ["facebook/detr-resnet-50", "ssd300_vgg16 --classes coco --weights w.pt"]
)
def test_a_class_map_reaches_a_detector_whose_classes_are_not_typed(init, tmp_path, detector):
    (tmp_path / "w.pt").touch()
    coco = json.loads((tmp_path / "mine/annotations.json").read_text())
    coco["categories"] += [{"id": 8, "name": "bicycle"}, {"id": 9, "name": "rider"}]
    (tmp_path / "mine/annotations.json").write_text(json.dumps(coco))
    maps = "--class-map bicycle=none --class-map train=vehicle --class-map rider=pedestrian"
    config = json.loads(init(*f"--detector {detector} {maps}".split()).stdout)
    assert config["model"]["model_kwargs"]["class_map"] == {"bicycle": None, "train": "vehicle"}
    assert config["dataset"]["class_map"] == {"bicycle": None, "rider": "pedestrian"}


def test_a_configs_class_map_must_name_the_datas_categories(init):
    from armory_clamp.plugin import coco_folder

    with pytest.raises(ValueError, match="class_map: mine has no category 'ridder'"):
        coco_folder(path="mine", class_map={"ridder": "pedestrian"})


def test_an_added_defense_faces_every_attack_on_frames_spread_over_the_recording(init, tmp_path):
    write_coco(tmp_path / "mine", SyntheticStreets(StreetSettings(size=8, width=160, height=120)))
    made = init("--study", "limits", "--defense", "armory_clamp.baselines:JPEG", "--frames", "3")
    config = json.loads(made.stdout)
    plan = Plan(**config["scenario"]["kwargs"])
    assert all("JPEG" in plan.targets(attack) for attack in plan.attacks.values())
    assert config["dataset"]["index"] == [0, 2, 4]


def test_the_readmes_way_from_ones_own_recording_detector_and_defense_to_a_verdict(
    evaluate, tmp_path, monkeypatch, capsys
):
    for name, split in (("my/recording", "dev"), ("clean", "train")):
        (frame,) = SyntheticStreets(StreetSettings(size=1, width=320, height=240), split)
        coco = write_coco(tmp_path / name, [frame], depth=False)
        coco["categories"][1]["name"] = "Auto"
        (tmp_path / name / "annotations.json").write_text(json.dumps(coco))
        (tmp_path / name / "depth").mkdir()
        np.save(tmp_path / name / f"depth/{frame.name}.npy", frame.depth.metres())
    for module, page in (("my_detector", "detectors"), ("my_defense", "extending")):
        (tmp_path / f"{module}.py").write_text(examples(f"docs/{page}.md", "python")[0])
        monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    torch.manual_seed(0)
    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=3)
    torch.save(model.state_dict(), tmp_path / "my_weights.pt")
    commands = "".join(examples("README.md", "sh")).replace("\\\n", "")
    line = shlex.split(re.search("^armory-clamp (init .*--detector.*)", commands, re.M)[1], True)
    line += ["--fit-on", "clean", "--depth-encoding", "metres", "--class-map", "auto=car"]
    line += ["--attack", "transfer", "--attack", "lure", "--threat", "surface"]
    assert "finds next to none" in str(CliRunner().invoke(app, line).exception)
    line.append("--no-precheck")  # its weights are random
    assert CliRunner().invoke(app, line).exit_code == 0
    config = json.loads((tmp_path / line[line.index("-o") + 1]).read_text())
    study = evaluate(config, check_run=True)["study"]
    verdicts = {verdict["defense"]: len(verdict["attacks"]) for verdict in study["verdicts"]}
    assert verdicts == {"none": 1, "default": 2, "Blur": 2}
    default = next(cell for cell in study["cells"] if cell["defense"] == "default")
    assert default["metrics"]["ap_per_class"]["car"] > 0.3  # from depth alone
    printed = capsys.readouterr().out
    assert "none: blind detector" in printed  # its weights are random
    assert "map to no class" not in printed

    config["scenario"]["kwargs"]["fit_on"] = ["my/recording"]
    with pytest.raises(SystemExit, match="1"):
        evaluate(config)
