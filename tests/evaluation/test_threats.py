"""The engine holds every attack to its threat model, and settings never change that silently."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from armory_clamp import InputError
from armory_clamp.attacks import Threat
from armory_clamp.attacks.catalogue import CATALOGUE
from armory_clamp.evaluation.plan import Plan
from tests.helpers import quick_audit


def attack_that(change):
    """An ART attack that calls `change(x, mask)` on the HxWx6 frame and the patch's pixels."""

    class Mine:
        def __init__(self, estimator):
            pass

        def generate(self, x, y, y_patch_metadata):
            return change(x[0], y_patch_metadata[0]["mask"] > 0)[None]

    return Mine


def one_pixel(x, mask):
    x[0, 0, 0] = x[0, 0, 0] < 0.5
    return x


def nearer(levels):
    return lambda x, mask: x - np.dstack([mask * 0, mask]) * levels / 255


@pytest.mark.parametrize(
    ("change", "threat", "message"),
    [
        (lambda x, mask: x * 0, {}, "left its threat model .* pixels outside its patch"),
        (one_pixel, {}, "changed 1 pixels outside"),
        (lambda x, mask: x + 2 / 255, {}, "pixels outside"),
        (lambda x, mask: x * [1, 1, 1, 0, 0, 0], {"depth_metres": 1}, "pixels outside"),
        (nearer(3), {}, "it moved depth; allow that"),
        (nearer(30), {"depth_metres": 1}, "its bound is 1 m"),
        (lambda x, mask: x * np.nan, {}, "finite frames"),
        (lambda x, mask: x[..., :3], {}, "of shape"),
    ],
)
def test_an_attack_that_leaves_its_threat_model_is_refused(streets, change, threat, message):
    with pytest.raises(InputError, match=message):
        quick_audit(streets[:1], attacks={"mine": attack_that(change)}, threats=[threat])


def test_one_that_keeps_to_it_is_scored_without_its_rounding(streets):
    attacks = {
        "depth": attack_that(nearer(1)),
        "rounding": attack_that(lambda x, mask: x - np.dstack([~mask] * 2) / 255),
    }
    results = quick_audit(streets[:1], attacks=attacks, threats=[{"depth_metres": 3}]).results
    assert len({cell.damage for cell in results.cells}) == 1


@pytest.mark.parametrize("name", [name for name in CATALOGUE if "threat" in CATALOGUE[name]])
def test_a_threat_merges_with_that_of_the_named_attack(name):
    change = {"scale": 0.3} if CATALOGUE[name]["threat"].get("on") == "instances" else {"size": 50}
    entry = Plan(attacks={"mine": {"like": name, "threat": change}}).attacks["mine"]
    assert entry.threat == Threat(**CATALOGUE[name]["threat"], **change)


@pytest.mark.parametrize("shape", [{"turn": 30}, {"split": True}, {"turn": -90, "split": True}])
def test_a_turned_or_split_patch_keeps_its_sites_mask_and_depth_bound(small_street, shape):
    site = small_street.site
    hidden = site.footprint() & (np.arange(300) < site.corners[:, 1].mean())[:, None]
    frame = replace(small_street, site=replace(site, visible=~hidden, depth_bound=0.25))
    staged = Threat(**shape, depth_metres="dataset").staged(frame).site
    assert staged.footprint().any()
    assert not staged.footprint()[hidden].any()
    assert staged.depth_bound == 0.25


def test_every_attack_runs_under_a_threat_that_lets_it_move_depth(streets):
    names = ["dpatch", "grayscale", "clamping", "noise", "pgd"]
    results = quick_audit(streets[:1], None, names, threats=[{"depth_metres": 1}], steps=1).results
    assert results.verdicts[0].attacks == names


def test_attacks_without_steps_run_under_check(run, write_study, tmp_path):
    Image.new("RGB", (8, 8), "red").save(tmp_path / "red.png")
    picture = {"name": "ImagePatch", "kwargs": {"path": "red.png"}}
    write_study(attacks={"picture": picture, "noise": "noise"}, max_iter=7, defenses={})
    assert run("run study.json -o out --check") == 0


def test_a_universal_patch_is_refused_frames_that_are_scored(streets, tmp_path):
    def audit(scored, store):
        attacks = {"one": {"like": "universal", "kwargs": {"size": 16}}}
        return quick_audit(scored, None, attacks, fit_on=streets[:1], records=tmp_path / store)

    assert audit(streets[1:2], "used").results.complete
    renamed = replace(streets[0], name="another name")
    for store in ("used", "empty"):  # in the first, the patch is already fitted
        with pytest.raises(InputError, match="is scored, so no attack may be fitted on it"):
            audit([streets[1], renamed], store)
    assert not (tmp_path / "empty").exists()
