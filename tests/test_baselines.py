import numpy as np
import pytest
import torch
from art.defences import preprocessor as art

from armory_clamp import baselines
from armory_clamp.attacks import ComposedPatch
from armory_clamp.defenses import defend
from tests.helpers import score_frame, square, with_defenses, with_noise


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (baselines.JPEG(), art.JpegCompression((0, 1), 50)),
        (baselines.BitDepth(), art.FeatureSqueezing((0, 1), 4)),
        (baselines.MedianSmoothing(), art.SpatialSmoothing(3)),
    ],
)
def test_arts_defenses_get_rgb_alone_and_the_identity_backward(ours, theirs, small_street):
    x = small_street.as_input()[None, :64, :80]
    expected = np.concatenate([theirs(x[..., :3])[0], x[..., 3:]], axis=3)
    assert np.array_equal(ours(x)[0], expected.astype(np.float32))
    tensor = torch.tensor(x).permute(0, 3, 1, 2).requires_grad_()
    assert torch.equal(torch.autograd.grad(ours.forward(tensor)[0], tensor, tensor)[0], tensor)


def test_gradient_smoothing_darkens_noise_and_leaves_flat_colour():
    x = with_noise(np.full((90, 90, 3), 0.5, np.float32), 30, 30, 30, grey=True)[None]
    defended = baselines.LocalGradientSmoothing()(x)[0]
    assert defended[0, 30:60, 30:60].mean() < 0.3 * x[0, 30:60, 30:60].mean()
    assert np.array_equal(defended[0, :15], x[0, :15])


def test_detections_in_a_moved_picture_are_mapped_back(detector, small_street):
    defended, x = defend(detector, baselines.RandomResizeAndPad(0.3)), small_street.as_input()[None]
    clean = score_frame(small_street.objects, detector.predict(x)[0])
    torch.manual_seed(0)
    first, second = (defended.predict(x)[0] for _ in range(2))
    assert not np.array_equal(first["scores"], second["scores"])
    for found in (first, second):
        assert score_frame(small_street.objects, found).found.sum() >= clean.found.sum() / 2 > 1


@pytest.mark.parametrize("defense", [baselines.GaussianNoise(), baselines.RandomResizeAndPad()])
def test_random_defenses_fall_to_an_expectation_over_draws(defense, detector, small_street):
    x, sites = small_street.as_input()[None, 150:, :200], [{"gs_coords": square(40, 50, 80)}]
    defended = with_defenses(detector, [defense])
    attacked = ComposedPatch(defended, max_iter=12, hold_draws=4, resolution=2).generate(
        x, None, sites
    )
    torch.manual_seed(0)
    assert (defended.predict(attacked)[0]["scores"] > 0.5).sum() >= 6
