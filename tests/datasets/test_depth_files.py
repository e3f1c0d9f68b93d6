"""Depth files as people save them, and the camera that took them."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import read_array
from armory_clamp.constraints import Boxes, Surface
from armory_clamp.constraints.calibration.calibrate import calibrate
from armory_clamp.datasets import FolderSettings, FrameFolder
from armory_clamp.datasets.memory import FrameList
from armory_clamp.datasets.selection import open_for_fitting
from armory_clamp.depth import Depth
from tests.datasets.writers import write
from tests.helpers import pack


def read(root, values, pictures="rgb", suffix=".png", **settings):
    write(root / pictures / "a.png", np.zeros((*values.shape[:2], 3), np.uint8))
    write(root / f"depth/a{suffix}", np.ascontiguousarray(values))
    return open_for_fitting(root, settings)[0].depth


@pytest.mark.parametrize("settings", [{}, {"depth_encoding": "packed"}])
@pytest.mark.parametrize("order", [1, -1])
def test_packed_depth_in_either_channel_order(tmp_path, streets, order, settings):
    packed = pack(streets[0].depth.metres())
    assert np.array_equal(read(tmp_path, packed[..., ::order], **settings).channels(), packed)


@pytest.mark.parametrize("name", ["overhead", "overhead_train"])
@pytest.mark.parametrize("order", [1, -1])
def test_armorys_packed_depth_in_either_channel_order(tmp_path, real_data, name, order):
    packed = read_array(real_data / f"armory-frames/{name}_depth.png")
    assert np.array_equal(read(tmp_path, packed[..., ::order]).channels(), packed)


@pytest.mark.parametrize(("black", "white"), [(0, 50), (0, 100), (0, 255), (3, 80), (100, 0)])
def test_linear_grey_is_refused_until_its_range_is_given(tmp_path, streets, black, white):
    metres = streets[0].depth.metres()
    grey = np.rint((metres - black) / (white - black) * 255).clip(0, 255).astype(np.uint8)
    with pytest.raises(InputError, match=r"a\.png: .*the ground .*--depth-range BLACK WHITE"):
        read(tmp_path, grey)
    depth = read(tmp_path, grey, depth_range=(black, white))
    near = metres < max(black, white) - 1
    np.testing.assert_allclose(depth.metres()[near], metres[near], atol=abs(white - black) / 500)
    assert not depth.measured()[metres > max(black, white)].any()
    assert read(tmp_path, grey, depth_encoding="log").encoding == "log"


def test_real_ground_passes_as_log_depth_and_fails_as_linear(tmp_path, real_data):
    for name in ("carla-rgbd/calibration", "kitti"):
        for frame in list(FrameFolder(real_data / name))[::4]:
            assert read(tmp_path, frame.depth.log_grey()).encoding == "log"
            with pytest.raises(InputError, match="no plane"):
                read(tmp_path, np.rint(frame.depth.metres() * 2.55).clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize("colours", [cv2.COLORMAP_JET, cv2.COLORMAP_TURBO, cv2.COLORMAP_VIRIDIS])
def test_a_colour_map_is_refused(tmp_path, streets, colours):
    with pytest.raises(InputError, match=r"a\.png: .*colour map"):
        read(tmp_path, cv2.applyColorMap(streets[0].depth.values, colours)[..., ::-1])


def test_kittis_unit_is_known_in_its_layout_and_named_elsewhere(tmp_path, streets):
    values = np.rint(streets[0].depth.metres().clip(0, 200) * 256).astype(np.uint16)
    for settings in ({}, {"depth_encoding": "metres"}):
        found = read(tmp_path / "kitti", values, "image_2", **settings)
        assert np.array_equal(found.metres(), values / 256)
        with pytest.raises(InputError, match=r"0\.001` for millimetres .*0\.00390625` for KITTI"):
            read(tmp_path / "other", values, **settings)


@pytest.mark.parametrize(("scale", "message"), [(1000, "lie in 0-1"), (0.001, "cannot be metres")])
def test_floats_in_another_unit_are_refused(tmp_path, streets, scale, message):
    metres = streets[0].depth.metres()
    given = {"suffix": ".tiff", "depth_encoding": "metres"}
    with pytest.raises(InputError, match=f"{message}.*--depth-scale"):
        read(tmp_path, metres / scale, **given)
    found = read(tmp_path, metres / scale, depth_scale=scale, **given)
    np.testing.assert_allclose(found.metres(), metres, rtol=1e-6)


def test_the_focal_length_comes_from_either_setting(tmp_path, streets):
    values = streets[0].depth.values
    assert read(tmp_path, values).focal is None
    assert read(tmp_path, values, focal=250).focal == 250
    assert read(tmp_path, values, fov=90).focal == pytest.approx(160)
    for wrong in ({"fov": 90, "focal": 160}, {"fov": 1.57}, {"focal": 4.2}):
        with pytest.raises(ValueError, match=r"not both|greater than"):
            FolderSettings(**wrong)


def test_carlas_near_clip_is_no_surface_and_costs_no_box(street):
    levels = street.depth.values.copy()
    levels[200:, :500] = 1
    depth = Depth(levels, "log")
    assert not Surface(min_area=1).flag(street.rgb, depth)[200:, :500].any()
    assert Boxes().keeps(np.float32([[50, 250, 450, 550]]), ["vehicle"], depth).all()
    levels = np.where(levels == 1, np.uint8(2), levels)
    assert Surface(min_area=1).flag(street.rgb, Depth(levels, "log"))[300:, :400].all()


def test_a_surfaces_area_follows_the_focal_length():
    metres = np.full((600, 800), 1000, np.float32)
    metres[200:300, 200:300] = 10  # 1.25 m across at 800 px, and 2.5 m at 400

    def is_surface(focal):
        return Surface().flag(np.zeros((600, 800, 3)), Depth(metres, "metres", focal))[250, 250]

    assert [is_surface(focal) for focal in (None, 800, 400)] == [False, False, True]


def test_sizes_are_converted_only_between_known_cameras():
    metres, box = np.full((600, 800), 50, np.float32), np.float32([[200, 200, 240, 300]])
    metres[200:300, 200:240] = 10

    def keeps(fitted, own):
        boxes = Boxes(sizes={"pedestrian": (900, 1100)}, focal=fitted)
        return boxes.keeps(box, ["person"], Depth(metres, "metres", own))[0]

    assert all([keeps(None, None), keeps(None, 400), keeps(400, None), keeps(400, 400)])
    assert not keeps(800, 400)


def test_a_profile_keeps_the_camera_that_it_was_fitted_on(streets):
    def fitted(focal):
        frames = [replace(each, depth=replace(each.depth, focal=focal)) for each in streets[:2]]
        surface, _, boxes = calibrate([FrameList(frames)], "surface").constraints
        return surface.focal, boxes.focal

    assert (fitted(160), fitted(None)) == ((400, 400), (800, None))
