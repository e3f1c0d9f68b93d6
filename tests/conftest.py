import logging
import os
import runpy
import sys
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

import benchmarks
from armory_clamp.constraints.calibration.calibrate import calibrate
from armory_clamp.datasets.synthetic import StreetSettings, SyntheticStreets
from tests.replicas import write_release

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
    return calibrate([SyntheticStreets(StreetSettings(size=6), "train")], "paper")


@pytest.fixture(scope="session")
def detector():
    from armory_clamp.models.bundled import bundled_detector

    return bundled_detector(device_type="cpu")  # repeats are bit-identical only there


@pytest.fixture(scope="session")
def releases(tmp_path_factory):
    """The replica of a release's split, made on first use: its archive and SHA-256."""
    return cache(partial(write_release, tmp_path_factory.mktemp("releases")))


@pytest.fixture(scope="session")
def old_armory():
    """Import one file of Armory 0.14.1, which `make install` puts beside the environment's."""
    root = Path(sys.prefix, "armory-0.14.1/armory")
    if not root.is_dir():
        pytest.skip("Armory 0.14.1 is not installed; `make install` does that")
    return lambda file: SimpleNamespace(**runpy.run_path(str(root / file)))


@pytest.fixture(scope="session")
def default_profile():
    return calibrate([SyntheticStreets(StreetSettings(size=8), "train")])
