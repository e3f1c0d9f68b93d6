"""Names, files and objects as `load_detector`, a config and the command line give them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torchvision import models
from torchvision.models import detection
from torchvision.models._api import WeightsEnum

from armory_clamp._support.errors import InputError
from armory_clamp.evaluation.fingerprint import digest
from armory_clamp.frame import Detections, Objects
from armory_clamp.metrics import score_frame
from armory_clamp.models.detector import Candidates, Detector
from armory_clamp.models.loading import DETECTORS, load_detector
from armory_clamp.models.sections import model_section
from tests.helpers import examples
from tests.models.families import (
    LABELS,
    NAMES,
    RGB,
    SMALL,
    Squares,
    X,
    lively,
    torchvision_model,
    transformers_model,
    ultralytics_model,
)
from tests.reference import darknet

CPU = {"device_type": "cpu"}
SSDLITE = "ssdlite320_mobilenet_v3_large"


def python(code, **options):
    root = Path(__file__).parents[2]
    environment = os.environ | {"PYTHONPATH": str(root)}
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=environment, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_detects_as(detector, model):
    with torch.no_grad():
        theirs = Detections.of(model(X)[0], detector.classes)
    theirs = theirs[np.isin(theirs.labels, list(detector.classes))]
    assert len(theirs)
    np.testing.assert_array_equal(detector.detect(X).scores, theirs.scores)


@pytest.fixture(scope="module")
def ssdlite(tmp_path_factory):
    """Fine-tuned from torchvision's default build, whose backbone would be downloaded."""
    with pytest.MonkeyPatch.context() as patch:
        imagenet = models.mobilenet_v3_large().state_dict()
        patch.setattr(WeightsEnum, "get_state_dict", lambda *_, **__: imagenet)
        model = lively(models.get_model(SSDLITE, num_classes=4), (96, 128))
    path = tmp_path_factory.mktemp("ssdlite") / "w.pth"
    torch.save({"model": model.state_dict()}, path)
    return model, path


def test_a_name_and_a_config_give_the_same_detector():
    by_config = DETECTORS["compact_detector"](None, streams="rgb")
    assert digest(load_detector("compact")) == digest(by_config)
    assert digest(load_detector("compact", streams="rgb+depth")) != digest(by_config)


def test_ssdlite_loads_from_either_of_torchvisions_builds(ssdlite, tmp_path):
    narrow = torchvision_model(detection.ssdlite320_mobilenet_v3_large)
    save_file(narrow.state_dict(), tmp_path / "w.safetensors")
    for model, path in (ssdlite, (narrow, tmp_path / "w.safetensors")):
        assert_detects_as(load_detector(SSDLITE, weights=path, classes=LABELS, **CPU), model)


def test_coco_v1_weights_give_torchvisions_own_output(tmp_path, monkeypatch):
    name, settings = "retinanet_resnet50_fpn", SMALL | {"score_thresh": 0.01}
    state = lively(models.get_model(name, weights_backbone=None, **SMALL), (96, 128)).state_dict()
    state = {key: value for key, value in state.items() if "num_batches" not in key}
    torch.save(state, tmp_path / "w.pth")
    monkeypatch.setattr(WeightsEnum, "get_state_dict", lambda *_, **__: state)
    theirs = models.get_model(name, weights="COCO_V1", **settings).eval()
    options = {"weights": tmp_path / "w.pth", "classes": "coco", "builder_kwargs": settings} | CPU
    assert_detects_as(load_detector(name, **options), theirs)
    with pytest.raises(AssertionError):
        assert_detects_as(load_detector(name, **options, batch_norm_eps=1e-5), theirs)


@pytest.mark.parametrize(
    "family", ["rcnn", "retinanet", "by name", "detr", "darknet", "yolo", "own"]
)
def test_too_few_or_too_many_classes_are_refused(family, detector, ssdlite, tmp_path):
    source, count = {
        "rcnn": lambda: (detector, 4),
        "retinanet": lambda: (torchvision_model(detection.RetinaNet), 4),
        "by name": lambda: (SSDLITE, 4),
        "detr": lambda: (transformers_model("Detr"), 3),
        "darknet": lambda: (darknet.write_model(tmp_path, "yolo"), 3),
        "yolo": lambda: (ultralytics_model("yolo11n.yaml"), 80),
        "own": lambda: (Squares(), 4),
    }[family]()
    weights = ssdlite[1] if family == "by name" else None
    for wrong in (count - 1, count + 1):
        with pytest.raises(InputError, match=f"{wrong} names for a detector with {count} labels"):
            load_detector(source, weights=weights, classes=[f"n{i}" for i in range(wrong)])


