import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from armory_clamp._support.files import read_array, read_rgb
from armory_clamp.constraints import DCT, HSV, ColorAnomaly
from armory_clamp.constraints.calibration.calibrate import calibrate
from armory_clamp.constraints.color import Palette
from armory_clamp.constraints.pipeline import changed_pixels, clamp
from armory_clamp.datasets import FrameFolder
from armory_clamp.depth import Depth
from tests.helpers import with_noise
from tests.reference import paper

ENERGY_TOLERANCE = 0.005  # float32 against float64, on energies of up to a few thousand


@st.composite
def scenes(draw):
    """A smooth picture with noisy rectangles, and depth with a step in it."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    height, width = (draw(st.sampled_from([61, 90, 75, 48, 9, 3])) for _ in range(2))
    rgb = rng.integers(0, 200, 3) + rng.integers(0, rng.integers(2, 30), (height, width, 3))
    for _ in range(rng.integers(1, 3)):
        top, left = rng.integers(0, (height // 2 + 1, width // 2 + 1))
        area = rgb[top : top + rng.integers(15, 70), left : left + rng.integers(15, 70)]
        area[:] = rng.integers(0, rng.integers(60, 256), area.shape)
    depth = np.full((height, width), 90, np.uint8)
    depth[rng.integers(height) :, rng.integers(width) :] = rng.choice([95, 200])
    return rgb.astype(np.uint8), depth if draw(st.booleans()) else None


def test_dct_matches_on_random_scenes_and_settings():
    flagged = []

    @settings(max_examples=150)
    @given(
        scenes(),
        st.builds(
            DCT,
            window=st.sampled_from([8, 5]),
            median=st.sampled_from([17, 5, 1]),
            search_area=st.sampled_from([50, 500]),
            min_fill=st.sampled_from([0.7, 0.3]),
            min_energy=st.sampled_from([300, 100, 0]),
            min_area=st.sampled_from([200, 1000]),
        ),
    )
    def check(scene, constraint):
        rgb, depth = scene
        expected = paper.dct_energy(rgb, constraint.window)
        np.testing.assert_allclose(constraint.energy(rgb), expected, atol=ENERGY_TOLERANCE, rtol=0)
        mask = constraint.flag(rgb, None if depth is None else Depth.of(depth))
        assert np.array_equal(mask, paper.dct_mask(rgb, depth, constraint))
        flagged.append(mask.any())

    check()
    assert 15 < sum(flagged) < len(flagged) - 15


def test_hsv_matches_on_random_scenes_and_settings():
    flagged = []

    @settings(max_examples=80)
    @given(
        scenes(),
        st.sampled_from([(9, 16, 11), (9, 12, 12), (9, 7, 1), (3, 16, 6), (9, 45, 25)]),
        st.sampled_from([64, 0, 120.5]),
    )
    def check(scene, hues, saturation):
        window, hue_bins, min_hues = hues
        constraint = HSV(
            window=window, hue_bins=hue_bins, min_hues=min_hues, min_saturation=saturation
        )
        mask = constraint.flag(scene[0], None)
        assert np.array_equal(mask, paper.hsv_mask(scene[0], constraint))
        flagged.append(mask.any())

    check()
    assert sum(flagged) > 15


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.sampled_from([16, 7, 2]), st.sampled_from([0.002, 0.05, 0.5]))
def test_colours_move_to_the_nearest_valid_colour(seed, bins, share):
    rng = np.random.default_rng(seed)
    counts = np.where(rng.random(bins**3) < share, 3, 2)  # 2 is exactly one per frame, so rare
    counts[rng.integers(bins**3)] = 3
    valid = (counts == 3).reshape((bins,) * 3)
    constraint = ColorAnomaly(bins=bins, palette=Palette(frames=2, pixels=counts.tolist()))
    rgb = rng.integers(0, 256, (9, 11, 3), np.uint8)
    rgb[5], rgb[6] = rgb[0], rgb[0] ^ 128  # colours that recur, and some that only seem to
    assert np.array_equal(constraint.flag(rgb, None), paper.color_mask(rgb, valid))
    clamped, _ = clamp([constraint], rgb, None)
    assert not paper.color_mask(clamped, valid).any()
    moved = ((clamped.astype(int) - rgb) ** 2).sum(axis=2).ravel()
    assert moved.tolist() == [paper.distance_to_valid_colour(c, valid) for c in rgb.reshape(-1, 3)]


@pytest.fixture(scope="module")
def real_palette(real_data):
    folder = FrameFolder(real_data / "carla-rgbd/calibration")
    return calibrate([folder], "paper").constraints[2], paper.valid_bins(
        [f.rgb for f in folder], 16, 1
    )


@pytest.mark.parametrize("case", ["v1_patched", "v1_benign", "street", "pasted"])
def test_masks_match_on_real_frames(real_data, real_palette, case):
    frames, depth = real_data / "armory-frames", None
    if case == "street":
        rgb = read_rgb(frames / "street_patched.png")
        depth = Depth.of(read_array(frames / "street_depth.png"))
    elif case == "pasted":
        frame = FrameFolder(real_data / "carla-rgbd/calibration")[2]
        rgb, depth = with_noise(frame.rgb, 470, 330, 110), frame.depth
    else:
        rgb = read_rgb(frames / f"{case}.png")
    expected = paper.dct_mask(rgb, depth and depth.log_grey(), DCT())
    assert expected.any() == (case != "v1_benign")
    assert np.array_equal(DCT().flag(rgb, depth), expected)
    assert np.array_equal(HSV().flag(rgb, depth), paper.hsv_mask(rgb, HSV()))
    colour, valid = real_palette
    assert np.array_equal(colour.flag(rgb, depth), paper.color_mask(rgb, valid))


@pytest.mark.parametrize("constraint", [DCT(), HSV()], ids=["dct", "hsv"])
def test_armorys_real_patch_is_covered(real_data, constraint):
    mask = constraint.flag(read_rgb(real_data / "armory-frames/v1_patched.png"), None)
    covered = mask[47 : 47 + 144, 620 : 620 + 169].mean()
    print(f"{constraint.kind} covers {covered:.1%}")
    assert covered >= 0.9


def test_armorys_benign_frame_is_left_alone(real_data):
    rgb = read_rgb(real_data / "armory-frames/v1_benign.png").copy()
    changed = changed_pixels(clamp([DCT(), HSV()], rgb, None)[1]).mean()
    print(f"dct and hsv change {changed:.4%}")
    assert changed < 0.001


@given(st.integers(0, 2**32), st.sampled_from([64, 10.5, 200]))
def test_desaturated_colours_are_under_the_limit_and_no_brighter(seed, limit):
    colours = np.random.default_rng(seed).integers(0, 256, (200, 3), np.uint8)
    pale = HSV(min_saturation=limit).desaturate(colours)
    before, after = (cv2.cvtColor(c[None], cv2.COLOR_RGB2HSV)[0] for c in (colours, pale))
    assert after[:, 1].max() < limit
    np.testing.assert_allclose(pale.mean(axis=1), colours.mean(axis=1), atol=1.5)
    assert np.array_equal(pale[before[:, 1] < limit - 1], colours[before[:, 1] < limit - 1])
