"""ART's estimators as detectors. `test_families` has their boxes on frames of another size."""

import numpy as np
import pytest
import torch
from art.defences.preprocessor import SpatialSmoothing
from art.estimators.certification.object_seeker import PyTorchObjectSeeker
from art.estimators.object_detection import (
    PyTorchDetectionTransformer,
    PyTorchFasterRCNN,
    PyTorchObjectDetector,
    PyTorchYolo,
)
from torch import nn

from armory_clamp._support.errors import InputError
from armory_clamp.frame import Objects
from armory_clamp.models.bundled import bundled_detector
from armory_clamp.models.estimator import as_estimator
from armory_clamp.models.families.art import adapt_estimator
from armory_clamp.models.families.rcnn import RCNN
from armory_clamp.models.loading import load_detector
from armory_clamp.models.losses import vanishing_loss
from armory_clamp.models.windowed.window import Box
from tests.models.families import (
    NAMES,
    TinyDetr,
    TinyYolo,
    X,
    stretched,
    ultralytics_model,
)

CPU = {"device_type": "cpu"}
THING = Objects.of([[20, 30, 80, 60]], [2])
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="ART normalises on any GPU")


def gradient(loss, detector, x=X, objects=THING):
    x = x.clone().requires_grad_()
    value = loss(detector, x, objects)
    return value.item(), torch.autograd.grad(value, x)[0]


def training_loss(detector, x, objects):
    return detector.training_loss(x, objects)


def assert_same(ours, theirs, zoom=1):
    assert len(ours) == len(theirs["labels"]) > 0
    np.testing.assert_allclose(ours.boxes, theirs["boxes"] * zoom, atol=0.01)
    np.testing.assert_allclose(ours.scores, theirs["scores"], atol=1e-4)


class Opaque(nn.Module):
    """A model of no family that we know."""

    def __init__(self, model):
        super().__init__()
        self.inner = model

    def forward(self, images, targets=None):
        return self.inner(images, targets)


def test_a_plain_rcnn_is_just_that_and_a_detector_comes_back_out_of_its_estimator(detector):
    adapted = adapt_estimator(detector)
    assert (type(adapted), adapted.has_names, adapted.reads_depth) == (RCNN, True, False)
    assert adapt_estimator(as_estimator(adapted, white=255)) is adapted
    assert adapt_estimator(bundled_detector(streams="rgb+depth", **CPU)).reads_depth


def test_a_subclass_gives_the_same_loss_on_windows_and_its_own_detections(detector):
    class Mine(PyTorchFasterRCNN):
        def predict(self, x, keep=100):
            return [{key: value[:keep] for key, value in super().predict(x)[0].items()}]

    mine = adapt_estimator(Mine(detector.model, **CPU), predict_kwargs={"keep": 1})
    plain, region = adapt_estimator(detector), Box(30, 20, 60, 80)
    assert len(mine.detect(X)) == 1 < len(plain.detect(X))
    attacked = mine.for_attack(X, region, np.random.default_rng(0))
    (value, ours), (expected, dense) = (gradient(vanishing_loss, d) for d in (attacked, plain))
    assert attacked.gradient_path == "windowed"
    assert value == pytest.approx(expected, rel=1e-4)
    assert (region.crop(ours - dense)).norm() < 0.01 * region.crop(dense).norm()


def test_object_seeker_is_normalised_once_and_resized_to_its_masks(detector):
    seeker = PyTorchObjectSeeker(
        detector.model,
        (3, 128, 160),
        clip_values=(0, 255),
        preprocessing=([0.05, 0.0, 0.02], [0.9, 1.0, 0.95]),
        detector_type="Faster-RCNN",
        num_lines=1,
        confidence_threshold=0.05,
        **CPU,
    )
    adapted, small = adapt_estimator(seeker), stretched((128, 160))
    (theirs,) = seeker.predict(small.numpy() * 255)
    assert_same(adapted.detect(X), theirs, np.array([203 / 160, 151 / 128] * 2))
    best = seeker.detector.predict(small.numpy() * 255)[0]["scores"].max()
    assert adapted.candidates(X).logits.sigmoid().max().item() == pytest.approx(best, abs=1e-3)

    region = Box(30, 20, 60, 80)
    attacked = adapted.for_attack(X, region, np.random.default_rng(0))
    ours, dense = (region.crop(gradient(vanishing_loss, d)[1]) for d in (attacked, adapted))
    assert attacked.gradient_path == "windowed"
    assert (ours - dense).norm() < 0.01 * dense.norm()


