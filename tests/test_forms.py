"""Files and arrays as people have them: the same result as a clean one, or the cause by name."""

import json
import resource
import signal
import unicodedata
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image

from armory_clamp._support import files
from armory_clamp._support.errors import InputError
from armory_clamp.attacks import ComposedPatch
from armory_clamp.datasets import FolderSettings, FrameFolder
from armory_clamp.datasets.synthetic import StreetSettings, SyntheticStreets
from armory_clamp.defenses import DistributionClamp, defend
from armory_clamp.evaluation.records import Record, RecordStore
from armory_clamp.frame import Objects
from tests.helpers import pack, square, with_noise, write_coco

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
    coco["categories"].append({"id": 9, "name": "sign"})
    for changes in (
        {"category_id": 9},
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


def test_arrays_under_the_default(default_profile, frame):
    defense, x = DistributionClamp(default_profile), with_noise(frame.as_input(), 20, 30, 50)[None]
    expected = np.rint(defense(x)[0] * 255)
    assert (expected != np.rint(x * 255)).any(axis=3).mean() > 0.1
    x.flags.writeable = False
    for form in (x, x.astype(float), np.asfortranarray(x), x[:, ::-1].copy()[:, ::-1]):
        assert np.array_equal(np.rint(defense(form)[0] * 255), expected)
    assert np.array_equal(defense(np.rint(x * 255).astype(np.uint8))[0], expected)
    assert np.array_equal(
        np.rint(defense(x.transpose(0, 3, 1, 2))[0] * 255), expected.transpose(0, 3, 1, 2)
    )
    for small in (x[:0], x[:, :1, :1], x[:, -5:, :7], x[:, :1]):
        assert defense(small)[0].shape == small.shape


def test_patches_under_the_default(default_profile, detector, frame):
    attack = ComposedPatch(defend(detector, default_profile), objective="lure", max_iter=1)

    def changed(x, **site):
        attacked = attack.generate(
            x[None], y_patch_metadata=[{"gs_coords": square(-20, 200, 60)} | site]
        )
        return np.where(attacked[0] != x, attacked[0], 0)

    x, mask = frame.as_input(), np.ones((240, 320), np.uint8)
    partly_off = changed(x)
    assert partly_off[200:, :40].any(axis=2).mean() > 0.99
    assert partly_off.any(axis=2).sum() <= 40 * 40
    for same in (
        {"mask": mask},
        {"mask": mask * 255},
        {"gs_coords": square(-20, 200, 60)[[2, 0, 1, 3]]},
    ):
        assert np.array_equal(changed(x, **same), partly_off)
    assert not changed(x, mask=0 * mask).any()
    blank = np.full_like(x, 128 / 255)
    assert not len(detector.predict(blank[None])[0]["boxes"])
    assert changed(blank).any()
    assert attack.generate(x[None][:0], y_patch_metadata=[]).shape == (0, 240, 320, 6)


def test_input_past_a_limit_is_refused_unread(tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "vast.png")
    np.lib.format.open_memmap(tmp_path / "vast.npy", "w+", np.uint8, (9000, 9000))
    with (tmp_path / "vast.json").open("wb") as sparse:
        sparse.truncate(files.MAX_BYTES + 1)
    for read, name in (
        (files.read_array, "png"),
        (files.read_array, "npy"),
        (files.read_json, "json"),
    ):
        with pytest.raises(InputError, match="larger than the limit"):
            read(tmp_path / f"vast.{name}")
    with pytest.raises(InputError, match="larger than the limit"):
        DistributionClamp(constraints=["texture"])(np.broadcast_to(np.uint8(0), (1, 9000, 9000, 3)))


def test_a_full_disk_loses_no_finished_record(tmp_path):
    store, finished = RecordStore(tmp_path), Record(key="aa")
    store.save(finished)
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
    try:
        with pytest.raises(InputError, match="cannot write"):
            store.save(Record(key="aa", labels=[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert store.load("aa") == finished
    assert len(list(tmp_path.glob("aa/*"))) == 1
