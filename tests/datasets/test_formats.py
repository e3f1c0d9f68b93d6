"""Each label format, in the layouts that tools export."""

import json
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from armory_clamp._support.errors import InputError
from armory_clamp.classes import ANY_CLASS
from armory_clamp.datasets import FrameFolder
from armory_clamp.datasets.selection import fitting_settings, load_data, open_for_fitting
from armory_clamp.frame import Objects
from tests.datasets.writers import (
    FORMATS,
    coco_of,
    kitti_text,
    named_boxes,
    voc_text,
    write,
    write_labels,
    write_pictures,
    yolo_text,
)

NAMES = "[pedestrian, vehicle, traffic_light]"


def boxes_of(frames):
    return [named_boxes(frames[index]) for index in range(len(frames))]


def test_four_formats_give_the_same_frames(tmp_path, streets):
    frames = [*streets[:2], replace(streets[2], objects=Objects())]
    read = {}
    for name, save in FORMATS.items():
        save(tmp_path / name, frames)
        read[name] = load_data(tmp_path / name)
        assert read[name].classes == frames[0].classes
        for found, saved, first in zip(read[name], frames, read["coco"], strict=True):
            assert (found.name, found.scene) == (saved.name, saved.name)
            assert np.array_equal(found.levels(), saved.levels())
            assert np.array_equal(found.objects.boxes, saved.objects.boxes)
            assert np.array_equal(found.objects.labels, saved.objects.labels)
            assert np.array_equal(found.site.footprint(), first.site.footprint())


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_labels_as_windows_saves_them(tmp_path, streets, name, encoding):
    FORMATS[name](tmp_path, streets[:1])
    for file in list(tmp_path.rglob("*.*")):
        if file.suffix != ".png":
            text = file.read_text() + "\n \n"
            text = text.replace(" ", "\t") if file.suffix == ".txt" else text
            file.write_text(text, encoding, newline="\r\n")
        file.rename(file.with_suffix(file.suffix.upper()))
    assert boxes_of(load_data(tmp_path)) == boxes_of(streets[:1])


def roboflow_coco(root, split, frames):
    folder = root / split.replace("val", "valid")
    coco = coco_of(frames)
    for category in coco["categories"]:
        category["supercategory"] = "streets"
    coco["categories"].insert(0, {"id": 0, "name": "streets", "supercategory": "none"})
    write_pictures(frames, folder)
    write(folder / "_annotations.coco.json", json.dumps(coco))


def official_coco(root, split, frames):
    write_pictures(frames, root / f"{split}2017")
    write(root / f"annotations/instances_{split}2017.json", json.dumps(coco_of(frames)))
    write(root / f"annotations/captions_{split}2017.json", '{"images": [], "annotations": []}')


def cvat_coco(root, split, frames):
    subset = {"train": "Train", "val": "Validation"}[split]
    write_pictures(frames, root / "images" / subset)
    write(root / f"annotations/instances_{subset}.json", json.dumps(coco_of(frames)))


def fiftyone_coco(root, split, frames):
    write_pictures(frames, root / split / "data")
    write(root / split / "labels.json", json.dumps(coco_of(frames)))


def label_studio_coco(root, split, frames):
    write_pictures(frames, root / split / "images")
    write(root / split / "result.json", json.dumps(coco_of(frames, "/data/upload/1/")))


def roboflow_yolo(root, split, frames):
    folder = root / split.replace("val", "valid")
    write_pictures(frames, folder / "images")
    write_labels(frames, folder / "labels", lambda frame: yolo_text(frame, as_polygons=True))
    splits = "train: ../train/images\nval: ../valid/images\ntest: ../test/images"
    write(root / "data.yaml", f"{splits}\nnc: 3\nnames: {NAMES}")


def moved_yolo(root, split, frames):
    write_pictures(frames, root / "images" / split)
    write_labels(frames, root / "labels" / split, yolo_text)
    splits = "train: [images/train]\nval: C:\\sets\\mine\\images\\val\ntest:"
    write(root / "mine.yml", f"path: ../datasets/mine\n{splits}\nnames: {NAMES}\ndownload: exit()")


