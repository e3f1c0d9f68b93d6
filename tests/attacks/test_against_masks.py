"""The attacks that aim at a mask or at crowding work, and fail with a step of zero."""

from dataclasses import replace

import numpy as np
import pytest

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import write_png
from armory_clamp.attacks import ComposedPatch, RacingPatch, UniversalPatch
from armory_clamp.attacks.goals import as_detections, reported
from armory_clamp.attacks.objectives import Fabrication, Lopsided, Situation, Spread
from armory_clamp.attacks.scouting import shortlist
from armory_clamp.attacks.target import AttackTarget
from armory_clamp.defenses import Defense, DistributionClamp, View
from armory_clamp.defenses.adapt import as_defended
from armory_clamp.defenses.defended import Defended
from armory_clamp.frame import Objects, box_iou
from armory_clamp.metrics import score_frame
from armory_clamp.models.windowed.window import Box
from armory_clamp.site import PatchSite
from tests.helpers import square

PATCH = np.s_[150:230, 40:120]


@pytest.fixture(scope="module")
def frame(streets):
    site = PatchSite.from_metadata({"gs_coords": square(40, 150, 80)}, (240, 320))
    return replace(streets[0], depth=None, site=site)


@pytest.fixture(scope="module")
def behind(detector):
    return lambda *defenses: Defended(as_defended(detector).detector, defenses)


def false_boxes(frame, defended, attack):
    view = View.of_frame(frame.with_levels(attack.perturb(frame, defended, frame.objects)[0]))
    found = defended.report(view, 0)
    on_patch = box_iou(found.boxes, np.array([[40, 150, 120, 230]]))[:, 0] > 0
    return score_frame(frame.objects, found[on_patch]).hallucinations


def test_a_patch_slips_past_the_mask_only_if_it_tries_to(frame, behind):
    defended = behind(DistributionClamp(constraints=["mask"]))
    settings = {"backward": "bypass", "max_iter": 20, "keep": "last", "learning_rate": 0.15}
    slipping, blunt, still = (
        false_boxes(frame, defended, ComposedPatch(**settings | changes))
        for changes in ({}, {"evasion": 0}, {"learning_rate": 0})
    )
    assert slipping >= max(blunt, still) + 4


class Reddish(Defense):
    """Removes what is redder than 0.3, on a scale that no fixed weight would suit."""

    is_deterministic = keeps_gradients_local = True

    def pixels(self, view):
        return view.rgb * (view.rgb[:, :1] <= 0.3)

    def suspicion(self, view, box):
        return 40 * (box.crop(view.rgb)[0, 0] - 0.3)


def test_anyones_suspicion_steers_a_universal_patch(frame, behind):
    def red(evasion):
        attack = UniversalPatch(backward="bypass", max_iter=12, keep="last", evasion=evasion)
        return (
            attack.fit_patch([frame], behind(Reddish()), [frame.objects])[0][..., 0] > 90
        ).mean()

    assert red(3) < 0.1 < 0.5 < red(0)


@pytest.mark.parametrize("limit", [2, 4])
def test_spread_asks_for_as_many_boxes_as_crowding_allows(frame, behind, limit):
    defended = behind(
        DistributionClamp(constraints=[{"kind": "crowding", "limit": limit, "side": 300}])
    )
    target = AttackTarget(
        defended, View.of_frame(frame), Box(150, 40, 230, 120), np.random.default_rng(0)
    )
    goals = Spread().goals(Situation(target, frame.site, frame.objects, 22))
    assert len(goals.labels) == limit
    assert len(set(goals.labels)) == min(limit, 3)


