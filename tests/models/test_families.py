"""One table of tests that every family of detector must pass."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from art.estimators.object_detection import PyTorchDetectionTransformer
from torchvision.ops import box_iou

from armory_clamp.attacks import ComposedPatch
from armory_clamp.evaluation.fingerprint import digest
from armory_clamp.frame import Detections, Objects
from armory_clamp.models.loading import load_detector
from armory_clamp.models.losses import detector_loss
from tests.helpers import square
from tests.models.families import CASES, HEIGHT, RGB, WIDTH, X

DEVICES = ["cpu", "gpu"] if torch.cuda.is_available() else ["cpu"]
SIDE = 64


def snapshot(model):
    """All that a careless wrapper might change."""
    if model is None:
        return []
    tensors = [*model.parameters(), *model.buffers()]
    state = [(t.device, t.requires_grad, t.grad, t.detach().numpy().tobytes()) for t in tensors]
    attributes = [{name: id(value) for name, value in vars(m).items()} for m in model.modules()]
    return [state, attributes, [dict(module.named_children()) for module in model.modules()]]


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    with mock.patch.dict(os.environ, YOLO_CONFIG_DIR=str(folder)), torch.no_grad():
        case = CASES[request.param](folder)
    if case.model:
        case.model.train()  # as a training script leaves it
    case.before = snapshot(case.model)
    return case


@pytest.fixture(scope="module", params=DEVICES)
def loaded(request, case):
    tf32, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    detector = load_detector(case.source, **case.settings, device_type=request.param)
    assert detector.device.type == {"cpu": "cpu", "gpu": "cuda"}[request.param]
    yield detector
    torch.backends.cudnn.allow_tf32 = tf32


def has_the_best_of(first, second):
    """Whether `second` has the 20 best boxes of `first` too."""
    first = first[np.argsort(-first.scores)[:20]]
    same = abs(first.boxes[:, None] - second.boxes).max(axis=2) < 0.05
    same &= abs(first.scores[:, None] / second.scores - 1) < 0.002
    return (same & (first.labels[:, None] == second.labels)).any(axis=1).all()


def best_object(detector):
    """The best detection that is big enough to aim at."""
    found = detector.detect(X.to(detector.device))
    found = found[(found.boxes[:, 2:] - found.boxes[:, :2]).min(axis=1) > 4]
    best = found[[found.scores.argmax()]]
    return Objects(best.boxes, best.labels)


def test_detections_are_the_librarys_own(case, loaded):
    ours, theirs = loaded.detect(X.to(loaded.device)), Detections.of(case.theirs, loaded.classes)
    theirs = theirs[np.isin(theirs.labels, list(loaded.classes))]
    assert len(theirs) >= 2
    assert np.ptp(theirs.scores) > 0.02 * theirs.scores.max()
    assert len(ours) == pytest.approx(len(theirs), rel=0.05)
    assert has_the_best_of(theirs, ours)
    assert has_the_best_of(ours, theirs)


def test_candidates_hold_the_detections(loaded):
    x = X.to(loaded.device)
    found = loaded.detect(x)
    found = found[np.argsort(-found.scores)[:3]]
    candidates = loaded.candidates(x)
    columns = [list(loaded.classes).index(label) for label in found.labels]
    scores = candidates.logits[:, columns].sigmoid().cpu().numpy()
    closest = abs(scores - found.scores).argmin(axis=0)
    np.testing.assert_allclose(scores[closest, range(len(found))], found.scores, rtol=1e-3)
    # The first alone, since an R-CNN's candidate has only the box of its likeliest class.
    best = [candidates.boxes[closest[0]].cpu().numpy(), found.boxes[0]]
    np.testing.assert_allclose(*np.clip(best, 0, [WIDTH, HEIGHT] * 2), atol=0.05)


def attacked(detector, objects, **settings):
    """The frame with a patch on the object, which tries to hide it."""
    centre = (objects.boxes[0, :2] + objects.boxes[0, 2:]) / 2
    left, top = (centre - SIDE / 2).clip(0, [WIDTH - SIDE, HEIGHT - SIDE]).astype(int)
    attack = ComposedPatch(detector, objective="hide", keep="last", **settings)
    site = square(left, top, SIDE)
    x = attack.generate(RGB[None] / np.float32(255), [vars(objects)], [{"gs_coords": site}])
    return torch.tensor(x, device=detector.device).permute(0, 3, 1, 2)


def test_a_margin_attack_lowers_an_objects_scores_and_a_zero_step_does_not(loaded):
    objects = best_object(loaded)

    def logit(x):
        found = loaded.candidates_near(x, x.new_tensor(objects.boxes), 6)
        overlaps = box_iou(found.boxes, x.new_tensor(objects.boxes))[:, 0]
        on_it = found.logits[overlaps >= overlaps.max().clamp(max=0.3)].logsumexp(dim=1)
        return on_it.topk(min(6, len(on_it))).values.mean().item()

    start = logit(attacked(loaded, objects, max_iter=0))
    assert logit(attacked(loaded, objects, max_iter=1, learning_rate=0)) == pytest.approx(start)
    assert logit(attacked(loaded, objects, max_iter=12, learning_rate=0.08)) < start - 0.02


def test_use_changes_neither_the_users_model_nor_the_detectors_hash(case, loaded):
    unused = load_detector(
        case.source, **case.settings, device_type=DEVICES[loaded.device.type == "cuda"]
    )
    x = X.to(loaded.device).clone().requires_grad_()
    detector_loss(loaded, x, best_object(loaded)).backward()
    assert x.grad.isfinite().all()
    assert x.grad.any()
    assert snapshot(case.model) == case.before
    if hasattr(case.model, "roi_heads") and digest(loaded) != digest(unused):
        pytest.xfail("an R-CNN's pooler keeps the scales of its first frame")
    assert digest(loaded) == digest(unused)


def test_threads_and_a_pickled_copy_give_the_same(case, loaded):
    frames = [X.to(loaded.device), X.to(loaded.device)[..., :90]]
    # ART gives its DETR a method that only Ray's kind of pickle can carry.
    is_patched = isinstance(case.source, PyTorchDetectionTransformer)
    copier = pytest.importorskip("ray.cloudpickle") if is_patched else pickle
    twin = pickle.loads(copier.dumps(loaded))
    with ThreadPoolExecutor(2) as pool:
        for x, found in zip(frames, pool.map(twin.detect, frames), strict=True):
            np.testing.assert_allclose(found.scores, loaded.detect(x).scores, atol=1e-5)
