import logging
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import benchmarks
from armory_clamp.constraints.calibration import calibrate
from armory_clamp.datasets.synthetic import StreetSettings, SyntheticStreets

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
logging.getLogger("numba").setLevel(logging.WARNING)


@pytest.fixture(scope="session")
def real_data():
    return benchmarks.real_data() or pytest.skip(benchmarks.NO_DATA)


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """Armory's outputs and our cache stay out of the real home folder."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HF_HOME", os.getenv("HF_HOME") or str(Path.home() / ".cache/huggingface"))
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    return home


@pytest.fixture(scope="session")
def street():
    return SyntheticStreets()[0]


@pytest.fixture(scope="session")
def small_street():
    return SyntheticStreets(StreetSettings(width=400, height=300))[2]


@pytest.fixture(scope="session")
def profile():
    return calibrate([SyntheticStreets(StreetSettings(size=6), "train")])


@pytest.fixture(scope="session")
def detector():
    from armory_clamp.models.bundled import bundled_detector

    return bundled_detector(device_type="cpu")  # repeats are bit-identical only there
