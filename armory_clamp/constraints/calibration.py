"""Fitting a profile to clean frames, in one streaming pass."""

import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from armory_clamp import __version__
from armory_clamp.constraints import DCT, HSV, AnyConstraint, ColorAnomaly
from armory_clamp.constraints.profile import FittedOn, Profile
from armory_clamp.errors import InputError
from armory_clamp.settings import parse
from armory_clamp.threads import ordered_map

log = logging.getLogger(__name__)

PRESETS: dict[str, tuple[AnyConstraint, ...]] = {"paper": (DCT(), HSV(), ColorAnomaly())}


class Pictures(Protocol):
    """What calibration needs of a dataset."""

    @property
    def name(self) -> str: ...
    def __len__(self) -> int: ...
    def rgb(self, index: int) -> np.ndarray: ...
    def rgb_digest(self) -> str: ...


def calibrate(
    sources: Sequence[Pictures],
    constraints: Sequence[AnyConstraint] = PRESETS["paper"],
    on_frame: Callable[[], None] = lambda: None,
) -> Profile:
    colours = [c for c in constraints if isinstance(c, ColorAnomaly)]
    totals = {c.bins: np.zeros(c.bins**3, np.int64) for c in colours}
    for source in sources if colours else ():

        def count(index: int, source: Pictures = source) -> dict[int, np.ndarray]:
            rgb = source.rgb(index)
            return {colour.bins: colour.count(rgb) for colour in colours}

        for counts in ordered_map(count, range(len(source))):
            for bins, pixels in counts.items():
                totals[bins] += pixels
            on_frame()

    fitted = [constraint.model_dump() for constraint in constraints]
    for settings in fitted:
        if "palette" in settings:
            total = totals[settings["bins"]].tolist()
            settings["palette"] = {"frames": sum(map(len, sources)), "pixels": total}
    fitted_on = [FittedOn(name=s.name, frames=len(s), sha256=s.rgb_digest()) for s in sources]
    return parse(Profile, {"constraints": fitted, "fitted_on": fitted_on}, "calibration")


def cached_profile(sources: Sequence[Pictures], constraints: Sequence[AnyConstraint]) -> Profile:
    """`calibrate`, done once for the same pictures and settings."""
    folder = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "armory-clamp")
    key = [__version__, *(c.model_dump_json() for c in constraints)]
    key += [source.rgb_digest() for source in sources]
    path = folder / f"profile-{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.json"
    try:
        profile = Profile.load(path)
        log.info("Using the cached profile %s", path)
    except InputError:
        profile = calibrate(sources, constraints)
        profile.save(path)
        log.info("Fitted and cached the profile %s", path)
    return profile
