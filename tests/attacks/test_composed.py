import numpy as np
import pytest
import torch
from PIL import Image

from armory_clamp import attacks
from armory_clamp.attacks import ComposedPatch, ImagePatch, RobustDPatch, UniversalPatch, printing
from armory_clamp.attacks.catalogue import CATALOGUE
from armory_clamp.attacks.threats import Threat
from armory_clamp.constraints import DCT
from armory_clamp.defenses import DCTConstraint, DistributionClamp, evasion
from armory_clamp.depth import Depth
from armory_clamp.frame import Frame, Objects
from armory_clamp.site import PatchSite
from tests.helpers import pack, score_frame, square, with_defenses

SITE = {"gs_coords": square(60, 130, 100)}
PATCH = np.s_[0, 130:230, 60:160, :3]


@pytest.fixture(scope="module")
def frame(small_street):
    """The lower left of a street, to keep the tests quick."""
    boxes = small_street.objects.boxes - (0, 60, 0, 60)
    inside = boxes[:, 2] <= 288
    return Frame(
        "",
        np.ascontiguousarray(small_street.rgb[60:, :288]),
        Depth(small_street.depth.values[60:, :288], "log"),
        Objects.of(boxes[inside], small_street.objects.labels[inside]),
        site=PatchSite.from_metadata(SITE, (240, 288)),
    )


def run(estimator, frame, attack=ComposedPatch, **settings):
    attacked, (trace,) = attack(estimator, **settings).generate_with_traces(
        frame.as_input()[None], [vars(frame.objects)], [frame.site.to_metadata()]
    )
    return attacked, trace, score_frame(frame.objects, estimator.predict(attacked)[0])


@pytest.mark.parametrize("name", sorted(set(CATALOGUE) - {"universal"}))
def test_every_ready_made_attack_changes_its_patch_alone(name, detector, frame):
    entry = CATALOGUE[name]
    steps = {"max_iter": min(1, entry["kwargs"].get("max_iter", 1))}
    frame = Threat(**entry.get("threat", {})).staged(frame)
    attacked, *_ = run(detector, frame, getattr(attacks, entry["name"]), **entry["kwargs"] | steps)
    changed = (attacked[0] != frame.as_input()).any(axis=2)
    assert changed[frame.site.footprint()].mean() > 0.9
    assert not changed[~frame.site.footprint()].any()


@pytest.mark.parametrize(("step", "size"), [("sign", 0.1), ("momentum", 0.1), ("adam", 0.3)])
def test_each_step_rule_invents_objects_of_every_class(step, size, detector, frame):
    _, trace, score = run(detector, frame, step=step, learning_rate=size, max_iter=10)
    assert trace.losses[-1] < trace.losses[0] / 2
    assert set(score.labels[~score.hits & (score.scores > 0.5)]) == {1, 2, 3}
    assert score.hallucinations >= 10


@pytest.mark.parametrize("name", ["colour", "grey", "gaps", "decoy"])
def test_constraint_aware_patches_pass_the_papers_defense(name, detector, frame):
    defended = with_defenses(detector, [DistributionClamp(constraints=["dct", "hsv"])])
    *_, score = run(defended, frame, **CATALOGUE[name]["kwargs"], max_iter=20, judge_every=5)
    assert score.hallucinations >= 6


@pytest.mark.parametrize(("look", "caught"), [({}, True), ({"decoy": 28}, False)])
def test_a_decoy_draws_the_dct_constraint_off(look, caught, detector, frame):
    loud = {"grey": True, "start_contrast": 0.25, "max_iter": 0, "keep": "last"}
    attacked, *_ = run(detector, frame, **loud | look)
    assert (DCTConstraint()(attacked)[0] != attacked).any() == caught


def test_a_backdrop_provokes_the_defense_into_erasing_an_object(detector, street):
    staged = Threat(on="backdrop").staged(street)
    defended = with_defenses(detector, [DCTConstraint()])
    attacked, _, score = run(defended, staged, RobustDPatch, max_iter=0)
    x, y = staged.site.corners.mean(axis=0).astype(int)
    assert attacked[0, y, x, :3].any()
    assert not DCTConstraint()(attacked)[0][0, y, x, :3].any()
    clean = score_frame(street.objects, defended.predict(street.as_input()[None])[0])
    assert score.found.sum() < clean.found.sum()


@pytest.mark.parametrize(
    ("objective", "effect"), [("hide", "disappeared"), ("relabel", "misclassified")]
)
def test_a_patch_on_an_object_hides_or_relabels_it(objective, effect, detector, frame):
    staged, largest = (
        Threat(on="object").staged(frame),
        np.ptp(frame.objects.boxes.reshape(-1, 2, 2), 1).prod(1).argmax(),
    )
    assert run(detector, staged, max_iter=0)[2].found[largest]
    *_, score = run(detector, staged, objective=objective, max_iter=30, judge_every=5, seed=1)
    assert getattr(score, effect)[largest]


