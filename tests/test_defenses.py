import copy

import numpy as np
import pytest
import torch
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch

from armory_clamp import load_data
from armory_clamp._support.errors import InputError
from armory_clamp.defenses import (
    ColorAnomalyConstraint,
    DCTConstraint,
    DistributionClamp,
    HSVConstraint,
    defend,
)
from tests.helpers import pack, with_noise, write_coco

PATCH = np.s_[190:280, 60:150]


@pytest.fixture(scope="module")
def attacked(small_street):
    return with_noise(small_street.as_input(), 190, 60, 90)[None]


def replaced_mask(defense, x):
    return np.any([replacement.mask for replacement in defense.explain(x)[1][0]], axis=0)


def test_the_clamp_is_its_constraints_in_order(profile, attacked):
    x = attacked
    for defense in (DCTConstraint(), HSVConstraint(), ColorAnomalyConstraint(profile)):
        assert isinstance(defense, PreprocessorPyTorch)
        assert (defense(attacked)[0] != attacked).any()
        x, _ = defense(x)
    assert np.array_equal(DistributionClamp(profile)(attacked)[0], x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_all_that_is_not_flagged_comes_back_bit_for_bit(profile, attacked, dtype):
    rng = np.random.default_rng(0)
    x = (attacked + rng.uniform(-0.001, 0.001, attacked.shape)).clip(0, 1).astype(dtype)
    x[0, 5, 5, 3:] = np.nan
    original, x.flags.writeable = x.copy(), False
    defense = DistributionClamp(profile)
    defended, labels = defense(x, "labels")
    kept = ~replaced_mask(defense, x)
    assert (defended.dtype, labels, x.tobytes()) == (dtype, "labels", original.tobytes())
    assert defended[0, kept].tobytes() == x[0, kept].tobytes()
    assert defended[..., 3:].tobytes() == x[..., 3:].tobytes()
    assert defended[0][PATCH][..., :3].mean() < 0.1


def test_every_form_of_array_gives_the_same_result(profile, attacked):
    defense = DistributionClamp(profile)
    expected, _ = defense(attacked)
    levels = np.rint(attacked * 255).astype(np.uint8)
    assert np.array_equal(defense(levels)[0] / np.float32(255), expected)
    assert np.array_equal(defense(np.asfortranarray(attacked))[0], expected)
    first = np.ascontiguousarray(attacked.transpose(0, 3, 1, 2))
    assert np.array_equal(defense(first)[0].transpose(0, 2, 3, 1), expected)
    assert np.array_equal(defense.forward(torch.from_numpy(first))[0].permute(0, 2, 3, 1), expected)


def test_frames_of_a_batch_are_judged_apart(profile, attacked, small_street):
    batch = np.concatenate([attacked, small_street.as_input()[None], attacked[:, :, ::-1]] * 2)
    defense = DistributionClamp(profile)
    assert np.array_equal(defense(batch)[0], [defense(frame[None])[0][0] for frame in batch])


@pytest.mark.parametrize("shape", [(0, 20, 20, 3), (1, 1, 1, 6), (2, 7, 200, 3), (1, 33, 8, 6)])
def test_empty_batches_and_tiny_frames_pass(shape):
    x = np.random.default_rng(0).random(shape, np.float32)
    assert np.array_equal(DistributionClamp(constraints=["dct", "hsv"])(x)[0], x)


@pytest.mark.parametrize("packed", [False, True])
def test_depth_edges_spare_texture_in_either_encoding(attacked, packed):
    def blacked_out(metres):
        grey = np.rint(255 * (1 + np.log(metres / 1000) / 5.70378))[..., None]
        x = attacked.copy()
        x[0, ..., 3:] = (pack(metres) if packed else grey) / 255
        return (DCTConstraint()(x)[0] != x).any()

    slope = np.linspace(10, 30, 400) * np.ones((300, 1))
    railings = np.where(np.arange(400) // 5 % 2, 8.1, 90.3) * np.ones((300, 1))
    assert blacked_out(slope)
    assert not blacked_out(railings)


@pytest.mark.parametrize("backward", ["identity", "masked"])
def test_bpda_through_autograd_and_arts_hook(profile, attacked, backward):
    defense = DistributionClamp(profile, backward=backward)
    upstream = np.random.default_rng(0).random(attacked.shape, np.float32)
    expected = upstream.copy()
    if backward == "masked":
        expected[0, replaced_mask(defense, attacked), :3] = 0
        assert not expected[0][PATCH][..., :3].any()
    x = torch.tensor(attacked, requires_grad=True)
    defense.forward(x.permute(0, 3, 1, 2))[0].backward(torch.tensor(upstream).permute(0, 3, 1, 2))
    assert np.array_equal(x.grad, expected)
    assert np.array_equal(defense.estimate_gradient(attacked, upstream), expected)


@pytest.mark.parametrize("backward", ["identity", "masked"])
def test_bpda_through_an_estimators_loss(detector, profile, attacked, backward):
    defended = defend(copy.deepcopy(detector), profile, backward=backward)
    x = torch.tensor(attacked, requires_grad=True)
    target = {"boxes": np.array([[70.0, 200, 140, 270]]), "labels": np.array([2])}
    defended.compute_loss(x, [target]).backward()
    assert x.grad.any()
    assert bool(x.grad[0][PATCH].any()) == (backward == "identity")


def test_defend_leaves_the_estimator_bare(detector, profile, attacked):
    bare = detector.predict(attacked)[0]["scores"]
    expected = detector.predict(DistributionClamp(profile)(attacked)[0])[0]["scores"]
    assert np.array_equal(defend(detector, profile).predict(attacked)[0]["scores"], expected)
    assert np.array_equal(detector.predict(attacked)[0]["scores"], bare)
    assert not np.array_equal(bare, expected)


def test_fit_on_takes_data_in_any_form_and_reads_its_train_split(streets, tmp_path):
    write_coco(tmp_path / "train", streets[:2])
    write_coco(tmp_path / "val", streets[2:3])
    train = load_data(tmp_path, split="train")
    profiles = [
        DistributionClamp(fit_on=given, preset="paper").profile
        for given in (tmp_path, [str(tmp_path)], train, [train], streets[:2])
    ]
    assert [profile.fitted_on[0].frames for profile in profiles] == [2] * 5
    assert len({profile.fitted_on[0].pictures for profile in profiles}) == 1


@pytest.mark.parametrize(
    ("channel", "value", "message"),
    [
        (0, np.nan, "RGB holds NaN"),
        (1, 255, "RGB must lie in 0-1"),
        (2, -0.1, "RGB must lie in 0-1"),
        (2, np.inf, "RGB must lie in 0-1"),
        (4, 35, "depth must lie in 0-1"),
    ],
)
def test_bad_values_are_refused(attacked, channel, value, message):
    x = np.concatenate([attacked, attacked])
    x[1, 7, 9, channel] = value
    with pytest.raises(InputError, match=rf"x\[1\]: {message}"):
        HSVConstraint()(x)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: DCTConstraint(min_aera=1), "'min_aera'; did you mean 'min_area'"),
        (lambda: HSVConstraint(backward="zero"), "backward: .*'identity' or 'masked'"),
        (lambda: HSVConstraint().set_params(backwards="masked"), "did you mean 'backward'"),
        (lambda: DistributionClamp(profil="p.json"), "did you mean 'profile'"),
        (lambda: DistributionClamp("absent.json"), "absent.json: no such file"),
        (lambda: DistributionClamp(constraints=["dtc"]), "unknown constraint 'dtc'"),
        (lambda: DistributionClamp(), "give `profile` or `fit_on`"),
        (lambda: HSVConstraint()(np.zeros((9, 9, 3))), "expected a batch"),
        (lambda: HSVConstraint()(np.zeros((1, 9, 9, 4))), "3 or 6 channels"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises(InputError, match=message):
        build()
