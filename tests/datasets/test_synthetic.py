import numpy as np
import pytest

from armory_clamp.datasets.synthetic import StreetSettings, SyntheticStreets


@pytest.fixture(scope="module")
def frames():
    return list(SyntheticStreets(StreetSettings(size=8)))


def test_a_frame_depends_on_seed_split_and_index_alone(frames):
    assert np.array_equal(SyntheticStreets()[3].as_input(), frames[3].as_input())
    for other in (SyntheticStreets(split="train"), SyntheticStreets(StreetSettings(seed=1))):
        assert not np.array_equal(other[3].rgb, frames[3].rgb)


def test_every_class_appears(frames):
    assert set(np.concatenate([frame.objects.labels for frame in frames])) == {1, 2, 3}


def test_a_pedestrians_size_agrees_with_its_depth(frames):
    heights = [
        (y2 - y1) * frame.depth.metres()[(2 * y1 + y2) // 3, (x1 + x2) // 2] / 800
        for frame in frames
        for x1, y1, x2, y2 in frame.objects.boxes[frame.objects.labels == 1].astype(int)
    ]
    assert 1.5 < np.median(heights) < 1.9


def test_the_site_is_the_green_screen_and_sometimes_occluded(frames):
    shown = []
    for frame in frames:
        red, green, _ = np.median(frame.rgb[frame.site.footprint()], axis=0)
        assert (red, green > 90) == (0, True)
        shown.append(frame.site.footprint().sum() / np.ptp(frame.site.corners, axis=0).prod())
    assert min(shown) < 0.85
    assert max(shown) > 0.95
