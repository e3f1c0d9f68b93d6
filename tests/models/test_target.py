from functools import cache

import numpy as np
import pytest
import torch
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch
from art.estimators.object_detection import PyTorchFasterRCNN
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torchvision.models import detection
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import roi_align

from armory_clamp.attacks.target import AttackTarget
from armory_clamp.defenses import DistributionClamp, View
from armory_clamp.defenses.adapt import as_defended
from armory_clamp.frame import Objects
from armory_clamp.models import losses
from armory_clamp.models.bundled import bundled_detector
from armory_clamp.models.windowed import proposals
from armory_clamp.models.windowed.features import FeatureMap
from armory_clamp.models.windowed.window import Box, Window, read
from tests.helpers import with_defenses

TARGET = Objects.of([[20, 30, 60, 90], [100, 40, 190, 100], [5, 5, 12, 20]], [1, 2, 1])
DEVICES = ["cpu", *(["gpu"] if torch.cuda.is_available() else [])]
EXACT = 1e-9  # in float64, as a share of the gradient's norm
# In float32 most cases agree to about 1e-6. In the others a ReLU within rounding of zero flips.
USUAL, WORST = 1e-5, 0.05


@cache
def estimator(name, device="cpu", double=True):
    torch.manual_seed(0)
    wrapper, small = {"device_type": device}, {"min_size": 150, "max_size": 300, "num_classes": 4}
    if name.startswith("rgb"):
        built = bundled_detector(streams=name, **wrapper)
        if double:
            # float64 convolutions round by position, so in a blacked-out region the dense path
            # itself breaks max pooling's ties at random. The float32 cases cover those ties.
            built.model.backbone.rgb["maxpool"] = nn.AvgPool2d(3, 2, 1)
    elif name == "armory":
        from armory.baseline_models.pytorch import carla_multimodality_object_detection_frcnn as mm

        built = mm.get_art_model_mm(small, wrapper)
    else:
        model = getattr(detection, name)(weights_backbone=None, **small)
        built = PyTorchFasterRCNN(model, clip_values=(0, 1), channels_first=False, **wrapper)
    built.model.to(torch.float64 if double else torch.float32)
    return built


@pytest.fixture
def fixed_proposals(monkeypatch):
    """Rounding may reorder proposals of nearly equal score, so these tests hold them fixed."""

    def propose(self, boxes, scores, sizes, counts):
        rng, size = np.random.default_rng(0), sizes[0][::-1]
        corners = rng.uniform(0, size, (60, 2))
        ends = np.minimum(corners + np.exp(rng.uniform(0, 5.8, (60, 1))), size)
        return [torch.from_numpy(np.hstack([corners, ends])).to(boxes)], None

    monkeypatch.setattr(RegionProposalNetwork, "filter_proposals", propose)
    monkeypatch.setattr(proposals, "_FEW_BOXES", np.inf)


def frame_of(street, height=181, width=243, channels=6):
    return torch.from_numpy(street.as_input()[-height:, :width, :channels]).permute(2, 0, 1)[None]


def compare(model, clean, box, channels=3, loss=losses.detector_loss, objects=TARGET):
    """The windowed gradient's error against the dense one, and the paths that it took."""
    clean = clean.to(next(model.model.parameters()))
    x = clean.clone()
    region = box.crop(x[:, :channels])
    region.copy_(torch.from_numpy(np.random.default_rng(0).integers(0, 256, region.shape) / 255))
    region[:, 3:] = region[:, 3:4]  # log depth is grey
    before = View.of(clean)
    after = View.of(x) if channels == 6 else before.showing(x[:, :3])
    defended = as_defended(model)
    targets = [AttackTarget(defended, before, box, np.random.default_rng(1), w) for w in (1, 0)]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        windowed, dense = (each.gradient(after, loss, objects) for each in targets)
    if loss is not losses.detector_loss:  # that leaves out the terms that cannot move
        assert windowed.loss == pytest.approx(dense.loss, rel=1e-5)
    error = (windowed.values - dense.values).norm() / dense.values.norm()
    return float(error), "".join(targets[0].paths)


