import copy
import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from armory_clamp import load_data
from armory_clamp.datasets.synthetic import StreetSettings, SyntheticStreets
from armory_clamp.frame import Objects
from tests.helpers import example, examples, quick_audit, stored_records, write_coco
from tests.plugin.conftest import CONFIGS, figures

STOCK = {"module": "armory.scenarios.carla_object_detection", "name": "CarlaObjectDetectionTask"}
DAPRICOT, ADVERSARIAL = "CARLADapricotPatch", "CARLAAdversarialPatchPyTorch"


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


def test_classes_select_frames_and_a_defense_is_fitted_on_a_folder(folder_config, evaluate):
    folder_config["defense"]["kwargs"] = {"preset": "paper", "fit_on": ["data/train"]}
    folder_config["dataset"]["class_ids"] = [1, 2]  # what `--classes` sets
    own = evaluate(folder_config, skip_attack=True)["armory_clamp"]
    assert (own["frames"], own["shortened_by"]) == (1, ["--classes", "--skip-attack"])
    assert set(own["pixels_changed"]["benign"]) == {"dct", "hsv", "color", "all"}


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
        ("attack.threat", {"on": "anywhere"}, "needs the scenario `Study`"),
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


def test_a_corrupt_frame_is_refused_before_any_record_or_result(
    folder_config, evaluate, tmp_path, private_home, capsys
):
    (tmp_path / "data/dev/rgb/synthetic_dev_0001.png").write_text("")
    with pytest.raises(SystemExit, match="1"):
        evaluate(folder_config)
    assert "synthetic_dev_0001.png: not a readable" in capsys.readouterr().out.splitlines()[-1]
    assert not list(private_home.glob(".armory/outputs/**/*.json*"))


def stock_attack(name, **settings):
    module = "carla_obj_det_patch" if name == DAPRICOT else "carla_obj_det_adversarial_patch"
    settings |= {"max_iter": 2, "learning_rate": 0.05, "batch_size": 1, "verbose": False}
    section = {"module": f"armory.art_experimental.attacks.{module}", "name": name}
    return section | {"knowledge": "white", "kwargs": settings, "use_label": name != DAPRICOT}


@pytest.mark.parametrize(
    ("name", "streams", "threat"),
    [
        (DAPRICOT, "rgb", {}),
        (DAPRICOT, "rgb+depth", {"on": "object"}),
        (ADVERSARIAL, "rgb", {}),
        (ADVERSARIAL, "rgb", {"turn": 30}),
        (ADVERSARIAL, "rgb+depth", {"depth_metres": 0.5}),
    ],
)
def test_armorys_own_attacks_keep_to_our_threat_models(config, evaluate, name, streams, threat):
    settings = {"optimizer": "pgd", "learning_rate_depth": 0.05} if name == ADVERSARIAL else {}
    config["attack"] = stock_attack(name, **settings) | {"threat": threat}
    config["model"]["model_kwargs"]["streams"], config["defense"] = streams, None
    config["dataset"]["size"] = 1
    results = evaluate(config)
    assert results["complete"]
    assert results["perturbation_mean_l0"][0] > 0


def test_a_stock_attack_may_move_depth_only_where_the_threat_says_so(config, evaluate, capsys):
    config["attack"] = stock_attack(ADVERSARIAL, optimizer="pgd", learning_rate_depth=0.05)
    config["model"]["model_kwargs"]["streams"], config["defense"] = "rgb+depth", None
    with pytest.raises(SystemExit, match="1"):
        evaluate(config)
    assert '"threat": {"depth_metres"' in capsys.readouterr().out.splitlines()[-1]


def test_a_stock_scenario_gets_a_whole_defense_through_its_model(
    config, evaluate, surface_profile, tmp_path, monkeypatch
):
    (tmp_path / "my_defense.py").write_text(example("NoSpecks"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_defense", raising=False)
    surface_profile.save(tmp_path / "profile.json")
    model = json.loads("{" + examples("docs/extending.md", "json")[1] + "}")["model"]
    config["dataset"] |= {"size": 2, "width": 320, "height": 240}
    config["defense"] = None

    def invented(config):
        results = evaluate(config, skip_attack=True)
        return results["benign_mean_carla_od_hallucinations_per_image"][0]

    stock = config | {"scenario": config["scenario"] | STOCK}
    mine = {"module": "my_defense", "name": "NoSpecks", "type": "Preprocessor", "kwargs": {}}
    assert (
        invented(stock | {"model": model}) == invented(config | {"defense": mine}) < invented(stock)
    )

    model["model_kwargs"] = {"defense": "profile.json"}
    ours = {"module": "armory_clamp.defenses", "name": "DistributionClamp"}
    whole = evaluate(stock | {"model": model, "attack": stock_attack(DAPRICOT)}, check_run=True)
    section = mine | ours | {"kwargs": {"profile": "profile.json"}}
    expected = evaluate(config | {"defense": section}, check_run=True, skip_attack=True)
    assert armorys_figures(expected).items() <= armorys_figures(whole).items()
    assert whole["perturbation_mean_l0"][0] > 0


def test_the_three_fronts_give_the_same_records(study, evaluate, run, tmp_path):
    settings = {"size": 1, "train_size": 2, "width": 320, "height": 240}
    plan = {"defenses": {"paper": "paper"}, "attacks": ["transfer", "coarse"]}
    plan["threats"] = [{"size": 48}]
    study["dataset"] |= settings
    study["scenario"]["kwargs"] = plan | {"max_iter": 2, "fit_split": "train"}
    (tmp_path / "study.json").write_text(json.dumps(study))
    first = evaluate(study)
    assert run("run study.json -o second") == 0
    second = json.loads((tmp_path / "second/results.json").read_text())["results"]
    third = quick_audit(load_data("synthetic_streets", **settings), **plan, records="third")
    expected = stored_records(Path.home() / ".armory/outputs/armory-clamp-records")
    assert len(expected) == 5
    assert stored_records(tmp_path / "second/records") == expected
    assert stored_records(tmp_path / "third") == expected
    assert figures(first) == figures(second)
    assert third.results.model_dump(mode="json")["verdicts"] == first["study"]["verdicts"]


def test_an_evaluation_is_the_same_under_both_commands(config, evaluate, run, tmp_path):
    config["dataset"]["size"] = 1
    config["defense"] = {"module": "armory_clamp.baselines", "name": "RandomResizeAndPad"}
    config["defense"] |= {"type": "Preprocessor", "kwargs": {"most": 0.3}}
    config["scenario"]["kwargs"] = {"coco_ap": True}
    own = evaluate(config)["armory_clamp"]
    assert run("run run0.json -o out") == 0
    assert json.loads((tmp_path / "out/results.json").read_text())["results"]["armory_clamp"] == own
    clean, bare = (own["metrics"][row] for row in ("benign", "undefended_benign"))
    assert clean["map"] > 0.6 * bare["map"]  # so its boxes were mapped back
    assert 0 < clean["coco_ap"] < clean["map"]
