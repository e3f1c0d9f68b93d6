"""Armory's releases and weights, on replicas. The weights are random."""

import hashlib
import json
import os

import numpy as np
import pytest
import torch
from armory.baseline_models.pytorch import carla_multimodality_object_detection_frcnn as two_stream

from armory_clamp._support.errors import InputError
from armory_clamp.plugin import official_detector
from tests.plugin.conftest import CONFIGS, armory_run
from tests.replicas import served

MODELS = "baseline_models/pytorch"


def features(model, x):
    model.transform.min_size, model.transform.max_size = (96,), 128
    with torch.no_grad():
        return model.eval().backbone(model.transform(x)[0].tensors)["0"]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """A file for four classes and one for three, under the names of torchvision 0.10."""
    folder = tmp_path_factory.mktemp("weights")
    for classes in (3, 4):
        torch.manual_seed(0)
        state = two_stream.get_art_model_mm({"num_classes": classes}, {}).model.state_dict()
        old = {}
        for name, tensor in state.items():
            name = name.replace("head.conv.0.0.", "head.conv.")
            stem, _, last = name.rpartition(".0.")
            old[f"{stem}.{last}" if "_blocks" in name else name] = tensor
        torch.save(old, folder / f"{classes}.pt")
    return folder


def test_two_stream_weights_get_their_releases_normalisation(weights, old_armory):
    path, x = str(weights / "4.pt"), torch.rand(1, 6, 96, 128, generator=torch.manual_seed(0))
    old = old_armory(f"{MODELS}/carla_multimodality_object_detection_frcnn.py")
    expected = {
        release: features(builder.get_art_model_mm({"num_classes": 4}, {}, path).model, x)
        for release, builder in (("v1", old), ("street", two_stream))
    }
    assert not torch.allclose(expected["v1"], expected["street"], rtol=0.1)
    for release, theirs in expected.items():
        ours = official_detector({"release": release, "streams": "rgb+depth"}, {}, path)
        assert torch.equal(features(ours.model.detector.model, x), theirs)


def test_rgb_weights_are_downloaded_once_and_give_armorys_features(old_armory, tmp_path):
    old = old_armory(f"{MODELS}/carla_single_modality_object_detection_frcnn.py")
    theirs = old.get_art_model({"num_classes": 4, "weights_backbone": None}, {}).model
    torch.save(theirs.state_dict(), tmp_path / "rgb.pt")
    sha256 = hashlib.sha256((tmp_path / "rgb.pt").read_bytes()).hexdigest()
    with served(tmp_path) as (url, asked):
        for _ in range(2):
            ours = official_detector({"url": f"{url}/rgb.pt", "sha256": sha256}, {})
    assert asked == ["/rgb.pt"]
    x = torch.rand(1, 3, 96, 128, generator=torch.manual_seed(0))
    found, expected = features(ours.model.detector.model, x), features(theirs, x)
    assert (found - expected).norm() < 1e-5 * expected.norm()


def test_weights_that_hold_code_are_refused_unrun(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": MakesAFolder()}, tmp_path / "bad.pt")
    with pytest.raises(InputError, match="not a file of plain tensors"):
        official_detector({}, {}, str(tmp_path / "bad.pt"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.thorough
@pytest.mark.parametrize("release", ["v1", "street", "overhead"])
def test_each_shipped_config_runs_on_its_replica(release, releases, weights, tmp_path):
    config = json.loads((CONFIGS / f"official_{release}.json").read_text())
    config["model"]["weights_file"] = str(weights / f"{3 if release == 'overhead' else 4}.pt")
    archives = {split: releases(release, split) for split in ("dev", "train")}
    with served(archives["dev"][0].parent) as (url, _):
        for split, (archive, sha256) in archives.items():
            config["dataset"][split] = {"url": f"{url}/{archive.name}", "sha256": sha256}
        study = armory_run(config, tmp_path, "--check")["study"]
    assert study["complete"]
    assert study["data"]["name"] == f"armory/{release}/dev"
    attacked = study["cells"][-1]
    assert attacked["pixels_changed"]["all"]["inside_patch"] > attacked["patch_pixels"] / 2 > 0


@pytest.mark.thorough
def test_armorys_own_dataset_gives_the_same_study(releases, evaluate, study, monkeypatch, tmp_path):
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    archive, _ = releases("street", "dev")
    unpacked = str(archive.parent / "street")
    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", lambda *_: unpacked)
    study["scenario"]["kwargs"] |= {"fit_split": None, "defenses": {}}
    study["dataset"] = {
        "module": "armory_clamp.plugin",
        "name": "official_release",
        "batch_size": 1,
    }
    study["dataset"] |= {"release": "street", "dev": {"path": unpacked}}
    ours = evaluate(study)["study"]
    study["dataset"] = {
        "module": "armory.data.adversarial_datasets",
        "name": "carla_obj_det_dev",
        "batch_size": 1,
        "modality": "both",
        "cache_dataset": False,
        "dataset_dir": str(tmp_path / "tfds"),
    }
    theirs = evaluate(study)["study"]
    assert theirs["frames"] == 2
    for first, second in zip(ours["cells"], theirs["cells"], strict=True):
        assert np.isclose(first["metrics"]["map"], second["metrics"]["map"])
    study["scenario"] |= {"name": "PatchEvaluation", "kwargs": {}}
    study["attack"] = {"module": "armory_clamp.attacks", "name": "RobustDPatch", "kwargs": {}}
    study["attack"]["knowledge"] = "white"
    assert evaluate(study, check_run=True)["armory_clamp"]["patch_pixels"] > 0
