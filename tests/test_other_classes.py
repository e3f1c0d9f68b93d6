"""Classes other than CARLA's, from `calibrate` and `train` to the results."""

import json

import pytest

from armory_clamp import load_data, load_detector
from armory_clamp.constraints.profile import Profile
from armory_clamp.models.bundled import bundled_detector
from armory_clamp.models.weights import save_weights
from tests.helpers import quick_audit, write_coco

NAMES = ["stop sign", "dog", "Ampel (rot)"]


def write_renamed(folder, frames, names):
    """CARLA's classes under these names, with ids that fall. Any others are left out."""
    coco = write_coco(folder, frames)
    coco["categories"] = [{"id": 90 - at, "name": name} for at, name in enumerate(names, start=1)]
    kept = [each for each in coco["annotations"] if each["category_id"] <= len(names)]
    coco["annotations"] = [each | {"category_id": 90 - each["category_id"]} for each in kept]
    (folder / "annotations.json").write_text(json.dumps(coco))


def test_trained_weights_know_their_classes(run, streets, tmp_path):
    write_renamed(tmp_path / "data", streets[:2], NAMES[:2])
    assert run("train data -o w.safetensors --steps 1") == 0
    detector, data = load_detector("w.safetensors"), load_data("data")
    assert detector.classes == data.classes
    assert sorted(detector.classes.values()) == ["dog", "stop sign"]
    assert quick_audit(data[:1], detector=detector).results.classes == list(data.classes.values())
    assert "--class-map" in run("init data --only")  # the bundled weights know neither


def test_renaming_every_class_changes_no_figure(run, streets, tmp_path, capsys):
    model = bundled_detector().model
    model.classes = dict(enumerate(NAMES, start=1))
    save_weights(model, model.classes, tmp_path / "renamed.safetensors", {})
    options = "--only --attack lure --threat surface --steps 2 --coco-ap"
    cells, sizes = [], []
    for name, names, weights in (
        ("carla", ["pedestrian", "vehicle", "traffic_light"], ""),
        ("other", NAMES, "--weights renamed.safetensors"),
    ):
        write_renamed(tmp_path / f"{name}-fit", streets[1:], names)
        write_renamed(tmp_path / name, streets[:1], names)
        assert run(f"calibrate {name}-fit -o {name}.json --preset surface") == 0
        profile = Profile.load(tmp_path / f"{name}.json")
        assert sorted(profile.classes) == sorted(names)
        sizes.append([profile.constraints[-1].sizes.get(each) for each in names])
        assert run(f"audit {name} -o {name}-out --defense {name}.json {options} {weights}") == 0
        study = json.loads((tmp_path / f"{name}-out/results.json").read_text())["results"]["study"]
        assert sorted(study["classes"]) == sorted(names)
        clean, attacked = (cell["metrics"] for cell in study["cells"][-2:])
        assert 0 < clean["coco_ap"] < clean["map"]
        assert attacked["coco_ap"] is not None
        cells.append([clean["coco_ap"], *map(clean["ap_per_class"].get, names)])
    assert cells[0] == pytest.approx(cells[1])
    assert sizes[0] == sizes[1] != [None] * 3
    printed, page = capsys.readouterr().out, (tmp_path / "other-out/report.html").read_text()
    assert all(text in printed and text in page for text in ("stop sign", "dog", "AP50:95"))
