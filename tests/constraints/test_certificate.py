"""No RGB detector, however hostile, takes the fusion below its certified mAP."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

from armory_clamp.certificate import Certificate, certified_map, worst_case
from armory_clamp.classes import ANY_CLASS, CARLA
from armory_clamp.constraints import Fusion
from armory_clamp.frame import Detections, Objects
from armory_clamp.metrics import score_frame, summarise


def detections(boxes, labels, scores):
    return Detections.of({"boxes": boxes, "labels": labels, "scores": scores}, CARLA)


def crowded(rng, objects, proposals, labels=(1, 2)):
    """A frame so small that boxes compete for objects, and objects for boxes."""

    def boxes(count):
        corners = rng.integers(0, 3, (count, 2)) * (4, 2)
        return np.hstack([corners, corners + rng.integers(4, 7, (count, 2)) * 3])

    logits = rng.choice([-3.9, -3.2, -1, -0.5, 0, 0.2, 1, 3], proposals)  # with ties
    proposed = detections(boxes(proposals), rng.choice(labels, proposals), expit(logits))
    crowds = Objects.of(boxes(count := rng.integers(2)), [ANY_CLASS] * count)
    return Objects.of(boxes(objects), rng.choice(labels, objects)), crowds, proposed


def bound(fusion, frames):
    cases = [
        worst_case(fusion.certificate(CARLA, proposed, "street"), objects, crowds)
        for objects, crowds, proposed in frames
    ]
    return certified_map(cases, CARLA)


def measured(fusion, frames, answers):
    scores = [
        score_frame(objects, fusion.fuse_with(found, proposed, "street"), crowds)
        for (objects, crowds, proposed), found in zip(frames, answers, strict=True)
    ]
    return summarise(scores).map


def hostile(rng, objects, proposed):
    """Backs proposals at random, floods the frame, steals objects, and gives absurd values."""
    backed = proposed[rng.random(len(proposed)) < 0.6]
    flood = rng.uniform(0, 30, (40, 2, 2)).cumsum(axis=1).reshape(-1, 4)
    boxes = np.vstack([backed.boxes, objects.boxes + 1, flood, [[np.nan] * 4]])
    labels = np.r_[backed.labels, objects.labels, rng.integers(1, 4, 41)]
    return detections(boxes, labels, rng.choice([1, 1, 1, 0.5, 0, 7, -1, np.nan], len(boxes)))


@given(st.integers(0, 10**6), st.sampled_from([0, 0.5, 1, 2, 4, 7.9, 8, 16]))
@settings(max_examples=60)
def test_a_hostile_detector_never_gets_below_the_bound(seed, say):
    rng, fusion = np.random.default_rng(seed), Fusion(say=say)
    frames = [crowded(rng, rng.integers(1, 5), rng.integers(7)) for _ in range(3)]
    least = bound(fusion, frames)
    for _ in range(6):
        answers = [hostile(rng, objects, proposed) for objects, _, proposed in frames]
        assert measured(fusion, frames, answers) >= least - 1e-9


@pytest.mark.parametrize("seed", range(12))
def test_no_choice_of_scores_gets_below_the_bound(seed):
    """Every score at its lowest, middle or highest, under a flood at the ceiling."""
    rng, fusion = np.random.default_rng(seed), Fusion(say=2)
    objects, crowds, proposed = crowded(rng, 3, 5, labels=(1,))
    promise = fusion.certificate(CARLA, proposed, "street")
    flood = detections([[90, 90, 99, 99]] * 500, [1] * 500, [promise.ceilings[1]] * 500)
    maps = []
    for shares in product((0, 0.5, 1), repeat=5):
        scores = np.add(promise.lowest, np.subtract(promise.highest, promise.lowest) * shares)
        found = Detections.joined([detections(promise.boxes, promise.labels, scores), flood])
        maps.append(summarise([score_frame(objects, found, crowds)]).map)
    assert min(maps) >= bound(fusion, [(objects, crowds, proposed)]) - 1e-9


@given(st.integers(0, 10**6), st.sampled_from([0, 1, 4, 7.9]))
@settings(max_examples=40)
def test_the_fusion_keeps_its_promise(seed, say):
    rng, fusion = np.random.default_rng(seed), Fusion(say=say)
    objects, _, proposed = crowded(rng, 3, 6)
    promise = fusion.certificate(CARLA, proposed, "street")
    fused = fusion.fuse_with(hostile(rng, objects, proposed), proposed, "street")
    spare = np.ones(len(fused), bool)
    limits = zip(promise.highest, promise.lowest, promise.boxes, promise.labels, strict=True)
    for highest, lowest, box, label in sorted(limits, reverse=True):
        fits = spare & (fused.boxes == box).all(axis=1) & (fused.labels == label)
        assert lowest <= fused.scores[fits.argmax()] <= highest
        spare[fits.argmax()] = False
    assert all(fused.scores[spare] <= [promise.ceilings[k] for k in fused.labels[spare]])


def test_the_bound_is_reached_where_no_boxes_compete():
    apart = [[40 * at, 0, 40 * at + 20, 20] for at in range(4)]
    proposed = detections(apart, [1] * 4, expit([3, 0.5, 0, -3.5]))
    frames = [(Objects.of([apart[0], apart[1], apart[3]], [1] * 3), Objects(), proposed)]
    # The false third overtakes the second, and the last drowns among boxes that RGB invents.
    backing = detections([apart[2], *[[0, 90, 9, 99]] * 5000], [1] * 5001, [1] * 5001)
    assert bound(Fusion(say=1), frames) == pytest.approx((1 + 2 / 3) / 3)
    assert measured(Fusion(say=1), frames, [backing]) == pytest.approx((1 + 2 / 3) / 3, abs=1e-3)
    assert bound(Fusion(say=0), frames) == pytest.approx((1 + 1 + 3 / 4) / 3)


def test_one_frame_without_a_limit_voids_its_class_in_all():
    objects = Objects.of([[0, 0, 9, 9]] * 2, [1, 2])
    both = {
        "boxes": objects.boxes.tolist(),
        "labels": [1, 2],
        "lowest": [0.9] * 2,
        "highest": [1, 1],
    }
    sure, loose = (
        worst_case(Certificate(**both, ceilings=limits), objects)
        for limits in ({1: 0.1, 2: 0.1}, {1: 0.1})
    )
    assert certified_map([sure, sure], CARLA) == 1
    assert certified_map([sure, loose], CARLA) == 0.5