def listed_yolo(root, split, frames):
    moved_yolo(root, split, frames)
    write(root / f"{split}.txt", "".join(f"data/images/{split}/{f.name}.png\n" for f in frames))
    write(root / "mine.yml", f"Train: train.txt\nValidation: val.txt\nnames: {NAMES}")


def label_studio_yolo(root, split, frames):
    moved_yolo(root, split, frames)
    (root / "mine.yml").unlink()
    write(root / "classes.txt", "pedestrian\nvehicle\ntraffic_light\n")
    write(root / "notes.json", '{"categories": [{"id": 0, "name": "pedestrian"}]}')


def labelimg_yolo(root, split, frames):
    write_pictures(frames, root / split)
    write_labels(frames, root / split, yolo_text)
    write(root / split / "classes.txt", "pedestrian\nvehicle\ntraffic_light\n")


def fiftyone_yolo(root, split, frames):
    write_pictures(frames, root / split / "data")
    write_labels(frames, root / split / "data", yolo_text)
    write(root / split / "obj.names", "pedestrian\nvehicle\ntraffic_light\n")


def darknet_yolo(root, split, frames):
    write_pictures(frames, root / f"obj_{split}_data")
    write_labels(frames, root / f"obj_{split}_data", yolo_text)
    write(root / "obj.names", "pedestrian\nvehicle\ntraffic_light\n")


def devkit_voc(root, split, frames):
    FORMATS["voc"](root / "VOC2012", frames)
    write(root / f"VOC2012/ImageSets/Main/{split}.txt", "\n".join(f.name for f in frames))
    write(root / f"VOC2012/ImageSets/Main/car_{split}.txt", "a -1\n")


def roboflow_voc(root, split, frames):
    write_pictures(frames, root / split)
    write_labels(frames, root / split, voc_text, ".xml")


def mirrored_voc(root, split, frames):
    write_pictures(frames, root / "images" / split)
    write_labels(frames, root / "annotations" / split, voc_text, ".xml")


def official_kitti(root, split, frames):
    FORMATS["kitti"](root / "training", frames)
    write_pictures(frames, root / "testing/image_2")
    write(root / f"ImageSets/{split}.txt", "\n".join(frame.name for frame in frames))


def fiftyone_kitti(root, split, frames):
    write_pictures(frames, root / split / "data")
    write_labels(frames, root / split / "labels", lambda f: kitti_text(f).replace("_", " "))


@pytest.mark.parametrize(
    "export",
    [
        *(roboflow_coco, official_coco, cvat_coco, fiftyone_coco, label_studio_coco),
        *(roboflow_yolo, moved_yolo, listed_yolo, label_studio_yolo, labelimg_yolo, darknet_yolo),
        fiftyone_yolo,
        *(devkit_voc, roboflow_voc, mirrored_voc, official_kitti, fiftyone_kitti),
    ],
)
def test_an_export_scores_its_validation_split_and_fits_on_its_train_split(
    tmp_path, streets, export, caplog
):
    export(tmp_path, "train", streets[:2])
    export(tmp_path, "val", streets[2:4])
    scored, fitting = load_data(tmp_path).for_fitting()
    assert scored.classes == streets[0].classes
    assert boxes_of(scored) == boxes_of(streets[2:4])
    for train in (fitting, load_data(tmp_path, split="train"), open_for_fitting(tmp_path)):
        assert boxes_of(train) == boxes_of(streets[:2])
    assert fitting_settings(tmp_path) == {}
    assert fitting_settings(tmp_path, {"subset": "train"}) == {"hold_out_every": 4}
    assert not [r for r in caplog.records if r.levelname == "WARNING" and "site" not in r.message]


def test_one_split_of_a_yolo_export_takes_its_names_from_above(tmp_path, streets):
    roboflow_yolo(tmp_path, "val", streets[:1])
    assert boxes_of(load_data(tmp_path / "valid")) == boxes_of(streets[:1])


