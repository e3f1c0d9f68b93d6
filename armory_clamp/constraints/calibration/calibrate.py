"""Fitting a profile to clean frames, in memory that does not grow with their number."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import cache_folder
from armory_clamp._support.sampling import spread
from armory_clamp._support.settings import parse
from armory_clamp._support.threads import ordered_map
from armory_clamp.classes import pooled_classes
from armory_clamp.constraints import DCT, HSV, AnyConstraint, ColorAnomaly, Surface
from armory_clamp.constraints.calibration import fitting
from armory_clamp.constraints.calibration.clean_cost import SAMPLE
from armory_clamp.constraints.calibration.default import default_profile
from armory_clamp.constraints.calibration.fitting import Budget
from armory_clamp.constraints.profile import Profile
from armory_clamp.constraints.statistics import Statistics, picture_id
from armory_clamp.datasets.base import Relabelled, Source
from armory_clamp.frame import Frame

log = logging.getLogger(__name__)

Preset = Literal["default", "surface", "strict", "paper"]
PAPER: tuple[AnyConstraint, ...] = (DCT(), HSV(), ColorAnomaly())

# A margin around objects would leave patches beside them uncertified.
STRICT: dict[str, Any] = {"strict": True, "margin": 0}

_FITTED = ("default", "surface", "strict")  # these read depth and labels too
_HELD_BACK = 4  # the last of this many equal parts, since neighbouring frames are alike


def calibrate(
    sources: Sequence[Source],
    recipe: Preset | Sequence[AnyConstraint] = "default",
    budget: Budget | None = None,
    on_frame: Callable[[], None] = lambda: None,
    *,
    detector: Any = None,
    depth_weights: Path | None = None,
    mask_weights: Path | None = None,
) -> Profile:
    """A preset's profile or, for given constraints, theirs with its palette filled in.

    detector: the `Detector` to defend, whose clean accuracy the default must keep.
    depth_weights, mask_weights: its depth model and its mask, in place of the bundled ones.
    """
    profile = _on_pixels(sources, recipe, budget, on_frame)
    if recipe != "default":
        return profile
    return default_profile(profile, sources, detector, depth_weights, mask_weights)


def _on_pixels(
    sources: Sequence[Source],
    recipe: Preset | Sequence[AnyConstraint],
    budget: Budget | None = None,
    on_frame: Callable[[], None] = lambda: None,
) -> Profile:
    classes = pooled_classes([source.classes for source in sources])
    sources = [Relabelled(source, classes) for source in sources]
    budget = (budget or Budget()) if recipe in _FITTED else None
    if budget:
        recipe = _chosen(sources, budget, strict=recipe == "strict")
    constraints = PAPER if isinstance(recipe, str) else recipe
    colours = [c for c in constraints if isinstance(c, ColorAnomaly)]
    totals, fitted_on = {c.bins: np.zeros(c.bins**3, np.int64) for c in colours}, []
    for source in sources:

        def count(index: int, source: Source = source) -> tuple[str, dict[int, np.ndarray]]:
            rgb = source.rgb(index)
            return picture_id(rgb), {colour.bins: colour.count(rgb) for colour in colours}

        ids = []
        for own_id, counts in ordered_map(count, range(len(source))):
            ids.append(own_id)
            for bins, pixels in counts.items():
                totals[bins] += pixels
            on_frame()
        about = {"name": source.name, "frames": len(source), "sha256": source.rgb_digest()}
        fitted_on.append(about | {"pictures": " ".join(ids)})

    fitted = [constraint.model_dump() for constraint in constraints]
    for settings in fitted:
        if "palette" in settings:
            total = totals[settings["bins"]].tolist()
            settings["palette"] = {"frames": sum(map(len, sources)), "pixels": total}
    stored: dict[str, object] = {"constraints": fitted, "fitted_on": fitted_on, "budget": budget}
    stored["classes"] = list(classes.values())
    profile = parse(Profile, stored, "calibration")
    work = partial(Statistics.of, profile.constraints)
    seen = [each for _, each in _sampled(sources, work, rgb_only=not budget)]
    return profile.model_copy(update={"statistics": Statistics.mean(seen)})


def cached_profile(sources: Sequence[Source], recipe: Preset | Sequence[AnyConstraint]) -> Profile:
    """`calibrate`, short of `default_profile`, done once for the same frames, settings and code."""
    folder = cache_folder()
    key = hashlib.sha256(
        repr((recipe, [(each.rgb_digest(), each.classes) for each in sources])).encode()
    )
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        key.update(file.read_bytes())
    for _, beside in _sampled(sources, _beside_rgb) if recipe in _FITTED else ():
        key.update(beside)
    path = folder / f"profile-{key.hexdigest()[:24]}.json"
    try:
        profile = Profile.load(path)
        log.info("Using the cached profile %s", path)
    except InputError:
        profile = _on_pixels(sources, recipe)
        profile.save(path)
        log.info("Fitted and cached the profile %s", path)
    return profile


def _chosen(sources: Sequence[Source], budget: Budget, strict: bool) -> list[AnyConstraint]:
    seen = _sampled(sources, lambda f: (fitting.depth_noise(f), fitting.reference_focal(f)))
    with_depth = [(noise, focal) for _, (noise, focal) in seen if noise]
    noises, focals = [noise for noise, _ in with_depth], [focal for _, focal in with_depth if focal]
    # The profile keeps the camera, for frames that reach it as bare arrays.
    focal = round(float(np.median(focals)), 1) if 0 < len(focals) == len(noises) else None
    if strict and not noises:
        raise InputError("the preset 'strict' needs frames with depth")
    surface = fitting.surface_for(noises, focal) if noises else None
    parts: tuple[list[fitting.Evidence], ...] = [], []
    for is_held_back, found in _sampled(
        sources, partial(fitting.evidence, surface=surface, focal=focal)
    ):
        parts[is_held_back].append(found)

    chosen = fitting.choose(parts[0], parts[1], surface, budget, focal)
    if not strict:
        return chosen
    if not isinstance(chosen[0], Surface):
        raise InputError(
            "the preset 'strict' would erase labelled objects that depth does not show"
        )
    return [chosen[0].model_copy(update=STRICT), *chosen[1:]]


def _sampled[Result](
    sources: Sequence[Source], work: Callable[[Frame], Result], rgb_only: bool = False
) -> Iterator[tuple[bool, Result]]:
    """For frames spread over each source: whether it is held back, and what `work` makes of it."""
    for source in sources:

        def one(index: int, source: Source = source) -> Result:
            return work(Frame("", source.rgb(index)) if rgb_only else source[index])

        indices = spread(len(source), SAMPLE)
        for position, result in enumerate(ordered_map(one, indices)):
            yield position >= len(indices) - len(indices) // _HELD_BACK, result


def _beside_rgb(frame: Frame) -> bytes:
    depth = (
        frame.depth.log_grey().tobytes() + repr(frame.depth.focal).encode() if frame.depth else b""
    )
    labels = frame.objects.boxes.tobytes() + frame.objects.labels.tobytes()
    return hashlib.sha256(depth + labels).digest()
