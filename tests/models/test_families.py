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
from armory_clamp.models.families.one_stage import OneStage
from armory_clamp.models.families.windowable import Windowable
from armory_clamp.models.loading import load_detector
from armory_clamp.models.losses import detector_loss, fabrication_loss
from armory_clamp.models.windowed.window import Box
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
    # With random weights, large steps end where the CPU's rounding takes them.
    ends = (logit(attacked(loaded, objects, max_iter=12, learning_rate=r)) for r in (0.08, 0.02))
    assert any(end < start - 0.02 for end in ends)


def scores_and_gradient(detector, x, region):
    x = x.clone().requires_grad_()
    logits = detector.candidates(x).logits
    return logits.detach(), region.crop(torch.autograd.grad(logits.sigmoid().sum(), x)[0])


def patched(detector, region):
    """The clean frame, and the same with noise in `region`."""
    x = X.clone()
    region.crop(x).uniform_(generator=torch.Generator().manual_seed(0))
    return X.to(detector.device), x.to(detector.device)


def test_gradients_are_those_of_batch_norm_written_out(loaded):
    """torch's own gives wrong ones, silently, for some layouts of memory."""

    def written_out(x, mean, variance, weight, bias, training, momentum, eps):
        scale = weight * (variance + eps).rsqrt()
        return (x.movedim(1, -1) * scale + (bias - mean * scale)).movedim(-1, 1)

    region = Box(40, 60, 80, 100)
    _, x = patched(loaded, region)
    _, ours = scores_and_gradient(loaded, x, region)
    with mock.patch("torch.nn.functional.batch_norm", written_out):
        _, right = scores_and_gradient(loaded, x, region)
    assert (ours - right).norm() <= 0.02 * right.norm()


@pytest.mark.parametrize("region", [Box(40, 60, 80, 100), Box(0, 0, HEIGHT, WIDTH - 9)])
def test_windows_give_the_dense_scores_and_gradient(loaded, region):
    if not (isinstance(loaded, Windowable) and loaded.dense_network()):
        pytest.skip("it has no part that is windowed on its own")
    clean, x = patched(loaded, region)
    rng = np.random.default_rng(0)
    elsewhere = loaded.for_attack(clean, Box(100, 150, 120, 170), rng)
    under_attack = elsewhere.moved_to(clean, region, rng) or elsewhere
    assert under_attack.gradient_path == "windowed"
    windowed, dense = (scores_and_gradient(each, x, region) for each in (under_attack, loaded))
    for ours, theirs in zip(windowed, dense, strict=True):
        assert (ours - theirs).norm() <= 0.01 * theirs.norm()


def test_an_attacks_training_loss_follows_the_frame_and_the_objects(loaded):
    if not isinstance(loaded, OneStage):
        pytest.skip("it does not keep its anchors' matches")
    region, label = Box(40, 60, 80, 100), next(iter(loaded.classes))
    clean, x = patched(loaded, region)
    under_attack = loaded.for_attack(clean, region, np.random.default_rng(0))
    first, second = (Objects.of([box], [label]) for box in ([55, 35, 105, 85], [5, 5, 150, 99]))
    for frame, objects in ((clean, first), (x, first), (x, second)):
        ours, theirs = (each.training_loss(frame, objects) for each in (under_attack, loaded))
        torch.testing.assert_close(ours, theirs, atol=0, rtol=1e-4)


def test_cut_windows_change_no_detection_and_reach_the_boxes_that_are_asked_for(loaded):
    region, far = Box(10, 10, 40, 40), torch.tensor([[0.0, 0, WIDTH, HEIGHT]], device=loaded.device)
    clean, x = patched(loaded, region)
    exact, cut = (
        loaded.for_attack(clean, region, np.random.default_rng(0), w) for w in (True, "cut")
    )
    np.testing.assert_array_equal(cut.detect(x).scores, exact.detect(x).scores)
    if loaded.has_candidates:
        ours, theirs = (d.candidates_near(x.requires_grad_(), far, 1).logits for d in (cut, exact))
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_changes_an_attacks_gradients_but_not_its_detections(
    device, tmp_path, monkeypatch
):
    monkeypatch.setattr("armory_clamp._support.devices.has_fast_bfloat16", lambda: True)
    case, region = CASES["detr-padded"](tmp_path), Box(40, 60, 80, 100)
    exact, rough = (
        load_detector(case.source, **case.settings, bfloat16=flag, device_type=device)
        for flag in (False, True)
    )
    clean, x = patched(exact, region)
    exact, rough = (d.for_attack(clean, region, np.random.default_rng(0)) for d in (exact, rough))
    np.testing.assert_allclose(rough.detect(x).scores, exact.detect(x).scores, atol=1e-6)
    first, second = (scores_and_gradient(d, x, region)[1].ravel() for d in (exact, rough))
    assert 0.8 < torch.cosine_similarity(first, second, dim=0, eps=1e-30) < 1 - 1e-6


def test_an_rcnn_reuses_its_recording_for_another_region_of_the_same_frame_only():
    detector, region, rng = load_detector("compact"), Box(40, 60, 80, 100), np.random.default_rng(0)
    clean, x = patched(detector, region)
    elsewhere = detector.for_attack(clean, Box(100, 150, 120, 170), rng)
    assert elsewhere.moved_to(x, region, rng) is None
    goals, gradients = Objects.of([[65, 45, 95, 75]], [2]), []
    for each in (elsewhere.moved_to(clean, region, rng), detector.for_attack(clean, region, rng)):
        loss = fabrication_loss(each, x.requires_grad_(), goals)
        gradients.append(region.crop(torch.autograd.grad(loss, x)[0]))
    assert gradients[0].any()
    torch.testing.assert_close(*gradients)


def test_use_changes_neither_the_users_model_nor_the_detectors_hash(case, loaded):
    unused = load_detector(
        case.source, **case.settings, device_type=DEVICES[loaded.device.type == "cuda"]
    )
    x = X.to(loaded.device).clone().requires_grad_()
    detector_loss(loaded, x, best_object(loaded)).backward()
    assert x.grad.isfinite().all()
    assert x.grad.any()
    assert snapshot(case.model) == case.before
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
