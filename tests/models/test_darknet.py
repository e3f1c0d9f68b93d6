"""Darknet's files. `test_families` compares every kind of layer with a literal reference."""

import pytest
import torch

from armory_clamp._support.errors import InputError
from armory_clamp.models.loading import load_detector
from benchmarks import coco128
from tests.models.families import NAMES, X
from tests.reference import darknet


@pytest.fixture
def cfg(tmp_path):
    (tmp_path / "things.names").write_text("\r\n".join(NAMES) + "\r\n\r\n")
    return darknet.write_model(tmp_path, "yolo")


def test_either_file_finds_the_other_and_the_names(cfg):
    by_cfg = load_detector(cfg, device_type="cpu")
    by_weights = load_detector(cfg.with_suffix(".weights"), device_type="cpu")
    assert by_cfg.classes == by_weights.classes == dict(enumerate(NAMES))
    assert torch.equal(by_cfg.candidates(X).logits, by_weights.candidates(X).logits)
    boxed = load_detector(cfg, letterbox=True, device_type="cpu")
    assert not torch.equal(boxed.candidates(X).logits, by_cfg.candidates(X).logits)
    (cfg.parent / "things.names").unlink()
    with pytest.raises(InputError, match=r"name the 3 of .*yolo.names"):
        load_detector(cfg)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[dropout]", "[lstm]", r"yolo.cfg:\d+: \[lstm\] layers are not supported"),
        ("= mish", "= stair", "activation 'stair' is not supported"),
        ("groups = 4", "xnor = 1", "xnor is not supported"),
        ("groups = 4", "groups = 3", "3 groups do not divide"),
        ("filters = 8", "filters = 8000000000", "too short for its .cfg"),
        ("size = 5", "size = 3", "too long for its .cfg"),
        ("from = 1", "from = 40", "does not come before"),
        ("from = 1", "from = 0", r"\[shortcut\] does not fit its input of 8x16x24 and 8x32x48"),
        ("classes = 3", "classes = 4", r"\[yolo\] does not fit"),
        ("mask = 2, 3", "mask = 2, 4", "for each anchor"),
        ("width = 96", "width = wide", "needs numbers for width"),
        ("[net]", "[nets]", "starts with"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(cfg, old, new, message):
    cfg.write_text(cfg.read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=message):
        load_detector(cfg)


def test_a_real_model_scores_as_it_does_in_opencv(real_data):
    metrics, frames, classes = coco128.measure(real_data, "yolo-fastest-1.1")
    assert (frames, classes) == (128, 80)
    # OpenCV 4.11's Darknet reader, scored by pycocotools. OpenCV 5 no longer has that reader.
    assert metrics.coco_ap50 == pytest.approx(0.371, abs=0.005)