@pytest.mark.parametrize("own_gradient", [False, True])
def test_an_unknown_model_gives_its_estimators_detections_and_gradient(detector, own_gradient):
    class Mine(PyTorchObjectDetector):
        def loss_gradient(self, x, y):
            torch.manual_seed(0)
            return super().loss_gradient(x, y)

    model = Opaque(bundled_detector(**CPU).model)
    estimator = (Mine if own_gradient else PyTorchObjectDetector)(
        model, clip_values=(0, 255), channels_first=False, **CPU
    )
    adapted, x = adapt_estimator(estimator), X.permute(0, 2, 3, 1).numpy() * 255
    assert (adapted.has_candidates, adapted.has_names) == (False, False)
    torch.manual_seed(0)
    value, ours = gradient(training_loss, adapted)
    assert not model.training
    assert all(weight.grad is None for weight in model.parameters())
    assert_same(adapted.detect(X), estimator.predict(x)[0])
    torch.manual_seed(0)
    theirs = estimator.loss_gradient(x, [vars(THING)]).transpose(0, 3, 1, 2) * 255
    assert value > 0
    assert np.linalg.norm(ours.numpy() - theirs) < 0.01 * np.linalg.norm(theirs)


def test_an_unknown_model_of_six_channels_needs_depth(detector):
    adapted = adapt_estimator(PyTorchObjectDetector(Opaque(detector.model), (6, -1, -1), **CPU))
    with pytest.raises(InputError, match="needs depth"):
        adapted.detect(X)


def test_attached_defenses_are_left_out_for_the_caller_but_never_lost_in_loading(detector):
    smoothing = SpatialSmoothing(5, channels_first=False)
    defended = PyTorchFasterRCNN(
        detector.model, channels_first=False, preprocessing_defences=smoothing, **CPU
    )
    x = X.permute(0, 2, 3, 1).numpy()
    assert_same(adapt_estimator(defended).detect(X), detector.predict(x)[0])
    assert_same(load_detector(defended).detect(X), defended.predict(x)[0])
    assert defended.preprocessing_operations == [smoothing]


def test_raw_models_get_arts_loss_for_boxes_in_the_right_place():
    yolo = PyTorchYolo(TinyYolo(), (3, 64, 96), attack_losses=("loss_total",), **CPU)
    small, boxes = stretched((64, 96)), THING.boxes * np.float32([96 / 203, 64 / 151] * 2)
    expected = yolo.compute_loss(small, [{"boxes": boxes, "labels": THING.labels}])
    assert gradient(training_loss, adapt_estimator(yolo))[0] == pytest.approx(expected.item())

    detr = PyTorchDetectionTransformer(TinyDetr(91), (3, 64, 96), **CPU)
    centre_and_size = torch.tensor([[50 / 203, 45 / 151, 60 / 203, 30 / 151]])
    terms = detr.criterion(
        detr.model(small), [{"boxes": centre_and_size, "labels": torch.tensor([2])}]
    )
    expected = sum(terms[name] * weight for name, weight in detr.weight_dict.items())
    adapted = adapt_estimator(detr, "coco")
    assert gradient(training_loss, adapted)[0] == pytest.approx(expected.item(), rel=1e-5)
    assert adapted.classes[3] == "car"


def test_ultralytics_comes_out_of_arts_wrapper():
    yolo = ultralytics_model("yolo11n.yaml")
    expected = load_detector(yolo, size=160, **CPU).detect(X)
    estimator = PyTorchYolo(
        yolo.model, (3, 160, 160), is_ultralytics=True, model_name="yolo11n", **CPU
    )
    assert_same(adapt_estimator(estimator).detect(X), expected.as_dict())


@pytest.mark.parametrize("classes", [NAMES[:2], [*NAMES, "dog"], {3: "dog"}, "coco"])
def test_classes_must_fit_a_raw_head(classes):
    with pytest.raises(InputError, match=r"classes: .*(3 labels|0-2)"):
        adapt_estimator(PyTorchYolo(TinyYolo(), (3, 64, 96), **CPU), classes)
