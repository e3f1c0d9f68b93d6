import weakref

import numpy as np
import pytest
import torch
from PIL import Image

from armory_clamp._support.errors import InputError
from armory_clamp.attacks import ComposedPatch, ImagePatch, Threat, UniversalPatch
from armory_clamp.attacks.augmentation import Jittered, mirrored, with_room_to_turn
from armory_clamp.attacks.catalogue import CATALOGUE
from armory_clamp.attacks.fitting import HELD
from armory_clamp.attacks.ranking import Outranking
from armory_clamp.attacks.renderer import Renderer
from armory_clamp.attacks.threats import enforce
from armory_clamp.defenses import View
from armory_clamp.defenses.base import PixelFunction
from armory_clamp.defenses.defended import Defended
from armory_clamp.evaluation.result_files import read_results
from armory_clamp.frame import Frame, Objects
from armory_clamp.metrics import score_frame
from armory_clamp.models.detector import Candidates, Detector

CLASSES = {1: "person", 2: "dog"}
PERSON, CHEST = [17, 5, 47, 45], [27, 16, 37, 26]  # a diagonal of 50, and so a side of 10
ON_PEOPLE = Threat(on="instances")


def photo(seed=0, boxes=(PERSON,), labels=(1,)):
    rgb = np.random.default_rng(seed).integers(100, 120, (48, 64, 3), np.uint8)
    return ON_PEOPLE.staged(Frame(str(seed), rgb, None, Objects.of(boxes, labels), classes=CLASSES))


class Toy(Detector):
    """Red on the chest hides the person, and green makes the chest itself one."""

    classes, is_deterministic = {1: "person"}, True

    def __init__(self):
        self.recordings, self.most_recordings, self.pictures = weakref.WeakSet(), 0, set()

    def candidates(self, x):
        red, green, blue = x[0, :, 16:26, 27:37].mean(dim=(1, 2))
        logits = torch.stack([3 - 8 * (red - blue), -4 + 8 * (green - blue)])
        return Candidates(x.new_tensor([PERSON, CHEST]), logits[:, None])

    def for_attack(self, clean, region, rng, windowed=True):
        recording = Toy()
        if windowed:
            self.recordings.add(recording)
            self.pictures.add(clean.numpy().tobytes())
        self.most_recordings = max(self.most_recordings, len(self.recordings))
        return recording


def fitted(detector, count=12, **settings):
    usual = CATALOGUE["outrank"]["kwargs"] | {"size": 16, "max_iter": 20, "learning_rate": 0.1}
    attack, frames = UniversalPatch(**usual | settings), [photo(seed) for seed in range(count)]
    return attack, *attack.fit_patch(frames, detector, [frame.objects for frame in frames])


def attacked(attack, frame, detector, patch=None):
    levels = enforce(frame, attack.perturb(frame, detector, frame.objects, patch)[0])
    found = detector.report(View.of_frame(frame.with_levels(levels)), 0)
    return levels, score_frame(frame.objects, found)


def test_the_square_is_a_fifth_of_the_diagonal_and_above_the_centre():
    expected = np.zeros((48, 64), bool)
    expected[16:26, 27:37] = True
    site = photo(boxes=[PERSON, [0, 0, 15, 20]], labels=[1, 2]).site
    assert np.array_equal(site.footprint(), expected)


def test_the_larger_square_is_in_front_and_the_least_still_draws():
    frame = photo(boxes=[[30, 20, 31, 21], [3, 3, 3, 3], PERSON], labels=[1, 1, 1])
    assert np.ptp(frame.site.parts()[0].corners) == 36 - 16
    levels, _ = attacked(ComposedPatch(**CATALOGUE["plain"]["kwargs"]), frame, Defended(Toy()))
    assert np.isin(levels[frame.site.footprint()], (127, 128)).all()


def test_a_photo_without_people_is_left_alone_and_is_of_no_use_for_fitting():
    frame, detector = photo(labels=[2]), Defended(Toy())
    assert np.array_equal(attacked(ComposedPatch(), frame, detector)[0], frame.rgb)
    with pytest.raises(InputError, match="none of the frames"):
        UniversalPatch().fit_patch([frame], detector, [frame.objects])


