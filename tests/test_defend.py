"""Other people's defenses, on any detector, in a study and as an ART estimator."""

import copy
import pickle

import numpy as np
import pytest
import torch
from art.defences.preprocessor import CutoutPyTorch
from art.estimators.object_detection import PyTorchFasterRCNN

from armory_clamp import Defense, Detector, load_detector
from armory_clamp._support.files import decoded
from armory_clamp.baselines import RandomResizeAndPad
from armory_clamp.defenses import BoxTransform, DistributionClamp, View, defend
from armory_clamp.defenses.defended import Defended
from armory_clamp.frame import box_iou
from tests.helpers import defined, quick_audit, with_defenses


class NoVehicles(Defense):
    def boxes(self, found, view):
        return found[found.names != "vehicle"]


def confident(estimator, frame):
    (found,) = estimator.predict(frame.as_input()[None])
    return {key: values[found["scores"] > 0.7] for key, values in found.items()}


def test_box_sizes_are_checked_by_name_in_any_order_of_classes(detector, surface_profile, street):
    model = copy.deepcopy(detector.model)
    heads = model.roi_heads.box_predictor
    for layer in (heads.cls_score, heads.bbox_pred):
        for weights in (layer.weight, layer.bias):
            weights.data = weights.data.unflatten(0, (4, -1))[[0, 2, 1, 3]].flatten(0, 1)
    del model.classes
    swapped = PyTorchFasterRCNN(model, clip_values=(0, 1), channels_first=False, device_type="cpu")
    usual = confident(defend(detector, surface_profile), street)

    def cars(*names):
        defended = defend(swapped, surface_profile, classes=["background", *names, "traffic light"])
        return np.count_nonzero(confident(defended, street)["labels"] == 1)

    assert cars("car", "person") == np.count_nonzero(usual["labels"] == 2) > cars("person", "car")


def test_defend_takes_a_users_defense_and_its_result_pickles(detector, surface_profile, streets):
    assert 2 in confident(detector, streets[0])["labels"]
    for defense in (NoVehicles(), surface_profile):
        defended = defend(detector, defense)
        found, again = (
            confident(each, streets[0]) for each in (defended, pickle.loads(pickle.dumps(defended)))
        )
        assert len(found["boxes"])
        assert np.array_equal(found["boxes"], again["boxes"])
        assert (2 in found["labels"]) == (defense is surface_profile)


def test_an_art_preprocessor_gets_nchw_both_when_attacked_and_when_scored(streets):
    shapes = set()

    class Watched(defined("ArtBlur").ArtBlur):
        def forward(self, x, y=None):
            shapes.add((x.shape[1:], x.requires_grad))
            return super().forward(x, y)

    class Wrapped(Detector):
        """Of no family that we know."""

        def __init__(self):
            self.inner = load_detector("compact", device_type="cpu")
            self.classes = self.inner.classes

        def candidates(self, x):
            return self.inner.candidates(x)

    quick_audit(streets[:1], [Watched()], ["coarse"], Wrapped())
    assert shapes == {((3, 240, 320), True), ((3, 240, 320), False)}


@pytest.mark.parametrize("channels_first", [False, True])
def test_cutout_gets_the_layout_that_it_declares(streets, channels_first):
    cutout = CutoutPyTorch(40, channels_first=channels_first, apply_predict=True, device_type="cpu")
    results = quick_audit(streets[:1], {"cutout": cutout}, []).results
    changed = results.cell("cutout", "clean").pixels_changed["all"]
    assert 20 * 20 <= changed.inside_patch + changed.outside_patch <= 40 * 40


def test_boxes_come_back_from_a_random_resize(detector, small_street):
    bare, defense = confident(detector, small_street), RandomResizeAndPad(0.4)
    attached = with_defenses(detector, [defense])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        found = confident(defend(detector, defense), small_street)
    assert np.median(box_iou(found["boxes"], bare["boxes"]).max(axis=1)) > 0.7
    results = quick_audit([small_street], [defense], []).results
    inside = quick_audit([small_street], attacks=[], detector=attached).results
    usual = results.cell("none", "clean").metrics.map
    assert results.cell("RandomResizeAndPad", "clean").metrics.map > 0.6 * usual
    assert inside.cell("none", "clean").metrics.map > 0.6 * usual


def test_candidates_come_back_from_a_mirror_with_their_sides_in_order(streets):
    class Mirror(Defense):
        def pixels(self, view):
            return View(view.rgb.flip(3), transform=BoxTransform.of((-1, 1), (320, 0)))

    defended = Defended(load_detector("compact", device_type="cpu"), [Mirror()])
    x = View.of_frame(streets[0]).rgb
    candidates, found = defended.candidates(x), defended.detect(x)
    assert (candidates.proposals[:, :2] <= candidates.proposals[:, 2:]).all()
    assert box_iou(found.boxes[:1], candidates.boxes.detach().numpy()).max() > 0.95


@pytest.mark.parametrize("attack", ["grayscale", "dpatch", "pgd"])
def test_a_defense_that_detaches_has_zero_gradients_and_the_attack_goes_on(streets, attack):
    entry = {"like": attack, "kwargs": {"transfer": False}}
    defenses = {"none": None, "detached": torch.Tensor.detach}
    result = quick_audit(streets[:1], defenses, {attack: entry}, threats=[{"size": 64}], steps=3)
    kinds = {finding.kind for finding in result.worst_case("detached").findings}
    assert kinds == {"zero gradients"}
    bare, detached = (result.results.cell(name, attack).damage for name in defenses)
    assert detached == pytest.approx(bare, rel=0.1)


def test_the_loss_is_the_same_without_windows_and_in_a_subclass(detector, streets):
    class Mine(PyTorchFasterRCNN):
        pass

    mine = Mine(detector.model, clip_values=(0, 1), channels_first=False, device_type="cpu")
    windows = {"usual": True, "dense": False}
    attacks = {name: {"like": "coarse", "kwargs": {"windowed": on}} for name, on in windows.items()}
    courses = [
        quick_audit(streets[:1], None, attacks, each).results.cell("none", name).course
        for each, name in ((detector, "usual"), (detector, "dense"), (mine, "usual"))
    ]
    assert [course.loss_names for course in courses] == [["fabrication margin"]] * 3
    assert courses[0].paths != courses[1].paths
    for course in courses[1:]:
        assert course.losses[0] == pytest.approx(courses[0].losses[0], rel=1e-3)


def test_the_defended_picture_is_the_frame_whatever_the_estimator_normalises(detector, streets):
    model = copy.deepcopy(detector.model)
    normalising = PyTorchFasterRCNN(
        model,
        clip_values=(0, 1),
        channels_first=False,
        preprocessing=(0.45, 0.25),
        device_type="cpu",
    )
    result = quick_audit(streets[:1], {"blur": defined("Blur").Blur()}, detector=normalising)
    files = {picture.caption: picture.file for picture in result.results.examples[0].pictures}
    patched, defended = (decoded(result.pictures[files[name]]) for name in ("Patched", "Defended"))
    assert defended.mean() == pytest.approx(patched.mean(), abs=5)


def test_a_preset_applies_to_constraints_that_are_named(streets):
    x = streets[0].as_input()[None]
    assert DistributionClamp(constraints=["surface"], preset="strict").certified(x).any()
    assert DistributionClamp(constraints=["surface"]).certified(x) is None
