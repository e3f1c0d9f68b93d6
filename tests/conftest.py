import json
import logging
import os
import runpy
import shlex
import sys
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

import benchmarks
from armory_clamp import cli
from armory_clamp.constraints.calibration.calibrate import calibrate
from armory_clamp.datasets.synthetic import StreetSettings, SyntheticStreets
from tests.helpers import write_coco
from tests.replicas import write_release

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hugging Face hands this to a socket, which refuses more than 24 days.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.getenv("HF_HUB_ETAG_TIMEOUT", "10")), 10**6))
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


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Run `armory-clamp` in `tmp_path`. Returns its status, or the message that it exits with."""
    monkeypatch.chdir(tmp_path)
    logger = logging.getLogger("armory_clamp")
    level = logger.level

    def run(line):
        monkeypatch.setattr(sys, "argv", ["armory-clamp", *shlex.split(line)])
        with pytest.raises(SystemExit) as stop, mock.patch.dict(os.environ):  # `run` hides GPUs
            cli.main()
        return stop.value.code

    yield run
    logger.setLevel(level)


@pytest.fixture
def write_study(tmp_path, streets):
    """Writes `study.json`, of eight records on the folder `data`, with changes to its settings."""
    write_coco(tmp_path / "data", streets[:2])

    def write(model=(), **settings):
        config = json.loads((Path(__file__).parents[1] / "scenarios/regression.json").read_text())
        config["dataset"] = {"module": "armory_clamp.plugin", "name": "coco_folder", "path": "data"}
        config["model"] |= dict(model)
        plan = {
            "defenses": {"jpeg": "armory_clamp.baselines.JPEG"},
            "attacks": ["noise"],
            "threats": [{"size": 48}],
        }
        config["scenario"]["kwargs"] = plan | settings
        (tmp_path / "study.json").write_text(json.dumps(config))

    write()
    return write


@pytest.fixture(scope="session")
def street():
    return SyntheticStreets()[0]


@pytest.fixture(scope="session")
def small_street():
    return SyntheticStreets(StreetSettings(width=400, height=300))[2]


@pytest.fixture(scope="session")
def streets():
    """Six scenes that are quick to attack."""
    return list(SyntheticStreets(StreetSettings(size=6, width=320, height=240)))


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
def surface_profile():
    return calibrate([SyntheticStreets(StreetSettings(size=8), "train")], "surface")


@pytest.fixture(scope="session")
def default_profile():
    return calibrate([SyntheticStreets(StreetSettings(size=8), "train")])