def test_the_dense_gradient_is_arts_own(fixed_proposals, small_street):
    model, x = bundled_detector(device_type="cpu"), frame_of(small_street, channels=3)
    model.model.rpn.fg_bg_sampler.batch_size_per_image = 10**6  # so that nothing is sampled
    theirs = torch.from_numpy(model.loss_gradient(x.permute(0, 2, 3, 1).numpy(), [vars(TARGET)]))
    target = AttackTarget(as_defended(model), View(x), Box.whole(x), np.random.default_rng(), False)
    ours = target.gradient(View(x), losses.detector_loss, TARGET).values.permute(0, 2, 3, 1)
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["rgb", "fasterrcnn_resnet50_fpn"])
@pytest.mark.parametrize(
    "loss", [losses.fabrication_loss, losses.vanishing_loss, losses.mislabelling_loss]
)
def test_windows_change_no_margin_loss(small_street, device, name, loss):
    goals = Objects.of([[85, 62, 100, 95], [100, 70, 150, 100], [60, 30, 170, 130]], [1, 2, 2])
    frame = frame_of(small_street, channels=3)
    error, path = compare(estimator(name, device), frame, Box(60, 80, 110, 130), 3, loss, goals)
    assert path == "windowed"
    assert error < EXACT


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("double", [True, False], ids=["float64", "float32"])
def test_windowed_gradients_are_the_dense_ones(
    fixed_proposals, small_street, profile, device, double
):
    errors = []

    @settings(max_examples=16)
    @given(
        streams=st.sampled_from(["rgb", "rgb+depth"]),
        size=st.tuples(st.integers(150, 220), st.integers(200, 260)),
        side=st.integers(9, 70),
        place=st.tuples(*[st.sampled_from([0.5, 0, 1, 0.31])] * 2),
        defended=st.booleans(),
    )
    @example(streams="rgb", size=(151, 203), side=64, place=(1, 1), defended=True)
    @example(streams="rgb", size=(192, 256), side=20, place=(0, 0.5), defended=False)
    def check(streams, size, side, place, defended):
        top, left = (round(at * (length - side)) for at, length in zip(place, size, strict=True))
        model = with_defenses(
            estimator(streams, device, double), [DistributionClamp(profile)] * defended
        )
        box = Box(top, left, top + side, left + side)
        error, path = compare(model, frame_of(small_street, *size), box)
        assert path == "windowed"
        assert error < (EXACT if double else WORST)
        errors.append(error)

    check()
    print(f"median {np.median(errors):.1e}, worst {max(errors):.1e}")
    assert np.median(errors) < USUAL


def test_ties_at_the_rim_of_a_blacked_out_patch_break_as_in_the_model(fixed_proposals):
    model = with_defenses(estimator("rgb", double=False), [DistributionClamp(constraints=["dct"])])
    error, path = compare(model, torch.zeros(1, 3, 180, 240), Box(60, 80, 130, 150))
    assert path == "windowed"
    assert error < USUAL


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "channels", "box"),
    [
        ("fasterrcnn_resnet50_fpn", 3, Box(0, 213, 30, 243)),
        ("fasterrcnn_resnet50_fpn_v2", 3, Box(151, 0, 181, 30)),
        ("armory", 6, Box(70, 100, 110, 140)),
    ],
)
def test_other_models_are_windowed_too(fixed_proposals, small_street, device, name, channels, box):
    error, path = compare(estimator(name, device), frame_of(small_street, channels=channels), box)
    assert path == "windowed"
    assert error < EXACT


def test_proposals_are_the_models_own(small_street):
    error, path = compare(estimator("rgb"), frame_of(small_street), Box(60, 80, 110, 130))
    assert path == "windowed"
    assert error < EXACT


