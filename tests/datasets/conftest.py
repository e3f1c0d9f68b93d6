from dataclasses import replace

import pytest

from armory_clamp.datasets.synthetic import StreetSettings, SyntheticStreets


@pytest.fixture(scope="session")
def streets():
    """Five small frames of different scenes, named a to e, without sites."""
    drawn = SyntheticStreets(StreetSettings(size=5, width=320, height=240))
    return [replace(frame, name=n, site=None) for n, frame in zip("abcde", drawn, strict=True)]
