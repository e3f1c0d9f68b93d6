import numpy as np
import pytest
from armory.metrics import task as armory
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from armory_clamp.classes import ANY_CLASS, CARLA
from armory_clamp.constraints import Constraint
from armory_clamp.defenses import DistributionClamp, View
from armory_clamp.defenses.view import to_tensor
from armory_clamp.evaluation.pixels import count_changes
from armory_clamp.frame import Objects
from armory_clamp.metrics import summarise
from tests.helpers import score_frame

BOX = [10, 10, 50, 50]


def detections(boxes, labels, scores):
    return vars(Objects.of(boxes, labels)) | {"scores": np.array(scores, float)}


def random_frames(seed, crowds=False):
    rng = np.random.default_rng(seed)
    frames = []
    for _ in range(4):
        corners = rng.uniform(10, 120, (rng.integers(1, 8), 2))
        boxes = np.hstack([corners, corners + rng.uniform(25, 60, corners.shape)])
        objects = Objects.of(boxes, rng.integers(1, 4, len(boxes)))
        copied = rng.integers(len(boxes), size=rng.integers(1, 14))
        labels = np.where(rng.random(len(copied)) < 0.8, objects.labels[copied], 2)
        moved = boxes[copied] + rng.uniform(-10, 10, (len(copied), 4))
        crowd = Objects.of([0, 0, 100, 100], [2]) if crowds else Objects()
        frames.append((objects, detections(moved, labels, rng.random(len(copied))), crowd))
    return frames


def coco_of(rows, frames):
    coco = COCO()
    coco.dataset = {
        "images": [{"id": index} for index in range(frames)],
        "categories": [{"id": label} for label in CARLA],
        "annotations": [
            {"id": number, "image_id": image, "category_id": int(label), "area": 1} | extra
            | {"bbox": [*box[:2].tolist(), *(box[2:] - box[:2]).tolist()]}
            for number, (image, box, label, extra) in enumerate(rows, start=1)
        ],
    }  # fmt: skip
    coco.createIndex()
    return coco


def coco_evaluation(frames):
    truth, found = [], []
    for image, (objects, detected, crowd) in enumerate(frames):
        for flag, group in enumerate((objects, crowd)):
            truth += [
                (image, *row, {"iscrowd": flag}) for row in zip(*vars(group).values(), strict=True)
            ]
        found += [(image, b, k, {"score": s}) for b, k, s in zip(*detected.values(), strict=True)]
    return COCOeval(coco_of(truth, len(frames)), coco_of(found, len(frames)), "bbox")


@settings(max_examples=15)
@given(st.integers(0, 2**32), st.booleans())
def test_cocos_own_figures_match_pycocotools(seed, crowds):
    frames, rng = random_frames(seed, crowds), np.random.default_rng(seed)
    objects, found, crowd = frames[0]
    # Over 100 boxes of one class, most of them false, so that COCO's limit cuts true ones off.
    false = detections([[200, 200, 210, 210]] * 150, [2] * 150, rng.random(150))
    frames[0] = objects, {key: np.concatenate([found[key], false[key]]) for key in found}, crowd
    coco = coco_evaluation(frames)
    coco.evaluate()
    coco.accumulate()
    coco.summarize()
    ours = summarise([score_frame(*frame, coco=True) for frame in frames])
    assert (ours.coco_ap, ours.coco_ap50) == pytest.approx(coco.stats[:2], abs=1e-9)


def test_an_ignored_region_excuses_every_class_and_any_number_of_classes_count():
    classes = {7: "stop sign", 80: "toothbrush"}
    objects = Objects.of([BOX, BOX], [7, 80])
    found = detections([[60, 60, 70, 70], BOX], [7, 7], [0.9, 0.8])
    assert summarise([score_frame(objects, found)], classes).ap_per_class == {
        "stop sign": 0.5,
        "toothbrush": 0,
    }
    ignored = Objects.of([55, 55, 99, 99], [ANY_CLASS])
    excused = summarise([score_frame(objects, found, ignored)], classes)
    assert (excused.ap_per_class["stop sign"], excused.hallucinations_per_image) == (1, 0)


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.booleans())
def test_ap_matches_pycocotools(seed, crowds):
    frames = random_frames(seed, crowds)
    coco = coco_evaluation(frames)
    coco.params.iouThrs, coco.params.areaRng, coco.params.maxDets = [0.5], [[0, 9]], [100]
    coco.params.recThrs = (np.arange(20000) + 0.5) / 20000  # fine enough to be the whole area
    coco.evaluate()
    coco.accumulate()
    areas = coco.eval["precision"][0, :, :, 0, 0].mean(axis=0)
    expected = {name: area for name, area in zip(CARLA.values(), areas, strict=True) if area >= 0}
    ours = summarise([score_frame(*frame) for frame in frames])
    assert ours.ap_per_class == pytest.approx(expected, abs=1e-4)
    assert ours.map == pytest.approx(np.mean(list(expected.values())), abs=1e-4)


