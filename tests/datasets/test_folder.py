import json

import numpy as np
import pytest
from PIL import Image

from armory_clamp._support.errors import InputError
from armory_clamp.classes import CARLA
from armory_clamp.datasets import FolderSettings, FrameFolder
from tests.helpers import pack, square, write_coco


@pytest.fixture
def coco(tmp_path, small_street):
    return write_coco(tmp_path, [small_street])


def load(folder, coco=None, **settings):
    if coco:
        (folder / "annotations.json").write_text(json.dumps(coco))
    return FrameFolder(folder, FolderSettings(**settings))[0]


def test_a_coco_folder_gives_back_its_frame(tmp_path, coco, small_street):
    frame = load(tmp_path)
    assert frame.name == small_street.name
    assert np.array_equal(frame.as_input(), small_street.as_input())
    assert np.array_equal(frame.objects.boxes, small_street.objects.boxes)
    assert np.array_equal(frame.objects.labels, small_street.objects.labels)


@pytest.mark.parametrize(
    ("annotations", "pictures", "depth"),
    [
        ("_annotations.coco.json", ".", "depth"),
        ("result.JSON", "images", "depth"),
        ("annotations/instances_val2017.json", "val2017", "depth/val2017"),
        ("annotations/instances_default.json", "images/default", "depth/default"),
    ],
)
def test_other_tools_layouts_open_by_their_folder_or_annotation_file(
    tmp_path, coco, small_street, annotations, pictures, depth
):
    root, name = tmp_path / "theirs", f"{small_street.name}.png"
    coco["images"][0]["file_name"] = name
    (tmp_path / "annotations.json").write_text(json.dumps(coco))
    moves = {
        "annotations.json": annotations,
        f"rgb/{name}": f"{pictures}/{name}",
        f"depth/{name}": f"{depth}/{name}",
    }
    for old, new in moves.items():
        (root / new).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / old).rename(root / new)
    frame = load(root / annotations)
    assert np.array_equal(frame.levels(), small_street.levels())
    assert np.array_equal(frame.objects.boxes, small_street.objects.boxes)
    assert np.array_equal(load(root).levels(), small_street.levels())


def test_an_annotation_files_name_cannot_lead_out_of_the_folder(tmp_path, coco):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/a_...json").write_text(json.dumps(coco))
    with pytest.raises(InputError, match="no such file"):
        FrameFolder(tmp_path / "inner/a_...json")


def test_categories_map_by_name(tmp_path, coco):
    names = ["Traffic Light", "tree", "Cars", "person", "rider", "Buses"]
    coco["categories"] = [{"id": index, "name": name} for index, name in enumerate(names)]
    coco["annotations"] = [
        {"image_id": "0", "category_id": index, "bbox": [index, 0, 5, 5]} for index in range(6)
    ]
    assert load(tmp_path, coco).classes == dict(enumerate(names, start=1))
    assert load(tmp_path).with_classes(CARLA).objects.labels.tolist() == [3, 2, 1, 2]
    mapped = load(tmp_path, class_map={"rider": "pedestrian", "cars": None})
    assert mapped.with_classes(CARLA).objects.labels.tolist() == [3, 1, 1, 2]


def test_boxes_are_clipped_and_crowds_kept_apart(tmp_path, coco):
    boxes = [([390, -5, 30, 20], 0), ([5, 5, 0, 9], 0), ([500, 5, 9, 9], 0), ([1, 2, 3, 4], 1)]
    coco["annotations"] = [
        {"image_id": 0, "category_id": 1, "bbox": bbox, "iscrowd": crowd} for bbox, crowd in boxes
    ]
    frame = load(tmp_path, coco)
    assert frame.objects.boxes.tolist() == [[390, 0, 400, 15]]
    assert frame.crowds.boxes.tolist() == [[1, 2, 4, 6]]


