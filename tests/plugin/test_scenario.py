import copy
import json
import re
from dataclasses import replace

import pytest

from armory_clamp.datasets.synthetic import StreetSettings, SyntheticStreets
from armory_clamp.frame import Objects
from tests.helpers import write_coco
from tests.plugin.conftest import CONFIGS

STOCK = {"module": "armory.scenarios.carla_object_detection", "name": "CarlaObjectDetectionTask"}


def armorys_figures(results):
    return {key: value for key, value in results.items() if "carla_od" in key}


@pytest.fixture
def folder_config(config, tmp_path):
    first, second, third = SyntheticStreets(StreetSettings(size=3, width=400, height=300))
    write_coco(tmp_path / "data/dev", [first, replace(second, objects=Objects())])
    write_coco(tmp_path / "data/train", [third])
    config["dataset"] = {"module": "armory_clamp.plugin", "name": "coco_folder", "batch_size": 1}
    config["dataset"] |= {"path": "data", "patch_size": 60}
    return config


def test_armorys_names_and_values_are_those_of_its_own_scenario(
    config, evaluate, profile, tmp_path
):
    profile.save(tmp_path / "profile.json")
    config["defense"]["kwargs"] = {"profile": "profile.json"}
    ours = armorys_figures(evaluate(config))
    config["scenario"] |= STOCK
    assert len(ours) == 10
    assert ours == armorys_figures(evaluate(config))


def test_a_transfer_run_reports_all_four_rows_and_the_pixels(folder_config, evaluate, capsys):
    folder_config["scenario"]["export_batches"] = True
    results = evaluate(folder_config)
    own = results["armory_clamp"]
    assert (results["complete"], own["frames"], own["shortened_by"]) == (True, 2, [])
    assert set(own["metrics"]) == {
        "benign",
        "adversarial",
        "undefended_benign",
        "undefended_adversarial",
    }
    clean, attacked = (own["pixels_changed"][row] for row in ("benign", "adversarial"))
    assert set(attacked) == {"dct", "hsv", "color", "all"}
    assert attacked["all"]["inside_patch"] > 0.9 * own["patch_pixels"] > 2500
    assert clean["dct"] == {"inside_patch": 0, "outside_patch": 0}
    shown = re.search(r"Defended, attacked +([\d.]+)", capsys.readouterr().out)
    assert float(shown[1]) == round(own["metrics"]["adversarial"]["map"], 3)

    folder_config["defense"] = None
    bare = evaluate(folder_config)["armory_clamp"]
    assert bare["metrics"]["adversarial"] == own["metrics"]["undefended_adversarial"]
    assert bare["pixels_changed"] == {}


@pytest.mark.parametrize(
    ("flags", "frames", "flag"),
    [
        ({"check_run": True}, 1, "--check"),
        ({"num_eval_batches": 2}, 2, "--num-eval-batches"),
        ({"skip_attack": True}, 3, "--skip-attack"),
    ],
)
def test_shortened_runs_say_so(config, evaluate, flags, frames, flag):
    own = evaluate(config, **flags)["armory_clamp"]
    assert (own["frames"], own["shortened_by"]) == (frames, [flag])
    assert ("adversarial" in own["metrics"]) == (flag != "--skip-attack")


def test_null_sections_work_under_check(config, evaluate):
    results = evaluate(config | {"attack": None, "defense": None, "metric": None}, check_run=True)
    assert list(results["armory_clamp"]["metrics"]) == ["benign"]
    assert len(armorys_figures(results)) == 5


def test_frames_attacked_at_once_score_the_same(config, evaluate):
    config["attack"]["use_label"] = True
    one_by_one = evaluate(config)["armory_clamp"]
    config["attack"]["kwargs"]["batch_size"] = 2
    assert evaluate(config)["armory_clamp"] == one_by_one


def test_targeted_attacks_take_armorys_targeters(config, evaluate):
    config["attack"]["kwargs"]["targeted"] = True
    config["attack"]["targeted_labels"] = {
        "module": "armory.utils.labels",
        "name": "CARLAOverObjectDetectionRandomTargeter",
        "kwargs": {"hallucination_per_label": 3},
    }
    first, second = (evaluate(config, check_run=True) for _ in range(2))
    assert "targeted_carla_od_AP_per_class" in first
    assert first["armory_clamp"] == second["armory_clamp"]


