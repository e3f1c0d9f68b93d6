"""The attacker picks the place."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from armory_clamp import Defense, InputError
from armory_clamp.attacks import RacingPatch, Threat
from armory_clamp.attacks.collage import cut_outs
from armory_clamp.attacks.harm import Harm
from armory_clamp.attacks.parameterisations import Parameterisation
from armory_clamp.attacks.places import KINDS, Place, depth_edges, open_pixels, squares_of
from armory_clamp.attacks.runs import Run, race
from armory_clamp.attacks.scouting import shortlist
from armory_clamp.attacks.settings import AttackSettings
from armory_clamp.attacks.trace import Trace
from armory_clamp.datasets.placement import object_pixels
from armory_clamp.defenses.adapt import as_defended
from armory_clamp.defenses.defended import Defended
from armory_clamp.depth import Depth
from armory_clamp.evaluation.expansion import expanded_attacks
from armory_clamp.evaluation.plan import Plan
from armory_clamp.frame import Objects
from armory_clamp.site import PatchSite
from tests.helpers import quick_audit, score_frame, square, stored_records

SIDE = 48
GAP = np.s_[170:230, 250:310]


class BlindSpot(Defense):
    """Shows nothing of its working. It greys the whole frame, except in one gap."""

    def detect(self, detector, view):
        shown = torch.full_like(view.rgb, 0.5)
        shown[0, :, *GAP] = view.rgb[0, :, *GAP].detach()
        return detector.detect(shown)


class LeftOnly(Defense):
    def detect(self, detector, view):
        found = detector.detect(view.rgb)
        return found[found.boxes[:, 2] < 70]


@pytest.fixture
def empty(streets):
    """A frame in which a patch may go anywhere."""
    site = PatchSite(square(20, 20, SIDE).astype(float), np.ones((240, 320), bool))
    objects = Objects.of([[0, 0, 10, 10]], [1])
    return replace(streets[0], objects=objects, depth=None, site=site)


def best_place(frame, detector, defense):
    defended = Defended(as_defended(detector).detector, [defense])
    return shortlist(frame, defended, ["surface"], SIDE, 3, np.random.default_rng(0))[0]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_place_is_what_its_name_says(streets, kind):
    frame = streets[1]
    sky, on_object = frame.depth.log_grey() == 255, object_pixels(frame)
    squares = squares_of(frame, kind, SIDE)
    assert sky.any()
    assert len(squares) > 5
    for left, top, right, bottom in squares[:: len(squares) // 5]:
        place = Place(
            kind=kind, x=(left + right - 1) / 2, y=(top + bottom - 1) / 2, side=right - left
        )
        staged = Threat(on="anywhere").staged(frame, place)
        shown = staged.site.footprint()
        edges = (depth_edges(frame) & shown).sum()
        assert 0 < shown.sum() <= SIDE**2
        assert on_object[shown].any() == (kind == "object")
        assert kind in ("object", "board") or not sky[shown].any()
        assert {"surface": edges <= SIDE / 2, "edge": edges >= SIDE / 2}.get(kind, True)
        assert np.array_equal(staged.depth.values, frame.depth.values) == (kind != "board")


def test_holes_in_sparse_depth_are_not_taken_for_the_sky(empty):
    holes = replace(empty, depth=Depth.of(np.zeros((240, 320)), "metres"))
    assert np.array_equal(open_pixels(holes, "surface"), ~object_pixels(empty))


def test_the_shortlist_finds_where_an_unknown_defense_lets_pixels_or_boxes_through(empty, detector):
    place = best_place(empty, detector, BlindSpot())
    assert (place.y, place.x) == pytest.approx((200, 280), abs=8)
    assert best_place(empty, detector, LeftOnly()).x < 60


def test_a_race_gives_every_entrant_a_few_steps_and_the_winner_all():
    class Climbing:
        form = Parameterisation()

        def __init__(self, pace):
            self.pace, self.trace = pace, Trace()

        def gradient(self, parameters):
            return torch.ones_like(parameters)

        def damage(self, parameters):
            return self.pace * parameters.item()

        def unnoticed(self, parameters):
            return parameters

    settings = AttackSettings(max_iter=50, learning_rate=0.01, keep="best")
    runs = [Run(Climbing(pace), torch.zeros(1, 1, 1), settings, None) for pace in (2, 4, 1, 3)]
    winner = race(iter(runs), 50)
    assert (winner, [run.done for run in runs]) == (runs[1], [6, 50, 6, 16])
    assert winner.problem.trace.damage[-1] == (50, pytest.approx(2))


def test_harm_prefers_a_false_box_that_outranks_to_many_that_do_not():
    boxes = np.array([[20 * at, 0, 20 * at + 9, 9] for at in range(9)], np.float32)

    def scored(*false):
        scores = np.array([0.99] * 6 + list(false))
        found = {"boxes": boxes[: len(scores)], "labels": np.ones(len(scores)), "scores": scores}
        return score_frame(Objects.of(boxes[:6], [1] * 6), found)

    loud, sharp = scored(0.8, 0.8, 0.8), scored(0.9999)
    harm = Harm(scored(), classes=3)
    assert loud.damage > sharp.damage
    assert harm(sharp) > harm(loud) > harm(scored()) == 0


@pytest.mark.parametrize("learning_rate", [0.3, 0])
def test_a_race_breaks_an_opaque_defense_that_holds_at_the_fixed_site(empty, learning_rate):
    attacks = {"race": {"like": "race", "kwargs": {"learning_rate": learning_rate}}}
    attacks["race"]["against"] = ["gap"]
    threats = [{"on": "surface", "search": True}, {"on": "surface"}]
    audit = quick_audit(
        [empty], {"gap": BlindSpot()}, attacks, threats=threats, steps=16, resume=False
    )
    searched, fixed = (each.most_hallucinations for each in audit.results.verdicts)
    assert fixed == 0
    assert (searched > 0) == (learning_rate > 0)
    if learning_rate:
        (spot,) = audit.results.verdicts[0].spots
        assert (spot.y * 240, spot.x * 320) == pytest.approx((200, 280), abs=30)


def test_the_headline_is_the_worst_of_all_places_and_depth_has_its_own_verdict(
    streets, surface_profile, tmp_path
):
    threats = [{"on": "anywhere"}, {}, {"on": "anywhere", "depth_metres": 1, "only_if_read": True}]
    audit = quick_audit(
        streets[:1],
        {"ours": surface_profile, "jpeg": "armory_clamp.baselines.JPEG"},
        ["noise"],
        threats=[threat | {"size": SIDE} for threat in threats],
        records=tmp_path / "records",
    )
    anywhere, moved = (
        "a 48 px patch anywhere",
        "a 48 px patch anywhere, with depth moved by up to 1 m",
    )
    verdicts = {(each.defense, each.threat): each for each in audit.results.verdicts}
    parts = [
        each for each in verdicts.values() if (each.defense, each.within) == ("ours", anywhere)
    ]
    assert len(parts) == 5
    assert verdicts["ours", anywhere].metrics.map <= min(each.metrics.map for each in parts)
    assert [defense for defense, threat in verdicts if threat == moved] == ["ours"]
    assert audit.worst_case("ours").threat == anywhere
    assert "other places" in audit.worst_case("ours", "a 48 px patch on a flat surface").not_tried
    assert "other places" not in audit.worst_case("ours").not_tried
    places = [record["place"] for record in stored_records(tmp_path / "records").values()]
    assert {place["kind"] for place in places if place} == set(KINDS)
    page = audit.save(tmp_path / "out").read_text()
    assert "Where the winning patches sat" in page
    assert "<li>a 48 px patch across any depth edge: " in page


def test_a_proof_for_one_site_is_not_claimed_for_a_patch_anywhere(streets):
    class Blank(Defense):
        def pixels(self, view):
            return torch.zeros_like(view.rgb)

        def certified_mask(self, view):
            return np.ones(view.rgb.shape[2:], bool)

    threats = [{"on": "edge", "search": True, "size": SIDE}, {"size": SIDE}]
    verdicts = quick_audit(streets[:1], {"blank": Blank()}, threats=threats).results.verdicts
    assert [each.certified_map for each in verdicts if each.defense == "blank"] == [None, 0]


def test_the_default_attacks_suit_each_threat_and_the_data():
    from armory_clamp.attacks.defaults import DEFAULT_THREATS

    plan = Plan(defenses={"ours": "default"}, attacks=["default", "hide"], threats=DEFAULT_THREATS)
    races = {
        has_depth: [
            (str(entry.threat), *entry.against)
            for entry in expanded_attacks(plan, has_depth).values()
            if entry.name == "RacingPatch"
        ]
        for has_depth in (False, True)
    }
    assert races[False] == [
        ("a patch anywhere", "none"),
        ("a patch on any flat surface", "ours"),
        ("a patch on any object", "ours"),
    ]
    assert len(races[True]) == 6
    assert {"noise", "transfer", "colour", "grey", "lure", "collage"} < {*expanded_attacks(plan)}


def test_a_collage_of_the_fitting_frames_objects_fools_the_detector_without_a_gradient(streets):
    pictures = cut_outs(streets[2:])
    assert len(pictures) > 3
    settings = {"threats": [{"size": 80}], "steps": 8, "fit_on": streets[2:]}
    results = quick_audit(streets[:2], None, ["collage", "noise"], **settings).results
    collage, noise = (results.cell("none", name).metrics for name in ("collage", "noise"))
    assert results.attacks[0].access == "black"
    assert collage.hallucinations_per_image >= noise.hallucinations_per_image + 1


def test_a_universal_patch_is_moved_to_its_best_place_unchanged(streets, tmp_path):
    attacks = {"one": {"like": "universal", "kwargs": {"frames": 1}}}
    settings = {"threats": [{"search": True, "size": SIDE}], "fit_on": streets[2:3]}
    quick_audit(streets[:2], None, attacks, records=tmp_path, **settings)
    first, second = (each for each in stored_records(tmp_path).values() if each["place"])
    assert first["place"] != second["place"]
    assert first["trace"] == second["trace"]


def test_settings_that_cannot_be_raced_or_searched_are_refused(streets):
    with pytest.raises(InputError, match="entrants"):
        RacingPatch(entrants=[{"objectve": "hide"}])
    with pytest.raises(InputError, match="search needs"):
        quick_audit(streets[:1], threats=[{"on": "backdrop", "search": True}])
