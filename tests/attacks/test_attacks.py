import copy
import logging

import numpy as np
import pytest
import torch
from art.attacks import EvasionAttack
from art.defences.preprocessor import JpegCompression
from art.estimators.object_detection import PyTorchFasterRCNN

from armory_clamp._support.errors import InputError
from armory_clamp.attacks import ClampingAdaptivePatch, GrayscaleSegmentedPatch, RobustDPatch
from armory_clamp.constraints import DCT
from armory_clamp.defenses import DCTConstraint, DistributionClamp, defend
from armory_clamp.frame import Objects
from armory_clamp.site import PatchSite
from tests.helpers import score_frame, square, with_defenses

ATTACKS = [RobustDPatch, GrayscaleSegmentedPatch, ClampingAdaptivePatch]
UPRIGHT = [{"gs_coords": square(60, 190, 100)}]
TILTED = [{"gs_coords": np.array([[66, 183], [164, 196], [157, 293], [55, 285]])}]
PATCH = np.s_[0, 190:290, 60:160, :3]


@pytest.fixture(scope="module")
def x(small_street):
    frames = small_street.as_input()[None]
    frames.flags.writeable = False
    return frames


@pytest.fixture(scope="module")
def defended(detector, profile):
    return defend(detector, profile)


def patched(attack, estimator, x, sites=UPRIGHT, y=None, **settings):
    return attack(estimator, **{"max_iter": 2} | settings).generate(x, y, sites)


@pytest.mark.parametrize("attack", ATTACKS)
def test_only_the_visible_patch_changes_and_in_whole_levels(attack, defended, x):
    mask = np.full((300, 400, 3), 255, np.uint8)
    mask[:, 100:115] = 0
    sites = [TILTED[0] | {"mask": mask}]
    attacked = patched(attack, defended, x, sites)
    footprint = PatchSite.from_metadata(sites[0], (300, 400)).footprint()
    changed = (attacked != x)[0]
    assert issubclass(attack, EvasionAttack)
    assert not changed[~footprint].any()
    assert not changed[..., 3:].any()
    assert changed[footprint].any(axis=1).mean() > 0.99
    assert np.array_equal(attacked, np.rint(attacked * 255).clip(0, 255) / np.float32(255))


@pytest.mark.parametrize("attack", ATTACKS)
def test_a_patch_depends_on_its_frame_and_seed_alone(attack, defended, x):
    both = np.concatenate([x[:, :, ::-1], x])
    alone = patched(attack, defended, x)
    assert np.array_equal(patched(attack, defended, both, UPRIGHT * 2)[1:], alone)
    assert np.array_equal(patched(attack, defended, both, UPRIGHT * 2, batch_size=2)[1:], alone)
    assert not np.array_equal(patched(attack, defended, x, seed=1), alone)


@pytest.mark.parametrize("windowed", [True, False])
def test_the_model_and_global_generators_are_left_as_found(detector, x, windowed):
    def state():
        model = detector.model
        return (
            [module.training for module in model.modules()],
            [(p.requires_grad, p.grad is None, p.stride()) for p in model.parameters()],
            [tensor.numpy().tobytes() for tensor in model.state_dict().values()],
            torch.get_rng_state().tolist(),
        )

    before = state()
    patched(RobustDPatch, detector, x, windowed=windowed)
    assert state() == before


def test_untargeted_patches_hallucinate_and_the_defense_removes_them(
    detector, defended, x, small_street
):
    def hallucinations(estimator, frames):
        return score_frame(small_street.objects, estimator.predict(frames)[0]).hallucinations

    attacked = patched(RobustDPatch, defended, x, max_iter=40, transfer=True)
    assert hallucinations(detector, attacked) >= hallucinations(detector, x) + 5
    assert hallucinations(defended, attacked) <= hallucinations(defended, x) + 1


def test_a_targeted_patch_makes_the_target_appear(detector, x):
    target = Objects.of([95, 205, 125, 275], [1])
    attacked = patched(RobustDPatch, detector, x, y=[vars(target)], targeted=True, max_iter=25)
    assert not score_frame(target, detector.predict(x)[0]).found.any()
    assert score_frame(target, detector.predict(attacked)[0]).found.all()


def test_transfer_attacks_the_bare_model(detector, defended, x):
    bare = patched(RobustDPatch, detector, x)
    assert np.array_equal(patched(RobustDPatch, defended, x, transfer=True), bare)
    assert not np.array_equal(patched(RobustDPatch, defended, x), bare)


def test_the_backward_choice_is_honoured(detector, x):
    start = patched(RobustDPatch, detector, x, max_iter=0)
    for backward, moves in (("identity", True), ("masked", False)):
        estimator = with_defenses(detector, [DCTConstraint(backward=backward)])
        assert (patched(RobustDPatch, estimator, x) != start).any() == moves


@pytest.mark.parametrize("sites", [UPRIGHT, TILTED], ids=["upright", "tilted"])
@pytest.mark.parametrize(
    ("attack", "kinds"),
    # The small synthetic palette lacks white, which the grayscale attack takes for granted.
    [(GrayscaleSegmentedPatch, ["dct", "hsv"]), (ClampingAdaptivePatch, ["dct", "hsv", "color"])],
)
def test_adaptive_patches_pass_the_defense(attack, kinds, sites, detector, profile, x):
    defense = DistributionClamp(profile, constraints=kinds)
    attacked = patched(attack, with_defenses(detector, [defense]), x, sites, max_iter=8)
    changed = (defense(attacked)[0] != attacked).any(axis=3)
    assert changed[(attacked != x).any(axis=3)].mean() < 0.05


