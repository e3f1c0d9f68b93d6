from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from armory_clamp.classes import CARLA
from armory_clamp.constraints import Crowding
from armory_clamp.constraints.calibration.calibrate import calibrate
from armory_clamp.constraints.calibration.clean_cost import strictest
from armory_clamp.constraints.calibration.suitability import profile_warnings
from armory_clamp.datasets.selection import fitting_sources
from armory_clamp.defenses import DistributionClamp, View
from armory_clamp.defenses.adapt import as_defended
from armory_clamp.frame import Detections, Objects

SHAPE = (600, 800)


def around(centres, scores):
    centres = np.reshape(centres, (-1, 2))
    boxes = np.hstack([centres - 8, centres + 8])
    return Detections.of({"boxes": boxes, "labels": [1] * len(boxes), "scores": scores}, CARLA)


@given(seed=st.integers(0, 2**32), limit=st.floats(1, 6))
def test_no_square_keeps_more_mass_than_the_limit(seed, limit):
    rng = np.random.default_rng(seed)
    centres = rng.uniform(0, (800, 600), 2) + rng.normal(0, 70, (40, 2))
    found = around(centres, rng.random(40))
    limited = Crowding(limit=limit, side=100).limit_in(found, SHAPE)
    assert np.array_equal(limited.boxes, found.boxes)
    assert (limited.scores <= found.scores).all()
    for corner in np.dstack(np.meshgrid(*centres.T)).reshape(-1, 2):
        inside = ((centres >= corner) & (centres <= corner + 100)).all(axis=1)
        assert (limited.scores**2)[inside].sum() <= limit + 1e-4


def test_a_flood_falls_as_a_whole_and_what_is_beside_it_stays():
    flood = np.dstack(np.meshgrid([100, 130, 160], [100, 130, 160, 190])).reshape(-1, 2)
    found = around([*flood, (240, 100), (600, 400), (620, 400), (640, 400)], [1] * 16)
    scores = Crowding(limit=3).limit_in(found, SHAPE).scores
    assert scores == pytest.approx([0.25] * 12 + [1] * 4)


def test_the_square_scales_with_the_frame_and_odd_boxes_do_no_harm():
    found = around([(10, 10), (210, 10), (np.nan, 0), (-500, 9e9)], [1, 1, np.nan, 1])
    assert Crowding(limit=1).limit_in(found, SHAPE).scores[:2].tolist() == [1, 1]
    assert Crowding(limit=1).limit_in(found, (1800, 2400)).scores[:2].tolist() == [0.5, 0.5]
    assert not len(Crowding().limit_in(found[:0], SHAPE))


def crowded(frame, count):
    crowd = around(np.column_stack([100 + 2 * np.arange(count), [120] * count]), [0.95] * count)
    return replace(frame, depth=None, objects=Objects(crowd.boxes, crowd.labels)), crowd


@pytest.mark.parametrize("count", [2, 7, 20])
def test_calibration_lets_real_crowds_survive_but_not_far_larger_ones(streets, count):
    frames = [crowded(replace(streets[0], name=str(at), scene="one"), count)[0] for at in range(48)]
    defense = DistributionClamp(calibrate(fitting_sources(frames)))
    view = View.of_frame(frames[0])
    assert (defense.boxes(crowded(frames[0], count)[1], view).scores > 0.5).all()
    assert (
        defense.boxes(around([(100, 120)] * 3 * count, [1] * 3 * count), view).scores < 0.5
    ).all()


def test_a_few_frames_without_a_crowd_are_no_reason_to_forbid_one(streets):
    frame = crowded(streets[0], 1)[0]
    defense = DistributionClamp(calibrate(fitting_sources([frame])))
    assert (defense.boxes(crowded(frame, 20)[1], View.of_frame(frame)).scores > 0.5).all()


def test_without_labels_it_needs_a_detector_and_says_so(streets, detector):
    bare = fitting_sources([replace(frame, depth=None, objects=Objects()) for frame in streets[:2]])
    assert "is not bounded" in profile_warnings(calibrate(bare))[0]
    fitted = calibrate(bare, detector=as_defended(detector))
    assert [each.kind for each in fitted.constraints] == ["mask", "crowding"]


def test_a_strict_setting_cannot_pass_by_luck():
    assert strictest([4, 3, 2, 1], lambda each: each != 2) == 3
    assert strictest([4, 3], lambda each: False) == 4
    assert strictest([4, 3], lambda each: True) == 3