def test_depth_in_metres_needs_its_unit(tmp_path, coco, small_street):
    metres, path = small_street.depth.metres(), tmp_path / "depth" / f"{small_street.name}.png"
    Image.fromarray(pack(metres)).save(path)
    assert np.array_equal(load(tmp_path).depth.channels(), pack(metres))
    Image.fromarray(np.rint(metres * 50).astype(np.uint16)).save(path)
    with pytest.raises(InputError, match=r"png: uint16 depth has no known unit"):
        load(tmp_path)
    Image.fromarray(np.minimum(metres * 1000, 65535).astype(np.uint16)).save(path)
    with pytest.raises(InputError, match=r"png: its whole numbers cannot be metres"):
        load(tmp_path, depth_encoding="metres")
    Image.fromarray(np.rint(metres * 50).astype(np.uint16)).save(path)
    scaled = load(tmp_path, depth_encoding="metres", depth_scale=0.02)
    assert np.array_equal(scaled.as_input(), small_street.as_input())
    path.unlink()
    np.save(path.with_suffix(".npy"), metres)
    assert np.array_equal(
        load(tmp_path, depth_encoding="metres").as_input(), small_street.as_input()
    )


def test_plain_folders_skip_stray_files(tmp_path, small_street):
    Image.fromarray(small_street.rgb).convert("RGBA").save(tmp_path / "b é.1.PNG")
    Image.fromarray(small_street.rgb[..., 0]).save(tmp_path / "a.png")
    for stray in ("._a.png", "notes.txt"):
        (tmp_path / stray).write_text("")
    grey, rgba = FrameFolder(tmp_path)
    assert (grey.name, rgba.name, grey.depth) == ("a", "b é.1", None)
    assert np.array_equal(rgba.rgb, small_street.rgb)
    assert np.array_equal(grey.rgb, small_street.rgb[..., [0, 0, 0]])


def test_users_supply_placements(tmp_path, coco, small_street):
    mask = np.ones((300, 400), np.uint8)
    mask[:, :20] = 0
    Image.fromarray(mask).save(tmp_path / "mask.png")
    placement = {"gs_coords": square(10, 10, 30).tolist(), "mask": "mask.png"}
    (tmp_path / "placements.json").write_text(json.dumps({small_street.name: placement}))
    assert load(tmp_path).site.footprint().sum() == 30 * 20
    (tmp_path / "placements.json").write_text(json.dumps({"other": placement}))
    with pytest.raises(InputError, match="no frame is named 'other'"):
        load(tmp_path)


def only(folder):
    return next(folder.iterdir())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d, c: only(d / "rgb").unlink(), r"rgb/\S+png: no such file"),
        (lambda d, c: only(d / "depth").unlink(), r"depth/\S+: no depth file"),
        (lambda d, c: only(d / "rgb").write_text("text"), r"rgb/\S+png: not a readable image"),
        (
            lambda d, c: only(d / "rgb").write_bytes(only(d / "rgb").read_bytes()[:5000]),
            r"rgb/\S+png: not a readable image",
        ),
        (
            lambda d, c: Image.new("L", (40, 30)).save(only(d / "depth")),
            r"depth/\S+png: depth is 40x30, but its RGB is 400x300",
        ),
        (lambda d, c: c["images"][0].update(width=800), "400x300, but .*annotations.json says 800"),
        (lambda d, c: c["images"][0].update(file_name="../x.png"), "lies outside the folder"),
        (lambda d, c: c["annotations"][0].update(image_id=9), "no image has id 9"),
        (lambda d, c: c["annotations"][0].update(bbox=[1, 2]), r"annotations\.0\.bbox"),
        (lambda d, c: c.pop("categories"), "annotations.json: .*missing .*`categories`"),
    ],
)
def test_faults_name_the_file_and_cause(tmp_path, coco, damage, message):
    damage(tmp_path, coco)
    with pytest.raises(InputError, match=rf"^[^\n]*{message}[^\n]*$"):
        load(tmp_path, coco)


def test_two_files_cannot_share_a_name(tmp_path):
    for name in ("a.png", "a.jpg"):
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    with pytest.raises(InputError, match="would both be frame 'a'"):
        FrameFolder(tmp_path)
