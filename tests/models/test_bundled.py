from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from armory_clamp._support.errors import InputError
from armory_clamp.datasets import FrameFolder
from armory_clamp.depth import Depth
from armory_clamp.frame import Frame, Objects
from armory_clamp.metrics import summarise
from armory_clamp.models.bundled import bundled_detector
from armory_clamp.models.crops import random_crop
from armory_clamp.models.weights import BUNDLED
from tests.helpers import pack, score_frame


def mean_ap(detector, folder):
    frames = FrameFolder(folder)
    return summarise(
        [score_frame(f.objects, detector.predict(f.as_input()[None])[0]) for f in frames]
    ).map


def scores(detector, x):
    return detector.predict(x[None])[0]["scores"].tolist()


def test_accuracy_on_real_frames(real_data, detector):
    assert mean_ap(detector, real_data / "carla-rgbd/eval") >= 0.55


@pytest.mark.thorough
def test_accuracy_in_another_town_and_with_depth(real_data, detector):
    assert mean_ap(detector, real_data / "carla-rgb/eval") >= 0.80
    assert mean_ap(bundled_detector(streams="rgb+depth"), real_data / "carla-rgbd/eval") >= 0.6


def test_only_the_two_stream_detector_reads_depth(detector, small_street):
    two_stream, x = bundled_detector(streams="rgb+depth"), small_street.as_input()
    assert scores(detector, x) == scores(detector, x[..., :3])
    assert scores(two_stream, x) != scores(detector, x)
    packed = replace(small_street, depth=Depth.of(pack(small_street.depth.metres())))
    assert scores(two_stream, packed.as_input()) == scores(two_stream, x)
    holes = x.copy()
    holes[x[..., 3] == 1, 3:] = np.nan
    assert scores(two_stream, holes) == scores(two_stream, x)
    with pytest.warns(UserWarning, match="no depth"):
        assert scores(two_stream, x[..., :3]) == pytest.approx(scores(detector, x), abs=1e-4)


def test_the_weights_are_small():
    assert BUNDLED.stat().st_size <= 12_000_000


def test_other_weights_files_are_refused(tmp_path):
    save_file({"weight": torch.zeros(1)}, tmp_path / "other")
    (tmp_path / "cut").write_bytes(BUNDLED.read_bytes()[:50_000])
    for name, cause in (
        ("other", "expected weights"),
        ("cut", "not a readable"),
        ("no", "no such"),
    ):
        with pytest.raises(InputError, match=f"{name}: {cause}"):
            bundled_detector(tmp_path / name)


def test_training_crops_keep_boxes_on_their_objects():
    rgb = np.zeros((200, 300, 3), np.uint8)
    rgb[80:120, 50:70] = 255
    frame, rng, seen = (
        Frame("a", rgb, objects=Objects.of([50, 80, 70, 120], [1])),
        np.random.default_rng(0),
        0,
    )
    for _ in range(30):
        crop, objects = random_crop(frame, 160, rng)
        for box in objects.boxes:
            rows, columns = (crop[..., 0] > crop[..., 0].max() / 2).nonzero()
            bright = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            np.testing.assert_allclose(box, bright, atol=2)
            seen += 1
    assert seen > 15
