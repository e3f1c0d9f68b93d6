"""Scenes, holding out, and saying and showing what was read."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import read_rgb
from armory_clamp.classes import ANY_CLASS
from armory_clamp.cli.options import with_data_options
from armory_clamp.datasets import FolderSettings, FrameFolder, SyntheticStreets
from armory_clamp.datasets.preview import write_preview
from armory_clamp.datasets.scenes import Scenes
from armory_clamp.datasets.selection import as_selection, fitting_settings, load_data
from armory_clamp.datasets.summary import describe_data
from armory_clamp.frame import Objects
from tests.datasets.writers import as_coco, as_kitti, write


def video(frame, count, prefix="v"):
    """A camera that pans by a pixel a frame, with noise and a drifting exposure."""
    rng = np.random.default_rng(0)
    for step in range(count):
        rgb = np.roll(frame.rgb, step, 1) * (1 - step / 100) + rng.normal(0, 3, frame.rgb.shape)
        yield replace(frame, name=f"{prefix}{step}", rgb=rgb.clip(0, 255).astype(np.uint8))


def test_near_identical_frames_are_one_scene(tmp_path, streets):
    as_coco(tmp_path, list(video(streets[0], 8)))
    assert {frame.scene for frame in load_data(tmp_path)} == {"v0"}
    with pytest.raises(InputError, match=r"holds one scene.*--fit-on.*--scene-tolerance 0"):
        load_data(tmp_path).for_fitting()
    assert list(map(len, load_data(tmp_path, scene_tolerance=0).for_fitting())) == [6, 2]


def test_shuffled_videos_are_held_out_whole(tmp_path, streets):
    videos = [video(frame, 3, frame.name) for frame in streets[:3]]
    frames = [frame for moment in zip(*videos, strict=True) for frame in moment]
    as_coco(tmp_path, frames)
    for data in (load_data(tmp_path), as_selection(frames), as_selection(FrameFolder(tmp_path))):
        scored, fitting = data.for_fitting()
        assert [frame.scene for frame in scored] == ["a0", "c0"] * 3
        assert [fitting[index].name for index in range(len(fitting))] == ["b0", "b1", "b2"]
        assert [frame.name for frame in data[1:4].for_fitting()[0]] == ["c0", "a1"]
    keys = fitting_settings(tmp_path)
    assert load_data(tmp_path, split="train", **keys).source.rgb_digest() == fitting.rgb_digest()
    assert pickle.loads(pickle.dumps(fitting))[2].scene == "b0"


def test_real_scenes_stay_apart(real_data):
    for name, count in {"carla-rgbd/eval": 12, "kitti": 13, "coco128": 128}.items():
        assert len(set(FrameFolder(real_data / name).scene_groups())) == count


def test_a_huge_set_costs_a_bounded_number_of_pictures():
    read = []

    def picture(index):  # 100 videos, each of a still scene
        read.append(index)
        return np.random.default_rng(index // 1000).integers(0, 256, (12, 16, 3), np.uint8)

    scenes = Scenes([str(index) for index in range(100_000)], picture, 0.5)
    assert (scenes.name(0), read) == ("0", [0])
    assert scenes.name(54_321) == "54000"
    assert len(set(scenes.groups(range(100_000)))) == 100
    assert len(read) == 1001


def test_every_way_in_gives_the_same_sites(tmp_path, streets):
    as_coco(tmp_path, streets[:1])
    ways = load_data(tmp_path), as_selection(FrameFolder(tmp_path)), as_selection(streets[:1])
    first, *others = (data[0].site.corners for data in ways)
    assert all(np.array_equal(first, other) for other in others)
    assert np.ptp(first[:, 0]) == pytest.approx(240 // 3, abs=7)
    for data in (load_data("synthetic_streets"), as_selection(SyntheticStreets())):
        assert [each.name for each in data.for_fitting()] == ["synthetic/dev", "synthetic/train"]
    with pytest.raises(InputError, match="a list of Frames"):
        as_selection([streets[0].rgb])


def test_armorys_splits_are_subfolders(tmp_path, streets):
    for folder, frame in zip((".", "dev", "train", "night"), streets, strict=False):
        as_coco(tmp_path / folder, [frame])
    found = [load_data(tmp_path, split=split)[0].name for split in ("dev", "train", "night")]
    assert found == ["b", "c", "d"]


def test_a_misspelt_class_map_is_refused(tmp_path, streets):
    as_coco(tmp_path, streets[:1])
    with pytest.raises(InputError, match="no category 'vehicel'"):
        load_data(tmp_path, class_map={"vehicel": "car"})


def test_the_description_says_what_was_read(tmp_path, streets):
    as_coco(tmp_path, streets)
    people = sum(np.count_nonzero(frame.objects.labels == 1) for frame in streets)
    text = describe_data(load_data(tmp_path))
    assert "5 in 5 scenes; the first is 320x240" in text
    assert f"Objects:  {people} pedestrian" in text
    assert "assumed: a focal length of 320 px" in text
    assert int(text.split("it is ")[1].split()[0]) == pytest.approx(320, rel=0.12)
    assert "known: a focal length of 160 px, 90 degrees" in describe_data(
        load_data(tmp_path, fov=90)
    )
    assert "Frames:   2 in 2 scenes" in describe_data(as_selection(streets)[:2])


def test_the_preview_draws_objects_regions_and_unknown_depth(tmp_path, streets):
    boxes = Objects.of([40, 60, 100, 120], [2]), Objects.of([200, 60, 260, 120], [ANY_CLASS])
    as_kitti(tmp_path, [replace(streets[0], objects=boxes[0], crowds=boxes[1])])
    write(tmp_path / "depth/a.png", np.tri(240, 320, dtype=np.uint16) * 2560)
    write_preview(FrameFolder(tmp_path), tmp_path / "preview.png")
    picture = read_rgb(tmp_path / "preview.png")[20:]  # twice the size, under a caption
    assert picture.shape == (480, 1280, 3)
    assert picture[200, [80, 400]].tolist() == [[60, 255, 60], [255, 170, 0]]
    assert picture[20, -20].tolist() == [90, 90, 90] != picture[-5, 650].tolist()


def test_data_options_reach_a_command_as_settings():
    app = typer.Typer()

    @app.command()
    @with_data_options
    def show(name: str, *, reading: FolderSettings, times: int = 1):
        print(json.dumps([name, times, reading.model_dump(mode="json", exclude_defaults=True)]))

    maps = "--class-map Van=truck --class-map Misc=None --class-map Cyclist=IGNORE"
    given = f"x --times 2 --fov 90 --split test --exif ignore --depth-range 0 80 {maps}"
    settings = {"fov": 90, "subset": "test", "exif": "ignore", "depth_range": [0, 80]}
    settings["class_map"] = {"Van": "truck", "Misc": None, "Cyclist": "ignore"}
    assert json.loads(CliRunner().invoke(app, given).output) == ["x", 2, settings]
    assert "expected NAME=CLASS" in str(CliRunner().invoke(app, "x --class-map Van=").exception)


def test_reading_data_imports_nothing_heavy():
    code = "import sys, armory_clamp.datasets.summary; print({'torch', 'numba'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