def test_a_split_that_was_not_exported_is_left_out_with_a_warning(tmp_path, streets, caplog):
    roboflow_yolo(tmp_path, "train", streets[:2])
    assert list(map(len, load_data(tmp_path).for_fitting())) == [1, 1]
    assert "leaving out val" in caplog.text
    shutil.rmtree(tmp_path / "train")
    with pytest.raises(InputError, match=r"data\.yaml: none of its splits"):
        load_data(tmp_path)


def test_one_folder_as_both_train_and_val_is_divided(tmp_path, streets):
    FORMATS["yolo"](tmp_path, streets)
    write(tmp_path / "data.yaml", f"train: images/val\nval: images/val\nnames: {NAMES}")
    scored, fitting = load_data(tmp_path / "data.yaml").for_fitting()
    assert ([frame.name for frame in scored], fitting.names()) == (list("acde"), ["b"])


def test_several_sets_of_labels_need_a_choice(tmp_path, streets):
    write_pictures(streets[:2], tmp_path / "images")
    for name, frame in zip(("monday", "friday"), streets, strict=False):
        write(tmp_path / f"{name}.json", json.dumps(coco_of([frame])))
    with pytest.raises(InputError, match="choose from friday, monday with `--subset"):
        load_data(tmp_path)
    assert [frame.name for frame in load_data(tmp_path, subset="friday")] == ["b"]
    write_labels(streets[:2], tmp_path / "labels", yolo_text)
    assert len(load_data(tmp_path, label_format="yolo")) == 2


def test_yolo_labels_without_names_open_by_number(tmp_path, streets, caplog):
    write_pictures(streets[:2], tmp_path / "rgb")
    write(tmp_path / "labels/a.txt", "7 0.5 0.5 0.25 0.5\n")
    data = load_data(tmp_path, class_map={"7": "truck"})
    assert boxes_of(data) == [[("truck", [120, 60, 200, 180])], []]
    assert "--class-map 0=person" in caplog.text


def test_yolo_keypoints_are_no_polygon_and_no_name_is_a_boolean(tmp_path, streets):
    FORMATS["yolo"](tmp_path, streets[:1])
    write(tmp_path / "data.yaml", "val: images/val\nkpt_shape: [2, 2]\nnames: [no, 30]")
    write(tmp_path / "labels/val/a.txt", "0 0.5 0.5 0.25 0.5 0 0 0.5 0.5\n")
    assert load_data(tmp_path).classes == {1: "no", 2: "30"}
    assert boxes_of(load_data(tmp_path)) == [[("no", [120, 60, 200, 180])]]


def test_vocs_difficult_objects_parts_rotation_and_first_pixel(tmp_path, streets):
    frame = replace(
        streets[0], objects=Objects.of([10, 20, 50, 40], [2]), crowds=Objects.of([1, 2, 3, 4], [1])
    )
    FORMATS["voc"](tmp_path, [frame])
    found = load_data(tmp_path)[0]
    assert named_boxes(found, found.crowds) == [("pedestrian", [1, 2, 3, 4])]
    assert len(load_data(tmp_path, crowds="objects")[0].objects.labels) == 2
    hand = "<part><name>hand</name><bndbox><xmin>0</xmin></bndbox></part>"
    turn = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    challenge = "<source><database>The VOC2007 Database</database></source>"
    for before, added, box in [
        ("<name>", hand, [10, 20, 50, 40]),
        ("<name>", turn, [20, 10, 40, 50]),
        ("<size>", challenge, [9, 19, 50, 40]),
    ]:
        write(tmp_path / "Annotations/a.xml", voc_text(frame).replace(before, added + before))
        assert boxes_of(load_data(tmp_path)) == [[("vehicle", box)]]


@pytest.mark.parametrize("name", ["voc", "kitti"])
def test_a_picture_without_a_label_file_is_left_out(tmp_path, streets, name, caplog):
    FORMATS[name](tmp_path, streets[:2])
    next(tmp_path.glob("*/b.[tx][xm][tl]")).unlink()
    assert FrameFolder(tmp_path).names() == ["a"]
    assert "leaving out 1 pictures" in caplog.text