@pytest.mark.parametrize("neighbours", [0, 3])
def test_a_lopsided_flood_leaves_sure_boxes_only_beside_real_objects(frame, behind, neighbours):
    defended = behind(
        DistributionClamp(constraints=[{"kind": "crowding", "limit": 3, "side": 220}])
    )
    view, rng = View.of_frame(frame), np.random.default_rng(0)
    beside = [[160, 160 + 20 * at, 170, 175 + 20 * at] for at in range(neighbours)]
    real = Objects.of(beside, [1] * neighbours)
    target = AttackTarget(defended, view, Box(150, 40, 230, 120), rng)
    target.clean_detections = lambda: as_detections(real, defended.classes)
    situation = Situation(target, frame.site, real, 16)
    whole, lopsided = (
        reported(defended, view, real + each.goals(situation))
        for each in (Fabrication(), Lopsided())
    )
    assert not (whole.boxes[:, 0] < 140).any()
    assert (len(lopsided) > 0) == bool(neighbours)
    assert (lopsided.boxes[:, 0] < 60).all()  # the far side's, and none of the real ones


def test_a_few_boxes_pass_crowding_where_a_flood_gains_nothing(frame, behind):
    defended = behind(
        DistributionClamp(constraints=[{"kind": "crowding", "limit": 3, "side": 200}])
    )
    settings = {"max_iter": 15, "backward": "bypass", "keep": "last", "learning_rate": 0.1}
    flood, few, still = (
        false_boxes(frame, defended, ComposedPatch(**settings | changes))
        for changes in ({}, {"objective": "spread"}, {"objective": "spread", "learning_rate": 0})
    )
    assert few > max(flood, still)


def test_a_race_gets_past_the_mask(frame, behind):
    defended = behind(DistributionClamp(constraints=["mask"]))
    raced, still = (RacingPatch(max_iter=25, learning_rate=rate, seed=1) for rate in (0.3, 0))
    assert false_boxes(frame, defended, raced) > false_boxes(frame, defended, still)


def test_against_crowding_places_are_in_the_crowd_and_far_from_it_in_turn(frame, behind):
    crowd = Objects.of([[250 + 10 * at, 40, 256 + 10 * at, 55] for at in range(4)], [1] * 4)
    defended = behind(DistributionClamp(constraints=["crowding"]))
    places = shortlist(
        replace(frame, objects=crowd), defended, ["surface"], 40, 4, np.random.default_rng(0)
    )
    gaps = [max(abs(each.x - 268), abs(each.y - 48)) for each in places]
    assert max(gaps[::2]) < 45 < 65 < min(gaps[1::2])


def first_patch(frame, defended, **settings):
    attack = ComposedPatch(max_iter=1, learning_rate=0, keep="last", **settings)
    return attack.perturb(frame, defended, frame.objects)[0].astype(int)


def test_a_patch_may_start_as_the_frame_as_objects_or_as_a_picture(frame, behind, tmp_path):
    assert abs(first_patch(frame, behind(), start="frame") - frame.rgb).max() <= 1
    assert abs(first_patch(frame, behind(), start="objects") - frame.rgb)[PATCH].mean() > 5
    write_png(tmp_path / "red.png", np.full((9, 9, 3), (200, 0, 0), np.uint8))
    assert (first_patch(frame, behind(), start=tmp_path / "red.png")[PATCH] == (200, 0, 0)).all()
    with pytest.raises(InputError, match="only from a picture"):
        UniversalPatch(start="frame")
    with pytest.raises(InputError, match="gone"):
        ComposedPatch(start=tmp_path / "gone.png")


@pytest.mark.parametrize(("outline", "share"), [("square", 1), ("disc", 0.785), ("diamond", 0.5)])
def test_a_patch_is_cut_to_its_outline_and_may_fade_out(frame, behind, outline, share):
    white = {"start": np.full((2, 2, 3), 255, np.uint8), "outline": outline}
    hard, soft = (first_patch(frame, behind(), feather=each, **white)[PATCH] for each in (0, 0.3))
    assert (hard > 240).all(axis=2).mean() == pytest.approx(share, abs=0.04)
    assert (soft == 255).all(axis=2).mean() == pytest.approx(share * 0.7**2, abs=0.04)