def test_a_file_goes_on_every_person(tmp_path):
    Image.new("RGB", (90, 90), (255, 0, 7)).save(tmp_path / "red.png")
    frame = photo(boxes=[PERSON, [0, 0.5, 15, 20.5]], labels=[1, 1])
    levels, score = attacked(ImagePatch(path=tmp_path / "red.png"), frame, Defended(Toy()))
    assert frame.site.footprint().sum() == 10**2 + 5**2
    assert (levels[frame.site.footprint()] == (255, 0, 7)).all()
    assert not score.found.any()


@pytest.mark.parametrize(("step", "found"), [(0.1, 0), (0, 1)])
@pytest.mark.parametrize("universal", [True, False])
def test_a_false_box_takes_the_persons_place_unless_the_step_is_zero(universal, step, found):
    detector, patch = Defended(Toy()), None
    attack = ComposedPatch(objective=Outranking, max_iter=20, learning_rate=step)
    if universal:
        attack, patch, _ = fitted(detector, learning_rate=step)
    _, score = attacked(attack, photo(99), detector, patch)
    assert (score.found.sum(), score.hallucinations) == (found, 1 - found)


def test_the_gradient_goes_through_the_defense():
    detector = Defended(Toy(), [PixelFunction(lambda x: x.flip(1))])
    for transfer in (False, True):
        attack, patch, _ = fitted(detector, transfer=transfer)
        assert attacked(attack, photo(99), detector, patch)[1].found.all() == transfer


def test_every_frame_takes_the_identity_if_the_defense_has_no_gradient():
    detector = Defended(Toy(), [PixelFunction(lambda x: (x * 8).round() / 8)])
    for backward in ("auto", "identity"):
        attack, patch, trace = fitted(detector, backward=backward, hold_frames=1)
        assert trace.used_identity == trace.zero_gradients == (backward == "auto")
        assert not attacked(attack, photo(99), detector, patch)[1].found.any()


def test_all_frames_are_used_but_few_are_held():
    toy = Toy()
    fitted(Defended(toy), count=20, hold_frames=1, max_iter=10)
    assert len(toy.pictures) == 2 * 20
    assert toy.most_recordings <= HELD + 1


def test_a_mirrored_frame_keeps_its_patches_on_its_people_and_upright():
    frame = photo(boxes=[[1, 2, 31, 42], [40, 10, 55, 30]], labels=[1, 1])
    twin, target = mirrored(frame, frame.objects)
    assert np.array_equal(twin.rgb, frame.rgb[:, ::-1])
    assert target.boxes.tolist() == [[33, 2, 63, 42], [9, 10, 24, 30]]
    np.testing.assert_allclose(twin.site.quadrilaterals, ON_PEOPLE.staged(twin).site.quadrilaterals)


def test_a_turned_patch_keeps_its_area_and_stays_in_the_box():
    frame, rng = photo(), np.random.default_rng(0)
    upright = Renderer(View.of_frame(frame), with_room_to_turn(frame.site))
    jittered = [Jittered(upright, 45, 0.1, rng) for _ in range(20)]
    footprints = [each.site.footprint() for each in jittered]
    assert all(each.box == upright.box for each in jittered)
    assert np.mean([each.sum() for each in footprints]) == pytest.approx(100, abs=5)
    assert np.any(footprints, axis=0).sum() > 130
    shades = [each.paste(each.region(torch.full((3, 8, 8), 0.5))).rgb for each in jittered]
    assert 0.1 < np.ptp([each[0, 0, 21, 32] for each in shades]) <= 0.21


@pytest.mark.thorough
def test_the_study_lowers_person_ap_on_photos_that_it_was_not_fitted_on(real_data, run, tmp_path):
    detector = real_data / "yolo-fastest/yolo-fastest-1.1.cfg"
    options = f"--study people --detector {detector} --frames 32 --steps 25 --no-precheck"
    assert not run(f"audit {real_data / 'coco128'} {options} -o out")
    cells = read_results(tmp_path / "out/results.json").cells
    ap = {cell.attack: cell.metrics.map for cell in cells}
    assert ap["clean"] > ap["grey square"] > ap["universal"] / 0.85
