"""Whether a profile may be scored on some frames, and whether it suits them."""

from collections.abc import Sequence

from armory_clamp._support.errors import InputError
from armory_clamp.constraints import Boxes, Surface
from armory_clamp.constraints.profile import Profile
from armory_clamp.constraints.statistics import Statistics, picture_id
from armory_clamp.frame import Frame

SAMPLE = 16  # frames that are enough for `suitability_warnings`
_LEAST_SURFACE = 0.02


def profile_warnings(profile: Profile) -> list[str]:
    """What is wrong with a profile on any frames."""
    share = profile.statistics.flagged.get("surface", 1) if profile.statistics else 1
    if share >= _LEAST_SURFACE:
        return []
    return [
        f"`surface` covers {share:.1%} of the frames that it was fitted on, so it protects next to "
        "nothing. Check the depth's encoding and scale; depth that is sparse, or nearer than "
        "3.4 m, holds no surface."
    ]


def suitability_warnings(profile: Profile, frames: Sequence[Frame]) -> list[str]:
    """The ways in which a profile does not suit a sample of clean frames."""
    found = profile_warnings(profile)
    idle = [c.kind for c in profile.constraints if isinstance(c, Surface | Boxes)]
    if idle and any(frame.depth is None for frame in frames):
        found.append(f"These frames lack depth, which leaves {' and '.join(idle)} idle.")
    if profile.statistics and frames:
        seen = Statistics.mean([Statistics.of(profile.constraints, frame) for frame in frames])
        if shifts := profile.statistics.shifts(seen):
            found.append(
                f"These frames are unlike those that the profile was fitted on: "
                f"{'; '.join(shifts)}. Calibrate on frames like them."
            )
    return found


def refuse_if_fitted_on(profile: Profile, frame: Frame) -> None:
    """Raise an `InputError` if the profile was fitted on this picture, under any name."""
    own_id = picture_id(frame.rgb)
    for source in profile.fitted_on:
        if own_id in source.pictures:
            raise InputError(
                f"{frame.name}: the profile was fitted on this frame, in {source.name}, "
                "so scoring it would flatter the defense; fit on other frames"
            )
