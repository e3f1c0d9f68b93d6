"""Every form of defense and attack in docs/extending.md, taken from the page and audited."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from art.attacks.attack import EvasionAttack
from torch.nn.functional import interpolate

from armory_clamp import Defense, InputError
from armory_clamp.attacks import ComposedPatch
from armory_clamp.attacks.objectives import Fabrication
from armory_clamp.attacks.optimisers import Optimiser
from armory_clamp.defenses import BoxTransform, View
from armory_clamp.site import PatchSite
from tests.helpers import defined, example, quick_audit

FORMS = ["Blur", "NoSpecks", "MirrorAgrees", "Roughness"]
LARGE = [{"size": 64}]


class Mirrored(Defense):
    def detect(self, detector, view):
        found = detector.detect(view.rgb.flip(3))
        return replace(found, boxes=mirror(view).back(found.boxes))


class Enlarged(Defense):
    def detect(self, detector, view):
        found = detector.detect(interpolate(view.rgb, scale_factor=1.25, mode="bilinear"))
        return replace(found, boxes=found.boxes / 1.25)


class MirroredPixels(Defense):
    def pixels(self, view):
        return View(view.rgb.flip(3), transform=mirror(view))


def mirror(view):
    return BoxTransform.of((-1, 1), (view.rgb.shape[3], 0))


@pytest.fixture(scope="module")
def audited(streets):
    defenses = {"none": None} | {name: getattr(defined(name), name)() for name in FORMS}
    defenses |= {kind.__name__: kind() for kind in (Mirrored, Enlarged, MirroredPixels)}
    attacks = ["noise", "coarse"]
    return quick_audit(streets[:2], defenses, attacks, threats=LARGE, steps=10, resume=False)


@pytest.mark.parametrize("name", FORMS)
def test_each_form_takes_under_15_lines(name):
    assert len(example(name).splitlines()) < 15


@pytest.mark.parametrize("name", ["none", *FORMS, "Mirrored", "Enlarged", "MirroredPixels"])
def test_the_attack_does_damage_through_each_form_and_on_windows(audited, name):
    worst, cell = audited.worst_case(name), partial(audited.results.cell, name)
    assert worst.clean_map > 0.7
    assert worst.map < worst.clean_map - 0.15
    assert cell("coarse").damage > cell("noise").damage + 4
    assert cell("coarse").course.paths == ["windowed"]
    assert not {"zero gradients", "erased patch"} & {each.kind for each in worst.findings}


def test_each_form_does_what_the_page_says(audited):
    rows = audited.to_dataframe().set_index(["defense", "attack"])
    invented = rows.xs("clean", level="attack")["hallucinations_per_image"]
    assert max(invented["NoSpecks"], invented["MirrorAgrees"]) < invented["none"]
    assert audited.results.cell("Blur", "clean").pixels_changed["all"].outside_patch > 10_000


def test_an_alarm_catches_noise_but_not_an_attack_that_knows_it(audited):
    rates = {
        cell.attack: cell.alarm_rate
        for cell in audited.results.cells
        if cell.defense == "Roughness"
    }
    assert rates == {"clean": 0, "noise": 1, "coarse": 0}
    assert audited.worst_case("Roughness").detection_rate == 0
    assert audited.worst_case("Blur").detection_rate is None
    assert "false-alarm rate" in repr(audited)


def test_an_alarms_threshold_follows_its_false_alarm_rate(streets):
    alarm = {"alarm": defined("Roughness").Roughness()}
    result = quick_audit(streets[:4], alarm, false_alarm_rate=0.5)
    assert result.results.defenses[-1].false_alarm_rate == 0.5
    assert result.results.cell("alarm", "clean").alarm_rate == 0.5
    worst = result.worst_case("alarm")
    assert (worst.detection_rate, worst.map) == (1, worst.clean_map)


def test_an_alarm_without_a_gradient_is_reported(streets):
    class Opaque(defined("Roughness").Roughness):
        def alarm(self, view, found):
            return super().alarm(view, found).item()

    findings = quick_audit(streets[:1], [Opaque()], ["coarse"]).worst_case("Opaque").findings
    assert "alarm without a gradient" in {finding.kind for finding in findings}


def test_a_module_a_function_and_an_art_preprocessor_score_alike(streets):
    def blur(x):
        return torch.nn.functional.avg_pool2d(x, 3, stride=1, padding=1)

    forms = {"module": defined("Blur").Blur(), "art": defined("ArtBlur").ArtBlur(), "plain": blur}
    results = quick_audit(streets[:1], forms, ["coarse"]).results
    damage = {results.cell(name, "coarse").damage for name in forms}
    assert len(damage) == 1
    assert results.cell("art", "clean").damage != results.cell("none", "clean").damage


def test_a_users_objective_and_optimiser_are_objects(streets):
    class Still(Optimiser):
        def direction(self, gradient):
            return torch.zeros_like(gradient)

    page = defined("crowd")
    attacks = {
        "crowd": page.attack,
        "still": ComposedPatch(objective=page.crowd, step=Still()),
        "torch": ComposedPatch(
            objective=Fabrication(), step=torch.optim.RMSprop, max_iter=5, learning_rate=0.05
        ),
    }
    results = quick_audit(streets[:1], attacks=attacks, threats=LARGE).results
    cells = {name: results.cell("none", name) for name in attacks}
    assert cells["crowd"].course.loss_names == ["crowd"]
    assert min(cells["crowd"].damage, cells["torch"].damage) > cells["still"].damage + 0.5


def test_they_are_dotted_paths_in_a_config(streets, tmp_path, monkeypatch):
    (tmp_path / "my_attack.py").write_text(example("crowd"))
    monkeypatch.syspath_prepend(tmp_path)
    named = {"objective": "my_attack.crowd", "step": "my_attack.Clipped"}
    page = defined("crowd")
    attacks = {
        "named": {"name": "ComposedPatch", "kwargs": named, "use_label": True},
        "given": ComposedPatch(objective=page.crowd, step=page.Clipped()),
    }
    named, given = map(
        partial(quick_audit(streets[:1], attacks=attacks).results.cell, "none"), attacks
    )
    assert named.course == given.course


class Black(EvasionAttack):
    _estimator_requirements = ()

    def __init__(self, estimator):
        super().__init__(estimator=estimator)

    def generate(self, x, y=None, y_patch_metadata=None):
        x[0, PatchSite.from_metadata(y_patch_metadata[0], x.shape[1:3]).footprint(), :3] = 0
        return x


def test_a_users_art_attack_is_a_class_or_an_object(streets, detector):
    results = quick_audit(streets[:1], attacks={"class": Black, "object": Black(detector)}).results
    damage = [results.cell("none", name).damage for name in ("class", "object", "clean")]
    assert damage[0] == damage[1] != damage[2]


class Forgetful(Defense):
    def boxes(self, found, view):
        return found.boxes


class Misspelt(Defense):
    def box(self, found, view):
        return found


@pytest.mark.parametrize(
    ("defense", "message"),
    [
        (Forgetful(), "gave a ndarray, not `Detections`"),
        (Misspelt(), "overrides none of pixels, boxes, detect, alarm"),
        (Forgetful, r"is a class; pass an instance"),
        (lambda x: x[..., ::2, ::2], "must say where boxes move"),
        (lambda x: x.numpy(), "gave a ndarray, not a tensor"),
        (lambda x: x.mean(dim=1), "1x3xHxW"),
        (lambda x: x.no_such_method(), "AttributeError"),
        (lambda x: x * 255, "0-1"),
        (lambda x: x * torch.nan, "NaN"),
        (3, "is not a defense"),
    ],
)
def test_a_wrong_defense_is_named_before_any_record(streets, tmp_path, defense, message):
    with pytest.raises(InputError, match=rf"defenses\.mine: .*{message}"):
        quick_audit(streets[:1], {"mine": defense}, records=tmp_path / "records")
    assert not (tmp_path / "records").exists()