def test_armorys_two_stream_model_fits_the_same_config(config, evaluate, capsys):
    config["model"] |= {
        "module": "armory.baseline_models.pytorch.carla_multimodality_object_detection_frcnn",
        "name": "get_art_model_mm",
        "model_kwargs": {"num_classes": 4, "min_size": 150, "max_size": 200},
    }
    config["attack"]["kwargs"]["verbose"] = True
    assert evaluate(config, check_run=True)["complete"]
    assert "gradients by path: {'windowed': 1}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("module", "name", "settings"),
    [
        ("carla_obj_det_patch", "CARLADapricotPatch", {"verbose": False}),
        ("carla_obj_det_adversarial_patch", "CARLAAdversarialPatchPyTorch", {"optimizer": "pgd"}),
    ],
)
def test_our_defense_works_in_the_stock_scenario_against_stock_attacks(
    config, evaluate, module, name, settings
):
    module = f"armory.art_experimental.attacks.{module}"
    config["scenario"] |= STOCK
    settings = settings | {"max_iter": 1, "learning_rate": 0.05, "batch_size": 1}
    config["attack"] |= {"module": module, "name": name, "kwargs": settings}
    config["attack"]["use_label"] = name == "CARLAAdversarialPatchPyTorch"
    config["defense"] |= {"name": "HSVConstraint", "kwargs": {}}
    results = evaluate(config, check_run=True)
    assert results["perturbation_mean_l0"][0] > 0
    assert results["adversarial_carla_od_AP_per_class"][0]["mean"] > 0.3


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("carla_*.json")), ids=lambda path: path.stem)
def test_shipped_configs_run_on_real_frames(path, evaluate, real_data, tmp_path):
    (tmp_path / "data").symlink_to(real_data)
    own = evaluate(json.loads(path.read_text()), check_run=True)["armory_clamp"]
    assert 9000 < own["patch_pixels"] < 11000


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("attack.kwargs.max_itr", 1, "'max_itr'; did you mean 'max_iter'"),
        ("attack.use_lable", True, "attack: unknown setting 'use_lable'"),
        ("attack.name", "RobustDpatch", "did you mean 'RobustDPatch'"),
        ("attack.module", "armory_clamp.atacks", "No module named 'armory_clamp.atacks'"),
        ("dataset.patchsize", 1, "did you mean 'patch_size'"),
        ("dataset.path", "absent", "absent: no such file or folder"),
        ("dataset.index", [7], "past the last of 2 frames"),
        ("dataset.batch_size", 2, "batch_size"),
        ("defense.kwargs.fit_split", "dev", "the split being scored"),
        ("defense.kwargs", {"profile": "absent.json"}, "absent.json: no such file"),
        ("defense.type", "Postprocessor", "type must be 'Preprocessor'"),
        ("model.model_kwargs.stream", "rgb", "did you mean 'streams'"),
        ("model.weights_file", "absent.safetensors", "absent.safetensors: no such file"),
        ("scenario.export_batch", 1, "did you mean 'export_batches'"),
        ("scenario.kwargs.sede", 1, "unknown setting 'sede'"),
        ("metric.task", ["carla_od_mAP"], "carla_od_mAP"),
    ],
)
def test_a_bad_config_gets_one_line(folder_config, evaluate, capsys, key, value, message):
    config = section = copy.deepcopy(folder_config)
    *parents, last = key.split(".")
    for parent in parents:
        section = section[parent]
    section[last] = value
    with pytest.raises(SystemExit, match="1"):
        evaluate(config)
    output = capsys.readouterr().out
    assert message in output.splitlines()[-1]
    assert "Traceback" not in output


def test_a_corrupt_frame_leaves_results_marked_incomplete(
    folder_config, evaluate, tmp_path, private_home
):
    (tmp_path / "data/dev/rgb/synthetic_dev_0001.png").write_text("")
    with pytest.raises(SystemExit, match="1"):
        evaluate(folder_config)
    (path,) = private_home.glob(".armory/outputs/*/*.json")
    assert json.loads(path.read_text())["results"]["complete"] is False
