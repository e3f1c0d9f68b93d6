"""Boxes, flags and paths in COCO files as tools write them."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import read_rgb
from armory_clamp.classes import ANY_CLASS
from armory_clamp.datasets.selection import load_data, open_for_fitting
from benchmarks.annotations import write_annotations
from tests.datasets.writers import FORMATS, coco_of, write, write_pictures


@pytest.fixture
def coco(tmp_path, streets):
    write_pictures(streets[:2], tmp_path / "images")
    return coco_of(streets[:2])


def load(folder, coco, **settings):
    write(folder / "annotations.json", json.dumps(coco))
    return load_data(folder, **settings).source


def each_box(coco, change):
    for annotation in coco["annotations"]:
        annotation["bbox"] = change(*annotation["bbox"])


@pytest.mark.parametrize(
    ("change", "key", "value"),
    [
        (lambda x, y, w, h: [x / 320, y / 240, w / 320, h / 240], "box_units", "fractions"),
        (lambda x, y, w, h: [x, y, x + w, y + h], "box_format", "xyxy"),
    ],
)
def test_boxes_in_another_form_are_refused_with_their_setting(
    tmp_path, streets, coco, change, key, value
):
    each_box(coco, change)
    message = rf"annotations\.json: .*--{key.replace('_', '-')} {value}` \(`{key}`"
    with pytest.raises(InputError, match=message):
        load(tmp_path, coco)
    with pytest.raises(InputError, match=message):
        open_for_fitting(tmp_path)
    found = load(tmp_path, coco, **{key: value})
    assert np.array_equal(found[1].objects.boxes, streets[1].objects.boxes)


def only(coco, *boxes, **fields):
    coco["annotations"] = [{"image_id": 0, "category_id": 1, "bbox": b} | fields for b in boxes]
    return coco


def test_corners_that_fit_as_sizes_too_are_told_by_their_area(tmp_path, coco):
    assert load(tmp_path, only(coco, [10, 10, 30, 40], area=1200))[0].objects.boxes[0, 2] == 40
    with pytest.raises(InputError, match="--box-format xyxy"):
        load(tmp_path, only(coco, [10, 10, 30, 40], area=600))


def test_centres_and_labels_of_larger_pictures_are_refused(tmp_path, coco):
    with pytest.raises(InputError, match="--box-format cxcywh"):
        load(tmp_path, only(coco, *([290, y, 60, 20] for y in (50, 90, 130))))
    assert load(tmp_path, coco, box_format="cxcywh")[0].objects.boxes[0].tolist()[::2] == [260, 320]
    with pytest.raises(InputError, match=r"100% of its boxes do not fit.*resized"):
        load(tmp_path, only(coco, *([500, y, 60, 20] for y in (50, 90, 130))))


def test_sizes_in_vocs_corners_are_refused(tmp_path, streets):
    FORMATS["voc"](tmp_path, streets[:1])
    corners = "<xmin>200</xmin><ymin>100</ymin><xmax>20</xmax><ymax>30</ymax>"
    box = f"<object><name>car</name><bndbox>{corners}</bndbox></object>"
    write(tmp_path / "Annotations/a.xml", f"<annotation>{box}</annotation>")
    with pytest.raises(InputError, match=r"a\.xml: .*negative width.*--box-format"):
        load_data(tmp_path)
    assert load_data(tmp_path, box_format="xywh")[0].objects.boxes.tolist() == [
        [200, 100, 220, 130]
    ]


@pytest.mark.parametrize(
    ("degrees", "box"),
    [(0, [100, 100, 140, 120]), (270, [110, 90, 130, 130]), (30, [97.68, 91.34, 142.32, 128.66])],
)
def test_a_rotated_box_becomes_the_enclosing_one(tmp_path, coco, degrees, box):
    only(coco, [100, 100, 40, 20], attributes={"occluded": False, "rotation": degrees})
    np.testing.assert_allclose(load(tmp_path, coco)[0].objects.boxes, [box], atol=0.01)


def test_a_polygon_without_a_box_gives_its_own(tmp_path, coco):
    only(coco, [], segmentation=[[10, 20, 50, 25, 30, 60]], area=float("nan"))
    assert load(tmp_path, coco)[0].objects.boxes.tolist() == [[10, 20, 50, 60]]


def test_labels_without_an_object_are_refused(tmp_path, coco):
    with pytest.raises(InputError, match=r"no object to score.*--class-map"):
        load(tmp_path, only(coco, [5, 5, 9, 9]), class_map={"pedestrian": None})
    with pytest.raises(InputError, match=r"annotations\.json: .*iscrowd.*--crowds objects"):
        load(tmp_path, only(coco, [5, 5, 9, 9], iscrowd=1))
    assert load(tmp_path, coco, crowds="objects").class_counts()["pedestrian"] == 1
    with pytest.raises(InputError, match=r"annotations\.json: there is no object to score: no box"):
        load(tmp_path, only(coco))
    assert len(open_for_fitting(tmp_path)) == 2


@pytest.mark.parametrize(
    ("flag", "regions"),
    [
        *(({"iscrowd": no}, 0) for no in (None, False, 0, "0", 0.0)),
        *(({"iscrowd": yes}, 1) for yes in (True, 1, "1", 1.0)),
        ({"ignore": 1}, 1),
    ],
)
def test_flags_in_any_spelling(tmp_path, coco, flag, regions):
    coco["annotations"][0] |= flag
    assert len(load(tmp_path, coco)[0].crowds.labels) == regions


@pytest.mark.parametrize(
    ("name", "class_map"), [("DontCare", {}), ("ignored regions", {}), ("blur", {"blur": "ignore"})]
)
def test_ignored_categories_are_regions_of_any_class(tmp_path, streets, coco, name, class_map):
    coco["categories"].append({"id": 9, "name": name})
    coco["annotations"].append({"image_id": 0, "category_id": 9, "bbox": [5, 5, 9, 9]})
    found = load(tmp_path, coco, class_map=class_map, crowds="objects")[0]
    assert (found.classes, found.crowds.labels.tolist()) == (streets[0].classes, [ANY_CLASS])
    assert np.array_equal(found.objects.boxes, streets[0].objects.boxes)


@pytest.mark.parametrize(
    "listed",
    [
        r"..\..\media\upload\1\a.png",
        "/data/upload/1/a.png",
        r"C:\Users\me\A.PNG",
        "http://localhost:8080/data/local-files/?d=set%2F%61.png",
        "export/images/a.png",
    ],
)
def test_a_path_from_another_machine_is_found_inside_the_folder(tmp_path, streets, coco, listed):
    write_pictures(streets[:2], tmp_path / "images", tmp_path / "depth")
    coco["images"][0]["file_name"] = listed
    assert np.array_equal(load(tmp_path, coco)[0].levels(), streets[0].levels())


def test_a_path_that_two_files_fit_or_that_names_another_is_refused(tmp_path, streets, coco):
    (tmp_path / "images/a.png").unlink()
    write(tmp_path / "images/front/a.png", streets[0].rgb)
    coco["images"][0]["file_name"] = "rear/a.png"
    with pytest.raises(InputError, match=r"rear/a\.png: no such file"):
        load(tmp_path, coco)
    write(tmp_path / "images/rear/a.png", streets[2].rgb)
    coco["images"][0]["file_name"] = "/upload/a.png"
    with pytest.raises(InputError, match=r"could be images/front/a\.png or images/rear/a\.png"):
        load(tmp_path, coco)
    coco["images"][0]["file_name"] = "/upload/rear/a.png"
    assert load(tmp_path, coco).names()[0] == "rear/a"


def save_turned(path, pixels, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(pixels).save(path, exif=exif, quality=95)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_pictures_are_read_as_displayed(tmp_path, suffix):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    for orientation in range(1, 9):
        save_turned(path := tmp_path / f"a{suffix}", pixels, orientation)
        with Image.open(path) as image:
            assert np.array_equal(read_rgb(path), ImageOps.exif_transpose(image))


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_labels_on_a_jpeg_as_displayed_or_as_stored(tmp_path, streets, orientation, turns):
    frame, stored = streets[0], np.rot90(streets[0].rgb, turns)
    save_turned(tmp_path / "a.jpg", stored, orientation)
    coco = coco_of([frame])
    coco["images"][0]["file_name"] = "a.jpg"
    found = load(tmp_path, coco)[0]
    assert abs(found.rgb.astype(int) - frame.rgb).mean() < 3
    assert np.array_equal(found.objects.boxes, frame.objects.boxes)
    only(coco, [5, 5, 3, 3])["images"][0] |= {"height": len(stored), "width": stored.shape[1]}
    if turns != 2:
        with pytest.raises(InputError, match=r"a\.jpg: it is 320x240.*EXIF.*--exif ignore"):
            load(tmp_path, coco)
    assert abs(load(tmp_path, coco, exif="ignore")[0].rgb.astype(int) - stored).mean() < 3


OPEN_UNDER_A_CAP = """
import pathlib, resource, sys
from armory_clamp.datasets.selection import InputError, load_data
pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
cap = pages * resource.getpagesize() + int(sys.argv[2])
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
try:
    print(sum(load_data(sys.argv[1]).source.class_counts().values()))
except InputError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's size from /proc")
def test_a_large_file_opens_in_thrice_its_size_or_is_refused_in_one_line(tmp_path):
    file = write_annotations(tmp_path, images=2000, boxes=40_000)

    def opened(times):
        cap = str(int(times * file.stat().st_size))
        command = [sys.executable, "-c", OPEN_UNDER_A_CAP, str(tmp_path), cap]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert opened(3) == "40000\n"
    for times in (0.5, 1.2):
        assert opened(times) == f"{file}: too large for the memory that is free\n"
