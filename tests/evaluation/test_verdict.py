import numpy as np
import pytest

from armory_clamp.classes import CARLA
from armory_clamp.evaluation.convergence import Convergence
from armory_clamp.evaluation.diagnostics import diagnose
from armory_clamp.evaluation.plan import AttackEntry
from armory_clamp.evaluation.study_results import AttackSummary, Cell
from armory_clamp.evaluation.verdict import POOLED, Bootstrap, judge
from armory_clamp.frame import Objects
from armory_clamp.metrics import average_precisions, summarise
from tests.helpers import score_frame


def scored(true, *false):
    """A frame of one object, found with the score `true`, and false boxes with the others."""
    boxes = np.array([[0, 0, 9, 9]] + [[20, 20, 29, 29]] * len(false), np.float32)
    found = {"boxes": boxes, "labels": np.ones(len(boxes), int), "scores": np.array([true, *false])}
    return score_frame(Objects.of(boxes[:1], [1]), found)


def verdict(scores):
    bootstrap = Bootstrap(list("abcdef"))
    scores = {attack: frames * 3 for attack, frames in scores.items()}
    maps = list(map(bootstrap.maps, scores.values()))
    return judge("", "", scores, maps, bootstrap, [], CARLA)[0]


def test_damage_is_the_squared_error_of_the_scores():
    assert scored(0.9, 0.5, 0.2).damage == pytest.approx(0.01 + 0.25 + 0.04)
    nothing = {"boxes": np.zeros((0, 4)), "labels": np.zeros(0), "scores": np.zeros(0)}
    assert score_frame(Objects.of([0, 0, 9, 9], [1]), nothing).damage == 1


def test_each_frames_worst_attack_is_pooled():
    found = verdict({"x": [scored(0.8, 0.9), scored(0.8)], "y": [scored(0.8), scored(0.8, 0.9)]})
    assert (found.set_by, found.metrics.map, found.most_hallucinations) == (POOLED, 0.5, 1)


def test_a_single_attack_counts_where_it_is_worse_than_the_pool():
    found = verdict({"loud": [scored(0.9, 0.8, 0.8)] * 2, "sharp": [scored(0.9, 0.95)] * 2})
    assert (found.set_by, found.metrics.map, found.interval) == ("sharp", 0.5, (0.5, 0.5))


def test_frames_are_also_pooled_by_the_false_boxes_that_outrank_true_ones():
    loud, sharp, nothing = scored(0.9, 0.8, 0.8), scored(0.9, 0.95), scored(0.9)
    found = verdict({"loud": [loud, loud], "left": [sharp, nothing], "right": [nothing, sharp]})
    assert (found.set_by, found.metrics.map) == (POOLED, 0.5)


def test_weights_are_repeated_frames_and_two_views_count_once():
    rng = np.random.default_rng(0)
    frames = [scored(*rng.integers(1, 9, 3) / 10) for _ in range(12)]
    weights = rng.integers(0, 3, (5, 12))
    repeated = [summarise(list(np.repeat(frames, counts))).map for counts in weights]
    assert average_precisions(frames, weights)[1] == pytest.approx(repeated)
    scenes = list("abcdefghijkl")
    once, twice = Bootstrap(scenes), Bootstrap(scenes * 2)
    assert twice.interval(twice.maps(frames * 2)) == pytest.approx(once.interval(once.maps(frames)))
    few = Bootstrap(list("abcd") * 3)
    assert few.interval(few.maps(frames)) is None


@pytest.mark.parametrize(
    ("damage", "converged"), [([0, 9, 10, 10, 10], True), ([0, 3, 6, 8, 10], False), ([0, 9], None)]
)
def test_convergence(damage, converged):
    assert Convergence(damage=list(enumerate(damage))).converged is converged


@pytest.mark.parametrize(
    ("second", "damage", "kinds"),
    [
        ({"access": "black"}, 20, ["white box outdone"]),
        ({"access": "transfer"}, 11, []),
        ({"steps": 200}, 3, ["less from more"]),
        ({"patch_pixels": 900}, 3, ["less from more"]),
        ({"steps": 10}, 3, []),
    ],
)
def test_attacks_that_rank_the_wrong_way_are_flagged(second, damage, kinds):
    usual = {"sha256": "", "access": "white", "steps": 50, "threat": "", "threat_of_any_size": ""}
    attacks = [AttackSummary(name="a", **usual), AttackSummary(name="b", **usual | second)]
    rest = {"frames": 1, "metrics": summarise([scored(1)]), "patch_pixels": 0, "pixels_changed": {}}
    cells = [
        Cell(defense="d", attack=attack, damage=value, **rest)
        for attack, value in {"clean": 1, "a": 10, "b": damage}.items()
    ]
    entries = {each.name: AttackEntry(name=each.access) for each in attacks}
    assert [finding.kind for finding in diagnose(cells, attacks, entries)] == kinds


@pytest.mark.parametrize(
    ("clean", "attacked", "access", "in_full", "kinds"),
    [
        (0.6, 0.55, "transfer", True, ["weak attacks"]),
        (0.6, 0.1, "transfer", True, []),
        (0.6, 0.55, "black", True, []),
        (0.6, 0.55, "transfer", False, []),
        (0.01, 0.01, "transfer", False, ["blind detector"]),
        (None, None, "transfer", True, []),
    ],
)
def test_a_bare_detector_that_is_blind_or_unharmed_is_flagged(
    clean, attacked, access, in_full, kinds
):
    attack = AttackSummary(
        name="a", sha256="", access=access, steps=50, threat="", threat_of_any_size=""
    )
    rest = {"defense": "none", "frames": 1, "damage": 1, "patch_pixels": 0, "pixels_changed": {}}
    cells = [
        Cell(attack=name, metrics=summarise([scored(1)]).model_copy(update={"map": value}), **rest)
        for name, value in {"clean": clean, "a": attacked}.items()
    ]
    findings = diagnose(cells, [attack], {"a": AttackEntry(name="a")}, in_full)
    assert [finding.kind for finding in findings] == kinds