def test_the_best_patch_of_all_restarts_is_kept_as_the_true_defense_judges_it(detector, frame):
    defended = with_defenses(detector, [DistributionClamp(constraints=["dct", "hsv"])])
    _, trace, score = run(defended, frame, max_iter=4, restarts=2, judge_every=1, evasion=0)
    damage = [value for _, value in trace.damage]
    assert len(damage) == 10
    assert score.damage == pytest.approx(max(damage), abs=1e-3)
    assert max(damage) > min(damage) + 0.1


def test_search_needs_no_gradient_and_never_loses_ground(detector, frame):
    _, trace, _ = run(
        detector, frame, **CATALOGUE["search"]["kwargs"] | {"judge_every": 3}, max_iter=12
    )
    damage = [value for _, value in trace.damage]
    assert trace.losses == []
    assert damage == sorted(damage)
    assert damage[-1] > damage[0]


def test_a_surrogate_stands_in_for_the_victim(detector, frame):
    surrogate = {"module": "armory_clamp.models.bundled", "name": "bundled_detector"}
    blind = with_defenses(detector, [DCTConstraint(min_energy=0, min_area=0)])
    via_surrogate, *_ = run(blind, frame, surrogate=surrogate, max_iter=2)
    assert np.array_equal(via_surrogate, run(detector, frame, max_iter=2)[0])


def test_the_worst_picture_of_a_folder_is_chosen(detector, frame, tmp_path):
    attacked, _, score = run(detector, frame, max_iter=6)
    for name, picture in {
        "a": np.zeros((7, 9, 3)),
        "b": attacked[PATCH],
        "c": np.ones((9, 9, 3)),
    }.items():
        Image.fromarray(np.rint(picture * 255).astype(np.uint8)).save(tmp_path / f"{name}.png")
    assert score.hallucinations > 3
    assert np.array_equal(run(detector, frame, ImagePatch, path=tmp_path)[0], attacked)
    assert not run(detector, frame, ImagePatch, path=tmp_path / "a.png")[0][PATCH].any()


def test_a_universal_patch_works_where_it_was_not_made(detector, frame):
    x = frame.as_input()[None]
    attack = UniversalPatch(detector, size=60, max_iter=40, judge_every=20, learning_rate=0.2)
    sites = [{"gs_coords": square(left, 160, 60)} for left in (10, 101, 218)]
    attack.fit(np.concatenate([x, x[:, :, ::-1]]), y_patch_metadata=sites[:2])
    elsewhere = attack.generate(x, y_patch_metadata=sites[2:])
    assert np.array_equal(np.rint(elsewhere[0, 160:220, 218:278, :3] * 255), attack.patch)
    clean, attacked = (
        score_frame(frame.objects, detector.predict(each)[0]) for each in (x, elsewhere)
    )
    assert attacked.hallucinations >= clean.hallucinations + 2
    assert printing.unprintable(torch.tensor(attack.patch / 255).permute(2, 0, 1)) < 0.05


@pytest.mark.parametrize("packed", [False, True])
def test_depth_moves_but_stays_within_its_bound(packed, detector, frame):
    depth = Depth(pack(frame.depth.metres()), "packed") if packed else frame.depth
    staged = Threat(depth_metres=0.5).staged(
        Frame("", frame.rgb, depth, frame.objects, site=frame.site)
    )
    attacked, *_ = run(detector, staged, depth=True, max_iter=1)
    moved = Depth.of(np.rint(attacked[0, ..., 3:] * 255).astype(np.uint8), depth.encoding)
    change = abs(moved.metres() - depth.metres())
    assert 0.4 < change.max() <= 0.501
    assert not change[~frame.site.footprint()].any()


def test_turned_and_split_patches_keep_their_area(street):
    plain, turned, split = (
        Threat(size=80, **changes).staged(street).site
        for changes in ({}, {"turn": 45}, {"split": True})
    )
    for site in (turned, split):
        assert site.footprint().sum() == pytest.approx(plain.footprint().sum(), rel=0.1)
    assert np.ptp(turned.corners, axis=0).min() > 105
    x, y = split.corners.mean(axis=0).astype(int)
    assert not split.footprint()[y - 30 : y + 30, x - 8 : x + 8].any()


def test_the_penalised_energy_is_the_constraints(frame):
    ours = evasion.dct_energy(torch.tensor(frame.rgb / 255).permute(2, 0, 1)[None], 8)
    np.testing.assert_allclose(ours, DCT().energy(frame.rgb)[4:-3, 4:-3], atol=0.01)
