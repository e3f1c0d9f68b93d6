from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from armory_clamp._support.errors import InputError
from armory_clamp.classes import CARLA
from armory_clamp.constraints import Boxes, Fusion, Surface, Texture
from armory_clamp.constraints.calibration.calibrate import calibrate
from armory_clamp.constraints.calibration.choosing_say import Sighting, choose_say
from armory_clamp.constraints.calibration.suitability import profile_warnings, suitability_warnings
from armory_clamp.constraints.profile import Profile
from armory_clamp.datasets.selection import fitting_sources
from armory_clamp.defenses import DistributionClamp, View, defend
from armory_clamp.defenses.adapt import as_defended
from armory_clamp.depth import Depth
from armory_clamp.frame import Detections, Frame, Objects, mean_in_boxes
from armory_clamp.models.depth.detector import DepthDetector
from benchmarks.armory_frames import FRAMES, armory_frame
from tests.helpers import pack, with_noise, write_coco

HERE, THERE, NEARBY = [0, 0, 20, 40], [100, 0, 120, 40], [2, 2, 22, 42]


def detections(boxes, labels, scores, classes=CARLA):
    return Detections.of({"boxes": boxes, "labels": labels, "scores": scores}, classes)


def sure_of(frame, score=0.9):
    objects = frame.objects
    return detections(objects.boxes, objects.labels, [score] * len(objects.labels), frame.classes)


@pytest.fixture
def proposed():
    return detections([HERE], [1], [expit(1)])


def test_where_depth_leads_rgb_moves_a_score_and_its_own_boxes_come_last(proposed):
    fused = Fusion(say=2).fuse_with(
        detections([THERE, NEARBY], [1, 1], [1, 0.75]), proposed, "street"
    )
    assert fused.boxes.tolist() == [HERE, THERE]
    assert fused.scores == pytest.approx(expit([1 + 2 * 0.25, -4 + 2 * 0.5]))


def test_where_rgb_leads_its_boxes_stay_confident_and_supported_ones_come_first(proposed):
    found = detections([THERE, NEARBY, [200, 0, 220, 40]], [1] * 3, [0.99, 0.9, 0.51])
    fused = Fusion(say=16).fuse_with(found, proposed, "street")
    assert fused.boxes.tolist() == found.boxes[[1, 0, 2]].tolist()
    assert (fused.scores > 0.5).all()


def test_without_a_say_it_is_the_depth_model_alone(proposed):
    fused = Fusion(say=0).fuse_with(detections([THERE, HERE], [1, 1], [1, 1]), proposed, "street")
    assert (fused.boxes.tolist(), fused.scores) == ([HERE], pytest.approx(proposed.scores))


def test_classes_go_by_name_and_a_vehicle_is_reported_once():
    coco = {0: "dog", 1: "truck", 2: "bus", 3: "car"}
    vehicle, fusion = detections([HERE], [2], [0.9]), Fusion(say={"vehicle": 1})
    fused = fusion.fuse_with(detections([THERE] * 2, [0, 1], [0.7, 0.8], coco), vehicle, "street")
    assert sorted(fused.names[fused.scores > 0.5]) == ["car", "dog", "truck"] == sorted(fused.names)
    assert fused.scores[fused.names == "dog"] == pytest.approx([0.7])
    assert list(fusion.certificate(coco, vehicle, "street").ceilings) == [3]


def test_in_a_view_that_it_was_not_fitted_on_rgb_leads(proposed):
    fusion, found = Fusion(say=1, views=("street",)), detections([THERE], [1], [0.9])
    fused = fusion.fuse_with(found, proposed, "overhead")
    assert fused.scores[fused.boxes[:, 0] == 100] > 0.5
    assert not fusion.certificate(CARLA, proposed, "overhead").ceilings


def sightings(depth_finds, objects=4, frames=6, rgb=0.9):
    """Frames of pedestrians that RGB finds all of, and depth some."""
    boxes = [[40 * at, 0, 40 * at + 20, 40] for at in range(objects)]
    found = detections(boxes, [1] * objects, [rgb] * objects)
    false = detections(
        [[0, 90, 20, 130]] * (objects - depth_finds),
        [1] * (objects - depth_finds),
        [0.8] * (objects - depth_finds),
    )
    proposed = Detections.joined([found[:depth_finds], false])
    return [
        Sighting(Objects.of(boxes, [1] * objects), Objects(), proposed, "street", found)
    ] * frames


@pytest.mark.parametrize(
    ("seen", "budget", "say"),
    [
        (sightings(4, frames=15), 0.01, 0.5),
        (sightings(4), 0.01, 8),  # a tie on so few objects may be luck
        (sightings(4), None, 0.5),
        (sightings(2), 0.01, 8),  # only then do RGB's boxes pass depth's false ones
        (sightings(2), 0.5, 0.5),
        (sightings(2), None, 16),
        (sightings(4, frames=2), 0.01, 16),  # too few to tell
    ],
)
def test_calibration_gives_rgb_the_least_say_that_keeps_the_budget(seen, budget, say):
    if budget is None:  # so there is no detector
        seen = [replace(each, found=each.found[:0]) for each in seen]
    chosen = choose_say(seen, {1: "person", 2: "dog"}, Fusion(), budget)
    assert chosen.say == {"person": say, "dog": None}