def test_kittis_dont_care_and_camera(tmp_path, streets):
    FORMATS["kitti"](tmp_path, [replace(streets[0], crowds=Objects.of([1, 2, 3, 4], [ANY_CLASS]))])
    write(tmp_path / "calib/a.txt", f"P0: {'9 ' * 12}\nP2: 7.215e+02 {'0 ' * 11}\n")
    found = load_data(tmp_path)[0]
    assert (found.crowds.labels.tolist(), found.depth.focal) == ([ANY_CLASS], 721.5)
    assert load_data(tmp_path, fov=90)[0].depth.focal == pytest.approx(160)


ENTITIES = '<!DOCTYPE a [<!ENTITY x "xx">]><annotation>&x;</annotation>'


@pytest.mark.parametrize(
    ("name", "file", "content", "message"),
    [
        ("yolo", "labels/val/a.txt", "\n0 0,5 0,5 0,1 0,1", "line 2: .*'0,5'; write decimals"),
        ("yolo", "labels/val/a.txt", "3 .5 .5 .1 .1", "line 1: there is no class 3 in .*yaml"),
        ("yolo", "labels/val/a.txt", "0 .5 .5 .1 .1 .9", "line 1: .* not 5 numbers"),
        ("yolo", "labels/val/a.txt", "0 .5 nan .1 .1", "line 1: expected a number"),
        ("yolo", "labels/val/a.txt", "0 50 50 10 10", "the box .*--box-units pixels"),
        ("yolo", "data.yaml", "names: [a, b", "not a readable YAML"),
        ("yolo", "data.yaml", "names: ['', b, c]", "the category '' needs a name"),
        ("yolo", "data.yaml", 'names: ["\\e[2J", b, c]', r"the category '\\x1b\[2J' needs"),
        ("yolo", "data.yaml", "names: cars", "names: expected a list"),
        ("voc", "Annotations/a.xml", "<annotation><object>", "not a readable XML"),
        ("voc", "Annotations/a.xml", ENTITIES, "not a readable XML"),
        ("voc", "Annotations/a.xml", "<annotations/>", "starts with <annotations>"),
        ("voc", "Annotations/a.xml", "<annotation><object/></annotation>", "object 1: expected"),
        ("kitti", "label_2/a.txt", "Car 1 2 3 4", "line 1: expected a type and 14 numbers"),
        ("kitti", "calib/a.txt", "P0: 1 2 3", "expected a line `P2:`"),
        ("coco", "annotations.json", '[{"image_id": 1}]', "not a readable COCO"),
        ("coco", "annotations.json", '{"images": [', "not a readable COCO"),
    ],
)
def test_faults_name_the_file_and_cause(tmp_path, streets, name, file, content, message):
    FORMATS[name](tmp_path, streets[:1])
    write(tmp_path / file, content)
    with pytest.raises(InputError, match=rf"^[^\n]*{file}: {message}[^\n]*$"):
        load_data(tmp_path)


def first_words(files):
    return Counter(line.split()[0] for file in files for line in file.read_text().splitlines())


@pytest.mark.parametrize("split", ["val", "train"])
def test_coco128_gives_the_objects_that_its_files_hold(real_data, split):
    root = real_data / "coco128"
    folder = load_data(root, split="dev" if split == "val" else split).source
    files = (root / f"labels/{split}2017/{name}.txt" for name in folder.names())
    held = first_words(filter(lambda file: file.exists(), files))
    read = Counter(str(label - 1) for frame in folder for label in frame.objects.labels)
    assert (len(folder), len(folder.classes), folder.classes[12]) == (128, 80, "stop sign")
    assert read == held


def test_kitti_gives_the_objects_that_its_files_hold(real_data):
    frames = list(load_data(real_data / "kitti").source)
    read = Counter(n for f in frames for o in (f.objects, f.crowds) for n, _ in named_boxes(f, o))
    assert read == first_words((real_data / "kitti/label_2").iterdir())
    # Its label puts the first frame's pedestrian 8.41 m ahead.
    assert frames[0].depth.metres()[200, 760] == pytest.approx(8.41, abs=0.5)
    assert frames[0].depth.focal == 707.0493
    sparse = load_data(real_data / "kitti", depth_folder="depth_lidar").source[0].depth
    assert 0.01 < sparse.measured().mean() < 0.2
