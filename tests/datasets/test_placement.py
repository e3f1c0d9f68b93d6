import zlib
from dataclasses import replace

import cv2
import numpy as np
import pytest

from armory_clamp._support.errors import InputError
from armory_clamp.datasets import FrameFolder
from armory_clamp.datasets.placement import choose_site
from armory_clamp.depth import Depth
from armory_clamp.frame import Frame, Objects

BLANK = Frame("blank", np.zeros((300, 400, 3), np.uint8))


def test_sites_on_real_frames_are_clear_near_and_frozen(real_data):
    corners = []
    for frame in FrameFolder(real_data / "carla-rgbd/eval"):
        site = choose_site(frame)
        footprint = site.footprint()
        assert 9000 < footprint.sum() < 11000
        assert not cv2.Canny(frame.depth.log_grey(), 100, 200)[footprint].any()
        assert frame.depth.metres()[footprint].max() < 900
        for x1, y1, x2, y2 in frame.objects.boxes.astype(int):
            assert not footprint[y1:y2, x1:x2].any()
        corners.append(site.corners.astype("<i8"))
    assert zlib.crc32(np.array(corners).tobytes()) == 2730152023


def test_the_site_is_beside_the_object_on_its_smooth_side():
    depth = np.full((300, 400), 100, np.uint8)
    depth[:, :200:20] = 180
    frame = replace(BLANK, depth=Depth.of(depth), objects=Objects.of([190, 0, 210, 300], [1]))
    corners = choose_site(frame, 60).corners
    assert 210 < corners[:, 0].min() < 240
    assert corners.tolist() == [[220, 228], [282, 232], [280, 290], [221, 287]]
    assert choose_site(frame, 60, seed=1).corners.tolist() != corners.tolist()


def test_a_crowded_frame_still_gets_a_site_behind_its_objects(caplog):
    caplog.set_level("DEBUG", "armory_clamp")
    site = choose_site(replace(BLANK, objects=Objects.of([60, 0, 400, 300], [2])))
    assert site.footprint()[:, :60].any()
    assert not site.footprint()[:, 60:].any()
    assert "covers an object" in caplog.text


def test_the_patch_may_be_as_large_as_the_frame_but_no_larger():
    assert choose_site(BLANK, 300).footprint().sum() == 300 * 300
    with pytest.raises(InputError, match="patch_size: 301 px does not fit"):
        choose_site(BLANK, 301)
