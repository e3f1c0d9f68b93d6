import pytest

from armory_clamp._support.errors import InputError
from armory_clamp.classes import (
    ANY_CLASS,
    CARLA,
    check_class_map,
    find_label,
    number_categories,
    pooled_classes,
    renamed,
    scored_classes,
    translation,
)

COCO = {0: "person", 1: "bicycle", 2: "car", 5: "bus", 9: "traffic light", 11: "stop sign"}
KITTI = {1: "Pedestrian", 2: "Car", 3: "Van", 4: "Cyclist"}


@pytest.mark.parametrize(
    ("name", "in_coco", "in_carla"),
    [
        ("People", 0, 1),
        ("Traffic-Lights", 9, 3),
        ("buses", 5, 2),
        ("bike", 1, 2),
        ("Van", None, 2),
        ("vehicle", None, 2),
        ("Stop_Sign", 11, None),
    ],
)
def test_names_match_whatever_their_spelling(name, in_coco, in_carla):
    assert (find_label(name, COCO), find_label(name, CARLA)) == (in_coco, in_carla)


def test_categories_are_numbered_after_the_class_map():
    names = ["Car", "DontCare", "Van", "Misc", "Tram", "sign"]
    classes, labels = number_categories(names, {"vans": "car", "misc": None, "Tram": "ignore"})
    assert classes == {1: "Car", 2: "sign"}
    assert list(labels.values()) == [1, ANY_CLASS, 1, None, ANY_CLASS, 2]
    assert number_categories(["DontCare"], {"DontCare": "blur"})[0] == {1: "blur"}


def test_carlas_classes_keep_carlas_labels():
    assert number_categories(["Vehicles", "walker"], {}) == (CARLA, {"Vehicles": 2, "walker": 1})
    assert number_categories(["__background__", "vehicle", "person"], {})[0] == CARLA
    assert number_categories(["vehicle", "dog"], {})[0] == {1: "vehicle", 2: "dog"}


@pytest.mark.parametrize(
    ("data", "detector", "scored"),
    [
        (KITTI, COCO, {1: "Pedestrian", 2: "Car"}),
        (KITTI, CARLA, CARLA),
        (CARLA, COCO, CARLA),
        (KITTI, {0: "vehicle", 1: "dog"}, {2: "vehicle"}),
        ({1: "cone"}, COCO, {}),
    ],
)
def test_a_detector_is_scored_on_what_it_can_report(data, detector, scored):
    assert scored_classes(data, detector) == scored


def test_the_most_typical_vehicle_comes_first():
    found = translation(COCO, CARLA)
    assert [label for label in found if found[label] == 2] == [2, 5, 1]


def test_renaming_and_pooling():
    assert renamed(KITTI, {"van": "Car", "cyclist": "ignore", "Pedestrian": None}) == {
        2: "Car",
        3: "Car",
    }
    assert pooled_classes([{1: "car"}, {1: "dog", 2: "Car"}]) == {1: "car", 2: "dog"}
    assert pooled_classes([KITTI, CARLA]) == CARLA


def test_a_misspelt_entry_is_refused():
    check_class_map(KITTI.values(), {"vans": None}, "KITTI")
    with pytest.raises(InputError, match="KITTI has no category 'vna'"):
        check_class_map(KITTI.values(), {"vna": None}, "KITTI")
