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


@pytest.mark.parametrize("encoding", ["log", "packed", "metres"])
def test_every_operation_keeps_the_camera(encoding):
    metres = np.full((4, 4), 20.0)
    values = {"log": np.full((4, 4), 80, np.uint8), "packed": pack(metres), "metres": metres}
    depth = Depth.of(values[encoding], encoding, focal=400)
    near, far = depth.limits(1)
    derived = [near, far, near.towards(far, metres / 40), depth.at(metres)]
    derived += [
        depth.with_channels(far.channels()),
        depth.with_noise(0.1, np.random.default_rng(0)),
    ]
    assert {each.focal for each in derived} == {400}


def test_noise_keeps_full_precision_and_leaves_what_is_unknown():
    rng = np.random.default_rng(0)
    noisy = Depth.of(np.array([[0, 2, 20.4]]), "metres").with_noise(1e-4, rng)
    np.testing.assert_allclose(noisy.metres(), [[0, 2, 20.4]], rtol=1e-3)
    clipped = np.uint8([[0, 1, 255]]).repeat(50, axis=0)
    assert np.array_equal(Depth.of(clipped).with_noise(0.3, rng).values, clipped)