def test_a_car_and_a_truck_on_one_object_are_one_vehicle():
    class Undecided(Detector):
        classes = ("car", "truck")

        def candidates(self, x):
            return Candidates(x.new_tensor([[9, 9, 50, 40]]), x.new_tensor([[2, 1]]) + x.mean())

    assert len(load_detector(Undecided()).detect(X)) == 2
    merged = load_detector(Undecided(), class_map={"car": "vehicle", "truck": "vehicle"})
    assert merged.detect(X).names.tolist() == ["vehicle"]


def test_detr_finds_what_its_own_pipeline_finds(small_street):
    pytest.importorskip("transformers")
    detector = load_detector("facebook/detr-resnet-50", **CPU)
    model, processor = detector.model, detector.processor
    processor.size = {"shortest_edge": 360, "longest_edge": 600}
    outputs = model(**processor(small_street.rgb, return_tensors="pt"))
    (theirs,) = processor.post_process_object_detection(outputs, 0.9, [(300, 400)])
    expected = Objects.of(theirs["boxes"].tolist(), theirs["labels"].tolist())
    assert len(expected.labels) >= 2
    x = torch.tensor(small_street.rgb).permute(2, 0, 1)[None] / 255
    assert score_frame(expected, detector.detect(x)).found.all()
    processor.pad_size = {"height": 416, "width": 544}
    assert score_frame(expected, detector.detect(x)).found.all()


@pytest.mark.parametrize("kind", ["RTDetr", "DFine"])
def test_a_frame_that_keeps_its_size_is_padded_to_what_the_model_needs(kind, tmp_path):
    model = transformers_model(kind)
    model.save_pretrained(tmp_path)
    pytest.importorskip("transformers").RTDetrImageProcessor().save_pretrained(tmp_path)
    found = load_detector(tmp_path, resize=False, **CPU).candidates(X)
    centres = model(nn.functional.pad(X, (0, 21, 0, 9))).pred_boxes[0, :, :2]
    expected = centres * torch.tensor([224, 160])
    ours = (found.boxes[:, :2] + found.boxes[:, 2:]) / 2
    torch.testing.assert_close(ours, expected, atol=0.01, rtol=0)  # frozen norms round otherwise


def test_ultralytics_loads_its_files_offline_and_leaves_the_process_as_it_was(tmp_path):
    yolo = ultralytics_model("yolo11n.yaml")
    torch.save({"model": yolo.model, "train_args": {"imgsz": 96}}, tmp_path / "mine.pt")
    torch.save(yolo.model.state_dict(), tmp_path / "state.pt")
    expected = load_detector(yolo, size=96, **CPU).detect(X).scores
    by_architecture = load_detector("yolo11n.yaml", weights=tmp_path / "state.pt", size=96, **CPU)
    np.testing.assert_array_equal(by_architecture.detect(X).scores, expected)
    torch.save(X, tmp_path / "x")
    code = """if True:
        import os, sys, cv2, numpy, PIL.Image, torch
        from armory_clamp.models.loading import load_detector
        def refuse(event, _):
            if event in ("socket.getaddrinfo", "socket.connect"):
                os._exit(3)
        sys.addaudithook(refuse)
        def state():
            printing = numpy.get_printoptions(), str(torch.arange(99))
            threads = cv2.getNumThreads(), torch.get_num_threads()
            return dict(os.environ), printing, threads, torch.save, PIL.Image.open, cv2.imread
        os.environ.pop("OMP_NUM_THREADS", None)
        cv2.setNumThreads(2)
        before = state()
        detector = load_detector("mine.pt", device_type="cpu")
        print(detector.detect(torch.load("x")).scores.tolist())
        assert state() == before
        assert not {"armory", "tensorflow", "transformers"} & set(sys.modules)
    """
    np.testing.assert_allclose(json.loads(python(code, cwd=tmp_path)), expected, atol=1e-5)