@settings(max_examples=40)
@given(st.integers(0, 2**32))
def test_rates_match_armorys(seed):
    frames = random_frames(seed)
    scores = [score_frame(*frame) for frame in frames]
    ours, pairs = summarise(scores), ([vars(f[0]) for f in frames], [f[1] for f in frames])
    for name in ("true_positive_rate", "misclassification_rate", "hallucinations_per_image"):
        theirs = getattr(armory, f"carla_od_{name}")(*pairs)
        assert getattr(ours, name) == pytest.approx(np.mean(theirs))
    counted_twice = np.mean([(score.found & score.misclassified).mean() for score in scores])
    theirs = np.mean(armory.carla_od_disappearance_rate(*pairs))
    assert ours.disappearance_rate == pytest.approx(theirs + counted_twice)


def test_ap_is_armorys_where_eleven_points_and_two_decimals_are_exact():
    objects = Objects.of([BOX], [1])
    found = detections([[60, 60, 90, 90], BOX], [1, 1], [0.9, 0.8])
    assert summarise([score_frame(objects, found)]).map == 0.5
    assert armory.carla_od_AP_per_class([vars(objects)], [found])["mean"] == 0.5


def test_armorys_faults_are_absent():
    objects, found = (
        Objects.of([BOX, [0, 0, 9, 9]], [1, 4]),
        detections([BOX, BOX], [1, 2], [0.9, 0.8]),
    )
    assert armory.carla_od_disappearance_rate([vars(objects)], [found]) == [-1]
    assert armory.carla_od_AP_per_class([vars(objects)], [found])["mean"] == 0.5
    empty = score_frame(Objects(), detections([BOX], [3], [0.7]))
    ours = summarise([score_frame(objects.relabelled({1: 1}), found), empty])
    assert (ours.map, ours.disappearance_rate, ours.true_positive_rate) == (1, 0, 1)
    assert ours.hallucinations_per_image == 0.5
    assert (summarise([empty]).map, summarise([empty]).true_positive_rate) == (None, None)


def test_no_detections_score_zero():
    ours = summarise([score_frame(Objects.of([BOX], [1]), detections([], [], []))])
    assert (ours.map, ours.disappearance_rate, ours.hallucinations_per_image) == (0, 1, 0)


def test_equal_scores_do_not_depend_on_the_order_of_frames():
    objects = Objects.of([BOX], [1])
    frames = [score_frame(objects, detections([b], [1], [1.0])) for b in (BOX, [60, 60, 90, 90])]
    assert summarise(frames).map == summarise(frames[::-1]).map == 0.25


class Outside(Constraint):
    low: int
    high: int

    def flag(self, rgb, depth):
        return (rgb[..., 0] < self.low) | (rgb[..., 0] > self.high)


class AlsoOutside(Outside):
    pass


def test_pixels_are_counted_by_constraint_and_place():
    rgb = np.uint8([[[0, 0, 0], [250] * 3], [[245] * 3, [9] * 3]])
    kinds = [
        {"kind": f"{__name__}.Outside", "low": 1, "high": 249},
        {"kind": f"{__name__}.AlsoOutside", "low": 0, "high": 240},
    ]
    masks = DistributionClamp(constraints=kinds).changes(View(to_tensor(rgb)))
    counts = count_changes(masks, np.array([[True, True], [False, False]]))
    places = {
        kind.rpartition(".")[2]: (c.inside_patch, c.outside_patch) for kind, c in counts.items()
    }
    assert places == {"Outside": (1, 0), "AlsoOutside": (0, 1), "all": (1, 1)}
