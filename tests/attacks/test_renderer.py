import cv2
import numpy as np
import pytest
import torch
from armory.art_experimental.attacks.carla_obj_det_patch import insert_patch

from armory_clamp.attacks.renderer import Renderer
from armory_clamp.defenses import View
from armory_clamp.site import PatchSite, RepeatedSite
from tests.helpers import square

TILTED = np.array([[42, 31], [139, 44], [133, 131], [36, 122]])


def scene(corners=TILTED, checker=False):
    rng = np.random.default_rng(0)
    frame = rng.integers(0, 256, (160, 180, 6))
    frame[..., :3] = rng.integers(90, 140, (160, 180, 1)) * [0, 1, 0.4]
    visible = np.ones((160, 180), bool)
    visible[70:, 80:100] = False
    printed = rng.uniform(20, 240, (24, 3))
    seen = printed @ [[0.7, 0.1, 0], [0.05, 0.7, 0.1], [0, 0.05, 0.8]] + 25
    site = PatchSite(corners.astype(float), visible, (printed, seen) if checker else None)
    return Renderer(View.of(torch.from_numpy(frame / 255).permute(2, 0, 1)[None]), site)


def random_patch(renderer):
    return torch.from_numpy(np.random.default_rng(1).uniform(0.1, 0.9, (3, *renderer.shape)))


@pytest.mark.parametrize("checker", [False, True])
def test_the_gradient_matches_finite_differences(checker):
    renderer, rng = scene(checker=checker), np.random.default_rng(2)
    patch = random_patch(renderer).requires_grad_()
    weights = torch.from_numpy(rng.normal(size=renderer.region(patch).shape))
    # The gradient that attacks use, against the picture before it is rounded to 8 bits.
    (gradient,) = torch.autograd.grad((renderer.region(patch, 0.9) * weights).sum(), patch)
    directions = [torch.from_numpy(rng.normal(size=patch.shape)) for _ in range(10)]
    for pixel in rng.choice(patch.numel(), 200):
        directions.append(torch.zeros_like(patch).put_(torch.tensor(pixel), patch.new_ones(())))
    measured, claimed = [], [(gradient * direction).sum().item() for direction in directions]
    for direction in directions:
        up, down = (
            renderer.region(patch + s * direction, 0.9, rounded=False) for s in (1e-6, -1e-6)
        )
        measured.append(((up - down) * weights).sum().item() / 2e-6)
    np.testing.assert_allclose(claimed, measured, rtol=1e-6, atol=1e-8)
    assert 10 < claimed.count(0) < 60  # the occluded part


@pytest.mark.parametrize("checker", [False, True])
def test_only_the_footprint_changes_and_in_whole_levels(checker):
    renderer = scene(checker=checker)
    drawn = renderer.paste(renderer.region(random_patch(renderer), 1.4)).x
    assert np.array_equal((drawn != renderer.clean.x)[0].any(dim=0), renderer.site.footprint())
    assert drawn[:, 3:].equal(renderer.clean.x[:, 3:])
    assert drawn.equal((drawn * 255).round().clamp(0, 255) / 255)


def test_an_upright_square_is_copied_exactly():
    renderer = scene(square(5, 9, 50))
    patch = (random_patch(renderer) * 255).round() / 255
    assert renderer.paste(renderer.region(patch)).x[0, :3, 9:59, 5:55].equal(patch)


def repeated(*squares):
    clean = scene().clean
    return Renderer(clean, RepeatedSite.of(squares, np.ones((160, 180), bool)))


def test_each_part_shows_the_whole_patch_and_the_first_is_in_front():
    renderer = repeated(square(5, 9, 40), square(35, 39, 20), square(150, 100, 10))
    patch = torch.zeros(3, 40, 40, dtype=torch.float64)
    patch[0, :20], patch[1, :, :20] = 1, 1
    drawn = renderer.paste(renderer.region(patch)).x[0, :3]
    assert renderer.shape == (40, 40)
    assert drawn[:, 9:49, 5:45].equal(patch)
    assert drawn[:, [100, 100, 109, 109], [150, 159, 159, 150]].equal(
        patch[:, [0, 0, 39, 39], [0, 39, 39, 0]]
    )
    changed = (drawn != renderer.clean.rgb[0]).any(dim=0)
    assert np.array_equal(changed, renderer.site.footprint())


def test_a_small_copy_is_averaged_and_passes_a_gradient_to_every_pixel():
    renderer = repeated(square(5, 9, 7))
    patch = torch.from_numpy(np.indices((3, 49, 49))[1:].sum(axis=0) % 2.0).requires_grad_()
    region = renderer.region(patch)
    assert (region - 0.5).abs().max() < 0.02
    assert (torch.autograd.grad(region.sum(), patch)[0] > 0).all()


def test_a_site_that_shows_nothing_changes_nothing():
    for renderer in (repeated(), repeated(square(5, 9, 20), square(400, 9, 7))):
        drawn = renderer.paste(renderer.region(random_patch(renderer))).x
        assert drawn[..., 30:].equal(renderer.clean.x[..., 30:])


def test_perspective_matches_opencv():
    renderer = scene()
    patch, (height, width) = random_patch(renderer), renderer.shape
    own = np.float32([[0, 0], [width - 1, 0], [width - 1, height - 1], [0, height - 1]])
    matrix = cv2.getPerspectiveTransform(own, np.float32(TILTED))
    picture = np.float32(patch.permute(1, 2, 0).numpy())
    expected = cv2.warpPerspective(picture, matrix, (180, 160), borderMode=cv2.BORDER_REPLICATE)
    drawn, shown = renderer.paste(renderer.region(patch)).x[0, :3], renderer.site.footprint()
    np.testing.assert_allclose(drawn.permute(1, 2, 0).numpy()[shown], expected[shown], atol=0.025)


def test_colour_correction_and_shadow_match_armorys():
    renderer = scene(checker=True)
    colour, (printed, seen) = np.array([200, 60, 120]), renderer.site.colour_checker
    bgr = np.float32(renderer.clean.x[0, :3].permute(1, 2, 0).numpy()[..., ::-1] * 255)
    patch = np.ones((*renderer.shape, 3)) * colour
    expected = insert_patch(TILTED, bgr, patch, "rect", printed, seen, True, True)[..., ::-1]
    drawn = renderer.paste(renderer.region(torch.from_numpy(patch / 255).permute(2, 0, 1))).x
    shown = renderer.site.footprint()
    ours = drawn[0, :3].permute(1, 2, 0).numpy() * 255
    np.testing.assert_allclose(ours[shown], expected[shown], atol=1.5)
