"""Each attack aimed at a constraint must break a weakened version of it, or it shows nothing.

Another CPU's rounding sends an attack down another path, so each bound needs a wide margin.
"""

from dataclasses import replace

import numpy as np
import pytest

from armory_clamp.attacks import ComposedPatch
from armory_clamp.attacks.catalogue import CATALOGUE
from armory_clamp.attacks.threats import Threat
from armory_clamp.defenses import defend
from armory_clamp.depth import Depth
from armory_clamp.frame import Frame
from armory_clamp.site import PatchSite
from tests.helpers import score_frame, square

# Lengths are given for 800x600, and this frame is a quarter as wide.
SURFACE = {"kind": "surface", "cell": 24, "focal": 1600, "min_area": 0.5}
BOXES = {"kind": "boxes", "surface": SURFACE}


@pytest.fixture(scope="module")
def wall():
    """A grey wall at 20 m, with a ragged hedge before it, just right of the patch."""
    metres = np.full((150, 200), 20, np.float32)
    metres[:, 124:] = np.random.default_rng(0).uniform(10, 16, (50, 19)).repeat(3, 0).repeat(4, 1)
    site = PatchSite.from_metadata({"gs_coords": square(34, 30, 88)}, (150, 200))
    return Frame("", np.full((150, 200, 3), 110, np.uint8), Depth(metres, "metres"), site=site)


def hallucinations(detector, frame, name, constraints, threat=None, **settings):
    entry = CATALOGUE[name]
    frame = Threat(**threat or entry.get("threat", {})).staged(frame)
    defended = defend(detector, constraints=constraints)
    attack = ComposedPatch(defended, **entry["kwargs"] | {"max_iter": 20} | settings)
    x = attack.generate(frame.as_input()[None], [vars(frame.objects)], [frame.site.to_metadata()])
    return score_frame(frame.objects, defended.predict(x)[0]).hallucinations


def test_exact_gradients_break_light_smoothing_that_the_identity_does_not(detector, wall):
    light = [SURFACE | {"cell": 16}]
    exact = hallucinations(detector, wall, "colour", light)
    assert exact >= 5
    assert exact > hallucinations(detector, wall, "colour", light, backward="identity")
    assert hallucinations(detector, wall, "colour", [*light, BOXES]) == 0


def test_blobs_break_heavy_smoothing_without_the_box_constraint(detector, wall):
    assert hallucinations(detector, wall, "blobs", [SURFACE]) >= 1
    assert hallucinations(detector, wall, "blobs", [SURFACE, BOXES]) == 0


def test_lures_reach_nearby_relief_where_a_plain_grid_does_not(detector, wall):
    weak = [BOXES | {"max_surface": 1, "min_outline": 0.2}]
    thorough = {"cell": 14, "max_iter": 40}
    lured = hallucinations(detector, wall, "lure", weak, **thorough)
    assert lured >= 3
    assert lured > hallucinations(detector, wall, "colour", weak, **thorough)


def test_a_patch_across_the_masks_border_gets_through(detector, wall):
    assert hallucinations(detector, wall, "border", [SURFACE, BOXES]) >= 3


def test_roughened_depth_lifts_the_mask(detector, wall):
    near = replace(wall, depth=Depth(wall.depth.values / 2, "metres"))
    assert hallucinations(detector, near, "rough", [SURFACE | {"min_area": 0}, BOXES]) >= 5


def test_the_penalty_keeps_a_patch_under_the_texture_threshold(detector, wall):
    texture, loud = [{"kind": "texture", "width": 60}], {"resolution": 1, "max_iter": 30}
    careful = hallucinations(detector, wall, "colour", texture, **loud)
    assert careful >= 5
    assert careful > hallucinations(detector, wall, "colour", texture, evasion=0, **loud)
