import numpy as np
import pytest

from armory_clamp._support.files import read_array
from armory_clamp.depth import Depth
from tests.helpers import pack


def test_encodings_agree():
    metres = np.geomspace(4, 900, 64 * 64).reshape(64, 64)
    packed, exact = Depth.of(pack(metres)), Depth.of(metres, "metres")
    assert packed.encoding == "packed"
    np.testing.assert_allclose(packed.metres(), metres, atol=2e-4)
    assert abs(packed.log_grey().astype(int) - exact.log_grey()).max() <= 1
    log = Depth.of(exact.channels())
    assert log.encoding == "log"
    np.testing.assert_allclose(log.metres(), metres, rtol=0.012)


def test_holes_read_as_the_far_plane():
    assert Depth.of(np.array([[0, np.nan, np.inf]]), "metres").log_grey().tolist() == [[255] * 3]


def test_recognition_survives_sky_and_perturbation():
    metres = np.full((64, 64), 1000.0)
    metres[56:] = np.linspace(5, 50, 64)
    assert Depth.of(pack(metres)).encoding == "packed"
    grey = Depth.of(metres, "metres").channels() + np.random.default_rng(0).integers(
        -3, 4, (64, 64, 3)
    )
    assert Depth.of(grey.clip(0, 255).astype(np.uint8)).encoding == "log"


@pytest.mark.parametrize(("name", "encoding"), [("street", "log"), ("overhead", "packed")])
def test_armorys_own_depth_is_recognised(real_data, name, encoding):
    assert Depth.of(read_array(real_data / f"armory-frames/{name}_depth.png")).encoding == encoding