@pytest.mark.parametrize("median", [17, 29])
def test_the_default_cross_splits_the_contour_and_the_papers_does_not(detector, x, median):
    defense = DCTConstraint(median=median)
    estimator = with_defenses(detector, [defense])
    for width, caught in ((None, False), (8, True)):
        attacked = patched(GrayscaleSegmentedPatch, estimator, x, cross_width=width, max_iter=0)
        white_rows = (attacked[PATCH] == 1).all(axis=(1, 2)).sum()
        assert white_rows == (width or DCT(median=median).splitting_gap)
        assert (defense(attacked)[0] != attacked).any() == caught


def test_attacks_adapt_to_the_active_constraints(detector, profile, x):
    def colours(attack, *kinds):
        estimator = defend(detector, profile, constraints=kinds)
        return np.rint(patched(attack, estimator, x)[PATCH] * 255).astype(np.uint8)

    def saturation(rgb):
        return (np.ptp(rgb, axis=2) / np.maximum(rgb.max(axis=2), 1) * 255).max()

    assert saturation(colours(GrayscaleSegmentedPatch, "dct")) == 255
    assert saturation(colours(GrayscaleSegmentedPatch, "dct", "hsv")) == 0
    assert saturation(colours(GrayscaleSegmentedPatch, "dct", "color")) == 0
    assert saturation(colours(ClampingAdaptivePatch, "dct")) == 255
    pale, rare = colours(ClampingAdaptivePatch, "dct", "hsv"), profile.constraints[2].flag
    assert 55 < saturation(pale) < 64
    assert rare(pale, None).any()
    assert not rare(colours(ClampingAdaptivePatch, "dct", "color"), None).any()


def test_the_clamping_cross_is_one_colour_that_moves_from_grey(detector, x):
    estimator = with_defenses(detector, [DCTConstraint()])
    patch = patched(ClampingAdaptivePatch, estimator, x, max_iter=1)[PATCH]
    cross = np.concatenate([patch[42:58].reshape(-1, 3), patch[:, 42:58].reshape(-1, 3)])
    (colour,) = np.unique(np.rint(cross * 255), axis=0)
    assert set(colour) <= {115, 141}


@pytest.mark.parametrize(("lit", "path"), [("patch", "windowed"), ("frame", "windowed (recorded")])
def test_brightness_is_averaged_over_but_not_kept(detector, x, lit, path, caplog):
    settings = {"brightness_range": (0.6, 0.9), "brightness_on": lit, "sample_size": 2}
    with caplog.at_level(logging.DEBUG, "armory_clamp"):
        attacked = patched(RobustDPatch, detector, x, **settings)
    assert f"by path: {{'{path}" in caplog.text
    assert "': 4}" in caplog.text
    assert attacked[PATCH].max() == 1
    assert np.array_equal(attacked[:, :190], x[:, :190])
    assert not np.array_equal(attacked, patched(RobustDPatch, detector, x, sample_size=2))


def test_other_layouts_and_ranges_give_the_same_patch(detector, x):
    expected = patched(RobustDPatch, detector, x, max_iter=1)
    other = PyTorchFasterRCNN(
        copy.deepcopy(detector.model), clip_values=(0, 255), channels_first=True
    )
    levels = np.rint(x * 255)
    attacked = patched(RobustDPatch, other, levels.transpose(0, 3, 1, 2), max_iter=1)
    assert (attacked.transpose(0, 2, 3, 1) == np.rint(expected * 255))[PATCH].mean() > 0.999
    as_bytes = patched(RobustDPatch, detector, levels.astype(np.uint8), max_iter=1)
    assert np.array_equal(as_bytes, np.rint(expected * 255))


def test_a_numpy_defense_is_attacked_through_its_hook(detector, x):
    jpeg = with_defenses(detector, [JpegCompression(clip_values=(0, 1), channels_first=False)])
    attacked = patched(RobustDPatch, jpeg, x[..., :3])
    assert (attacked != patched(RobustDPatch, jpeg, x[..., :3], max_iter=0))[PATCH].mean() > 0.3
    assert not np.array_equal(attacked, patched(RobustDPatch, detector, x[..., :3]))


def test_hidden_patches_and_empty_scenes_are_no_fault(detector, x):
    hidden = [UPRIGHT[0] | {"mask": np.zeros((300, 400))}]
    assert np.array_equal(patched(RobustDPatch, detector, x, hidden), x)
    blank = np.full_like(x, 128 / 255)
    assert not len(detector.predict(blank)[0]["boxes"])
    start = patched(RobustDPatch, detector, blank, max_iter=0)
    assert (patched(RobustDPatch, detector, blank) != start).any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_itr": 1}, "'max_itr'; did you mean 'max_iter'"),
        ({"learning_rate": -1}, "learning_rate: "),
        ({"learning_rate": 5}, "on a scale of 0-1, so 5 levels of 255 are 0.0196"),
        ({"step": "adm"}, "step: choose from sign, momentum, adam"),
        ({"cross_width": 8}, "unknown setting 'cross_width'"),
        ({"targeted": True}, "y: expected target boxes"),
        ({"sites": None}, "y_patch_metadata: expected one entry"),
        ({"y": [{"boxes": [[0, 0, 9, 9]], "labels": [7]}]}, "no class 7"),
        ({"x": np.full((1, 300, 400, 3), np.nan)}, "RGB holds NaN"),
        ({"x": np.full((1, 300, 400, 3), 200.0)}, "RGB must lie in 0-1"),
    ],
)
def test_bad_input_is_named(detector, x, changes, message):
    with pytest.raises(InputError, match=message):
        patched(RobustDPatch, detector, **{"x": x} | changes)


def test_a_misspelt_loss_is_refused(detector):
    with pytest.raises(InputError, match="unknown loss 'loss_clasifier'"):
        RobustDPatch(PyTorchFasterRCNN(detector.model, attack_losses=("loss_clasifier",)))