@pytest.mark.parametrize("training", [True, False])
def test_proposals_are_torchvisions_to_the_bit(street, training):
    model = bundled_detector(device_type="cpu").model
    with torch.no_grad():
        images, _ = model.transform(frame_of(street, 600, 800))
        features = model.backbone(images.tensors)
        maps = list(features.values())
        (anchors,) = model.rpn.anchor_generator(images, maps)
        scores, offsets = model.rpn.head(maps)
        model.rpn.train(training)
        ours = proposals.propose(model.rpn, scores + offsets, anchors, (600, 800))
        (theirs,), _ = model.rpn(images, features, [{"boxes": anchors[:1]}])
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("name", ["rgb+depth", "armory"])
def test_changed_depth_is_followed(fixed_proposals, small_street, name):
    error, path = compare(
        estimator(name), frame_of(small_street), Box(60, 80, 100, 120), channels=6
    )
    assert path == "windowed"
    assert error < EXACT


def test_a_defense_may_change_pixels_far_from_the_patch(fixed_proposals, small_street):
    # DCT blacks out only the largest noisy region, so a larger patch brings the other one back.
    clean = frame_of(small_street, 300, 400, channels=3).clone()
    clean[..., 10:70, 10:70] = torch.randint(2, (3, 60, 60), generator=torch.manual_seed(0))
    defense = DistributionClamp(constraints=["dct"])
    assert not defense.forward(clean)[0][..., 15:65, 15:65].any()
    error, path = compare(with_defenses(estimator("rgb"), [defense]), clean, Box(90, 100, 170, 180))
    assert path == "windowed"
    assert error < EXACT


class Foreign(PreprocessorPyTorch):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y=None):
        return self.function(x), y


@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.avg_pool2d(x, 5, 1, 2),
        lambda x: x.flip(3),
        lambda x: x + 50 * (x.mean() - x.mean().detach()),  # a local value, but not gradient
        lambda x: x / x.mean() / 3,
        lambda x: (x + 0.02 * torch.randn_like(x)).clamp(0, 1),
    ],
)
def test_other_peoples_defenses_keep_their_gradient(fixed_proposals, small_street, function):
    model = with_defenses(estimator("rgb"), [Foreign(function)])
    error, path = compare(model, frame_of(small_street, channels=3), Box(60, 20, 100, 60))
    assert path.startswith("windowed")
    assert error < EXACT


def test_a_global_layer_runs_densely_between_windows(fixed_proposals, small_street):
    model = bundled_detector()
    model.model.backbone.rgb["bn1"] = nn.GroupNorm(4, 64)
    error, path = compare(model, frame_of(small_street), Box(60, 80, 100, 120))
    assert (error < WORST, path) == (True, "windowed")


def test_a_model_that_cannot_be_windowed_runs_dense_and_says_why(small_street):
    model = bundled_detector()
    model.model.backbone.rgb["relu"] = nn.Softshrink()
    error, path = compare(model, frame_of(small_street), Box(60, 80, 100, 120))
    assert (error, path) == (0, "dense (the model cannot be windowed: it calls softshrink)")


@given(st.integers(0, 2**32))
@settings(max_examples=25)
def test_roi_align_is_torchvisions(seed):
    torch.manual_seed(seed)
    window = Window(torch.randn(1, 3, 5, 4), Box(4, 9, 9, 13))
    features = FeatureMap(torch.randn(1, 3, 14, 17), window)
    corners = torch.rand(40, 2) * 20 - 2
    boxes = torch.cat([corners, corners + torch.rand(40, 2) ** 3 * 15], dim=1)
    expected = roi_align(
        read(features.clean, window, Box(0, 0, 14, 17)), [boxes], (7, 5), sampling_ratio=2
    )
    torch.testing.assert_close(features.roi_align(boxes, (7, 5), 2), expected, atol=1e-4, rtol=0)
    moved = (expected != roi_align(features.clean, [boxes], (7, 5), sampling_ratio=2)).flatten(1)
    assert features.touches(boxes)[moved.any(dim=1)].all()
