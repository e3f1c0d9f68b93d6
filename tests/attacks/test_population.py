"""The patches that a mask is trained against."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from armory_clamp import load_data, load_detector
from armory_clamp._support.files import write_png
from armory_clamp.attacks.population import Population, Temper
from armory_clamp.constraints.mask import BUNDLED_MASK
from armory_clamp.datasets.patch_bank import SINGLE, UNIVERSAL, PatchBank
from armory_clamp.defenses.adapt import as_defended
from armory_clamp.evaluation.setup import matched
from armory_clamp.models.mask.network import MaskNetwork
from armory_clamp.models.weights import restored

EAGER = Temper(goal=1, aim=-3, learning_rate=0.1, invents=1, level=1)


@pytest.fixture(scope="module")
def fitted(real_data):
    """Patches with these tempers, after some steps on one photo of a large person."""
    yolo = load_detector(real_data / "yolo-fastest/yolo-fastest-1.1.cfg", letterbox=True)
    detector, photos, _ = matched(as_defended(yolo), load_data(real_data / "coco128"), ["person"])
    frame = next(f for f in photos if len(boxes := f.objects.boxes) == 1 and np.ptp(boxes) > 400)

    def fit(tempers, steps, segmenter=None):
        population = Population([frame], detector.detector, len(tempers), np.random.default_rng(0))
        for index, temper in enumerate(tempers):
            population.restart(index, None, temper)
        for _ in range(steps):
            population.step(segmenter)
        return population

    return fit


def test_a_patch_does_harm_unless_its_step_is_zero(fitted):
    moving, still = fitted([EAGER, replace(EAGER, learning_rate=0)], 50).harm.tolist()
    assert moving > abs(still) + 0.015


def test_a_patch_that_aims_low_rouses_the_mask_less(fitted):
    mask = restored(MaskNetwork, BUNDLED_MASK, MaskNetwork.kind)
    mask.requires_grad_(False).to("cuda" if torch.cuda.is_available() else "cpu")
    careful, careless = fitted([replace(EAGER, aim=-20), replace(EAGER, aim=50)], 15, mask).logit
    assert careful < careless - 0.5


def test_a_bank_draws_both_kinds_alike_and_overwrites_no_file(tmp_path):
    dark, light = (np.full((4, 4, 3), level, np.uint8) for level in (0, 255))
    write_png(tmp_path / f"00001-{SINGLE}.png", dark)
    bank = PatchBank(tmp_path, np.random.default_rng(0))
    bank.add(dark, SINGLE, is_finished=True)
    for _ in range(50):
        bank.add(light, UNIVERSAL)
    assert len(list(tmp_path.iterdir())) == 2
    assert np.mean(bank.draw(400)) == pytest.approx(127, abs=25)
    assert not np.any(bank.draw(9, SINGLE))
