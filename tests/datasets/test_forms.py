"""Files as people have them: the same result as a clean one, or the cause by name."""

import json
import unicodedata
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image

from armory_clamp._support.errors import InputError
from armory_clamp.datasets import FolderSettings, FrameFolder
from armory_clamp.datasets.synthetic import StreetSettings, SyntheticStreets
from armory_clamp.frame import Objects
from tests.helpers import pack, write_coco

LEVELS = np.random.default_rng(0).integers(0, 6, (12, 16, 3), np.uint8) * 51
GREY = LEVELS[..., [0, 0, 0]]


def with_alpha(pixels):
    return np.dstack([pixels, np.full(pixels.shape[:2], 9, pixels.dtype)])


def save(path, content):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, content)
    elif isinstance(content, Image.Image):
        content.save(path, quality=100, subsampling=0)
    elif content.dtype == np.uint16 and content.ndim == 3:
        cv2.imwrite(str(path), content[..., ::-1])
    else:
        Image.fromarray(content).save(path)


@pytest.fixture(scope="module")
def frame():
    return replace(SyntheticStreets(StreetSettings(width=320, height=240))[2], name="a")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("rgba.png", with_alpha(LEVELS), LEVELS),
        ("grey.png", GREY[..., 0], GREY),
        ("grey alpha.png", with_alpha(GREY[..., 0]), GREY),
        ("palette.png", Image.fromarray(LEVELS).convert("P"), LEVELS),
        ("deep.png", LEVELS * np.uint16(257), LEVELS),
        ("deep grey.png", GREY[..., 0] * np.uint16(257), GREY),
        ("UPPER.PNG", LEVELS, LEVELS),
        ("été à Orléans.v2.png", LEVELS, LEVELS),
        ("photo.JPG", Image.fromarray(LEVELS), LEVELS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_images(tmp_path, name, content, expected):
    save(tmp_path / name, content)
    for stray in ("notes.txt", "._a.png", "Thumbs.db"):
        (tmp_path / stray).write_text("stray")
    (found,) = FrameFolder(tmp_path)
    assert found.name == name[:-4]
    np.testing.assert_allclose(found.rgb, expected, atol=4 * name.endswith("JPG"))


def test_mixed_sizes_and_both_spellings_of_an_accent(tmp_path, frame, small_street):
    coco = write_coco(
        tmp_path, [replace(frame, name=unicodedata.normalize("NFD", "é")), small_street]
    )
    coco["images"][0]["file_name"] = "rgb/é.png"
    (tmp_path / "annotations.json").write_text(json.dumps(coco))
    first, second = FrameFolder(tmp_path)
    assert (first.name, first.levels().shape, second.levels().shape) == (
        "é",
        (240, 320, 6),
        (300, 400, 6),
    )


def centimetres(metres):
    return np.rint(metres * 100).astype(np.uint16)


@pytest.mark.parametrize(
    ("suffix", "encode", "settings"),
    [
        (".png", lambda depth: depth.values, {}),
        (".png", lambda depth: depth.channels(), {}),
        (".png", lambda depth: with_alpha(depth.channels()), {}),
        (".png", lambda depth: pack(depth.metres()), {}),
        (".png", lambda depth: with_alpha(pack(depth.metres())), {}),
        (".png", lambda depth: centimetres(depth.metres() / 2), {"depth_scale": 0.02}),
        (
            ".png",
            lambda depth: np.dstack([centimetres(depth.metres() / 2)] * 3),
            {"depth_scale": 0.02},
        ),
        (".tiff", lambda depth: depth.metres(), {"depth_scale": 1}),
        (".npy", lambda depth: depth.metres()[..., None].astype(float), {"depth_scale": 1}),
        *(
            (
                ".npy",
                lambda d, hole=hole: np.where(d.values == 255, hole, d.metres()),
                {"depth_scale": 1},
            )
            for hole in (0, np.nan, np.inf)
        ),
    ],
)
def test_depth(tmp_path, frame, suffix, encode, settings):
    save(tmp_path / "rgb/a.png", frame.rgb)
    save(tmp_path / f"depth/a{suffix}", encode(frame.depth))
    if settings:
        with pytest.raises(InputError, match=r"depth/a.*has no known unit"):
            FrameFolder(tmp_path)[0]
        settings = settings | {"depth_encoding": "metres"}
    (found,) = FrameFolder(tmp_path, FolderSettings(**settings))
    assert np.array_equal(found.depth.log_grey(), frame.depth.values)


def each(coco, section, **changes):
    for entry in coco[section]:
        entry |= {key: change(entry[key]) for key, change in changes.items()}


def string_ids(coco):
    each(coco, "images", id="frame-{}".format)
    each(coco, "annotations", image_id="frame-{}".format, category_id=str)


def reversed_from_zero(coco):
    each(coco, "categories", id=lambda old: 3 - old, name=str.upper)
    each(coco, "annotations", category_id=lambda old: 3 - old)


def extras(coco):
    for changes in (
        {"iscrowd": 1},
        {"bbox": [5, 5, 0, 9]},
        {"bbox": [400, 5, 9, 9]},
    ):
        coco["annotations"].append(coco["annotations"][0] | changes)


def backslashes(coco):
    each(coco, "images", file_name=lambda name: ".\\" + name.replace("/", "\\"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("edit", [string_ids, reversed_from_zero, extras, backslashes])
def test_coco(tmp_path, frame, edit, encoding):
    coco = write_coco(tmp_path, [frame, replace(frame, name="empty", objects=Objects())])
    edit(coco)
    (tmp_path / "annotations.json").write_text(json.dumps(coco), encoding)
    found, empty = FrameFolder(tmp_path)
    assert (found.name, len(empty.objects.labels)) == ("a", 0)
    assert np.array_equal(found.objects.boxes, frame.objects.boxes)
    assert np.array_equal(found.objects.labels, frame.objects.labels)