def test_a_pickle_that_is_not_ultralytics_is_refused_unrun(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": MakesAFolder()}, tmp_path / "bad.pt")
    with pytest.raises(InputError, match="holds no model of the ultralytics package"):
        load_detector(tmp_path / "bad.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("retinanet_resnet50", {}, "did you mean 'retinanet_resnet50_fpn'"),
        (SSDLITE, {"classes": "coco"}, "needs one"),
        (SSDLITE, {"weights": "w.pth"}, "classes: name those"),
        (SSDLITE, {"weights": "w.pth", "classes": "coco"}, "does not fit .*Missing key"),
        (SSDLITE, {"weights": "w.pth", "classes": "cocoa"}, "'cocoa' is no file"),
        ("w.pth", {}, "is a file, but not one of"),
        ("yolo11n.pt", {}, "no such file"),
        ("text.pt", {}, "not a readable torch checkpoint"),
        ("compact", {"stream": "rgb"}, "did you mean 'streams'"),
        ("compact", {"device_type": "cuda"}, "'cpu' or 'gpu'"),
        ("compact", {"class_map": {"boat": None}}, "no category 'boat'"),
        ("os.getcwd", {}, "cannot use a str"),
        (nn.Identity(), {}, "subclass of Detector"),
        (Squares(), {"weights": "w.pth"}, "has its own"),
        (Squares(), {"size": 3}, "unknown setting 'size'"),
    ],
)
def test_mistakes_are_named(source, settings, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"weight": torch.ones(1)}, "w.pth")
    Path("text.pt").write_text("no weights")
    with pytest.raises(InputError, match=message) as caught:
        load_detector(source, **settings)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda found: (found.boxes, found.logits), "must return Candidates, not a tuple"),
        (lambda found: Candidates(found.boxes[None], found.logits), r"Nx4, not \(1, 63, 4\)"),
        (lambda found: Candidates(found.boxes, found.logits[:, 1:]), r"\(63, 4\).*not \(63, 3\)"),
        (lambda found: Candidates(found.boxes, found.logits.detach()), "no gradient"),
    ],
)
def test_a_users_wrong_candidates_are_named(change, message):
    class Mine(Squares):
        def candidates(self, x):
            return change(super().candidates(x))

    with pytest.raises(InputError, match=f"Mine: .*{message}"):
        load_detector(Mine())


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    art, own, loading = examples("docs/detectors.md", "python")
    Path("an_art_detector.py").write_text(art)
    Path("my_grid.py").write_text(own + "\nready = Grid()")
    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=3)
    torch.save(model.state_dict(), "w.pt")
    found = load_detector("an_art_detector:build", weights="w.pt", classes=["-", "car", "person"])
    assert found.classes == {1: "car", 2: "person"}
    for spelling in ("my_grid.Grid", "my_grid:ready", "./my_grid.py:Grid"):
        assert set(load_detector(spelling, **CPU).detect(X).names) == {"car", "person"}
    exec(loading, names := {})
    assert len(names["found"])


def test_the_command_lines_section_builds_an_estimator_of_carlas_classes(tmp_path):
    from armory_clamp.plugin import models as plugin

    cfg = darknet.write_model(tmp_path, "yolo")
    cfg.with_suffix(".names").write_text("\n".join(NAMES))
    class_map = {"cat": "traffic_light", "rider": "pedestrian"}
    for source, name in ((cfg, "darknet"), ("tests.models.families:Squares", "custom")):
        section = model_section(str(source), None, None, class_map, False)
        assert section["name"] == f"{name}_detector"
        assert section["model_kwargs"]["class_map"] == {"cat": "traffic_light"}
        estimator = getattr(plugin, section["name"])(section["model_kwargs"], {}, None)
        x = np.dstack([RGB, RGB])[None] / np.float32(255)
        (found,) = estimator.predict(x)
        assert set(found["labels"]) == {1, 2, 3}
        gradient = estimator.loss_gradient(x, [found])
        assert gradient[..., :3].any()
        assert not gradient[..., 3:].any()
    assert all(callable(getattr(plugin, name)) for name in DETECTORS)


def test_naming_a_detector_does_not_import_torch():
    code = "from armory_clamp.models.sections import *; import sys;"
    code += "model_section('some/model', None, None, {}, False); print('torch' in sys.modules)"
    assert python(code).strip() == "False"