def test_the_default_is_a_fusion_that_falls_back_on_pixels(default_profile, street, tmp_path):
    assert [each.kind for each in default_profile.constraints] == ["fusion"]
    assert default_profile.fusion.say == dict.fromkeys(CARLA.values(), 0.5)
    assert not profile_warnings(default_profile)
    default_profile.save(tmp_path / "profile.json")
    assert Profile.load(tmp_path / "profile.json") == default_profile

    clamp, noisy = DistributionClamp(default_profile), with_noise(street.levels(), 480, 300, 100)
    view = View.of_frame(street.with_levels(noisy))
    assert clamp.pixels(view) is view.rgb
    assert clamp(noisy[None])[0][0, 490:570, 310:390, :3].std() < 30  # as an ART preprocessor
    assert clamp.pixels(view.without_depth())[0, :, 490:570, 310:390].std() < 0.1


def test_it_says_what_is_unprotected(streets):
    unlabelled = [replace(frame, objects=Objects()) for frame in streets]
    warning, _ = profile_warnings(calibrate(fitting_sources(unlabelled)))
    assert "nothing is certified" in warning
    renamed = [replace(frame, classes={1: "dog", 2: "person", 3: "cat"}) for frame in streets]
    led, unknown = profile_warnings(calibrate(fitting_sources(renamed)))
    assert led.startswith("RGB leads for person:")  # these are cars
    assert "does not know dog, cat" in unknown


def test_the_command_fits_it_to_a_detector(run, tmp_path, streets, capsys):
    write_coco(tmp_path / "data", streets)
    assert not run("calibrate data -o p.json --detector compact --clean-cost 1")
    assert "fusion (RGB's say: pedestrian 0.5, vehicle 0.5" in capsys.readouterr().out
    assert "only to the preset" in run("calibrate data -o p.json --detector compact --preset paper")
    assert "not a readable weights file" in run("calibrate data -o q.json --depth-model p.json")


@pytest.mark.thorough
def test_a_detector_is_not_judged_by_the_frames_that_it_was_trained_on(real_data, detector):
    sources = fitting_sources(real_data / "carla-rgbd/calibration")
    bundled = as_defended(detector)
    assert set(calibrate(sources, detector=bundled).fusion.say.values()) == {0.5}
    bundled.trained_on = ""
    assert max(calibrate(sources, detector=bundled).fusion.say.values()) > 1


def test_defend_finds_objects_in_a_black_frame(detector, default_profile, street):
    x = replace(street, rgb=np.zeros_like(street.rgb)).as_input()[None]
    found = Detections.of(defend(detector, default_profile).predict(x)[0], CARLA)
    assert (found[found.scores > 0.5].overlaps(street.objects) > 0.5).any(axis=0).mean() > 0.7


def test_depth_is_read_once_for_a_frame(default_profile, street, monkeypatch):
    calls, real = [], DepthDetector.detect_in
    monkeypatch.setattr(DepthDetector, "detect_in", lambda *given: calls.append(1) or real(*given))
    depth = replace(street.depth)
    for _ in range(3):
        default_profile.fusion.fuse(sure_of(street), depth)
    assert len(calls) == 1


def test_missing_weights_are_named(street, tmp_path):
    with pytest.raises(InputError, match="gone"):
        Fusion(weights=tmp_path / "gone.safetensors").fuse(sure_of(street), street.depth)


@pytest.fixture
def overhead():
    """From 40 m up: a pedestrian, a car and a bus, of which the first is under two levels high."""
    metres, boxes = (
        np.full((600, 800), 40.0),
        [[99, 99, 111, 111], [300, 200, 340, 290], [500, 100, 555, 320]],
    )
    for (left, top, right, bottom), height in zip(boxes, (1.2, 1.4, 3), strict=True):
        metres[top:bottom, left:right] -= height
    rgb = np.random.default_rng(0).integers(100, 120, (600, 800, 3), np.uint8)
    return Frame("above", rgb, Depth(pack(metres), "packed"), Objects.of(boxes, [1, 2, 2]))


def test_from_overhead_the_ground_is_smoothed_but_no_object(overhead, default_profile):
    mask = Surface().flag(overhead.rgb, overhead.depth)
    assert mask.mean() > 0.85
    assert not mean_in_boxes(mask.view(np.uint8), overhead.objects.boxes.astype(int)).any()
    assert Boxes().keeps(overhead.objects.boxes, ["a"] * 3, overhead.depth).all()
    assert any(
        "overhead views" in each for each in suitability_warnings(default_profile, [overhead])
    )


def test_texture_spares_what_stands_before_a_patch():
    rgb, metres = (
        with_noise(np.full((300, 400, 3), 90, np.uint8), 100, 100, 120),
        np.full((300, 400), 25.0),
    )
    rgb[130:200, 150:155], metres[130:200, 150:155] = 20, 23
    depth = Depth.of(metres, "metres")
    assert Texture(spares_objects=False).flag(rgb, depth)[135:195, 150:155].all()
    mask = Texture().flag(rgb, depth)
    assert not mask[135:195, 150:155].any()
    assert mask[105:215, 160:215].all()


@pytest.mark.parametrize("name", FRAMES)
@pytest.mark.parametrize("labelled", [False, True])
def test_no_object_in_armorys_frames_is_erased_or_dropped(real_data, name, labelled):
    frame = armory_frame(real_data, name)
    fitting = armory_frame(real_data, name.split("_")[0] + "_train")
    fitting = fitting if labelled else replace(fitting, objects=Objects())
    clamp = DistributionClamp(calibrate(fitting_sources([fitting])))
    for defense in (clamp, clamp.fallback()):
        view = View.of_frame(frame)
        changed = defense.changes(view)["all"].view(np.uint8)
        boxes = frame.objects.boxes
        middles = np.rint(boxes + (np.roll(boxes, 2, axis=1) - boxes) / 3).astype(int)
        assert mean_in_boxes(changed, middles).max() <= 0.5
        kept = defense.boxes(sure_of(frame), view)
        assert (kept[kept.scores > 0.5].overlaps(frame.objects).max(axis=0) > 0.99).all()
