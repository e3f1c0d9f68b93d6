"""Whether a profile may be scored on some frames, and whether it suits them."""

from armory_clamp._support.errors import InputError
from armory_clamp.constraints import Boxes, Surface
from armory_clamp.constraints.profile import Profile
from armory_clamp.constraints.statistics import Statistics, picture_id
from armory_clamp.frame import Frame

_SAMPLE = 16
_LEAST_SURFACE = 0.02


def profile_warnings(profile: Profile) -> list[str]:
    share = profile.statistics.flagged.get("surface", 1) if profile.statistics else 1
    return [
        f"`surface` covers {share:.1%} of the frames that it was fitted on, so it protects next to "
        "nothing. Check the depth's encoding and scale; depth that is sparse, or nearer than "
        "3.3 m, holds no surface."
    ] * (share < _LEAST_SURFACE)


class Suitability:
    """Show it each of `count` clean frames, and then ask for `warnings`."""

    def __init__(self, profile: Profile, count: int) -> None:
        self.profile, self._stride = profile, -(-count // _SAMPLE)
        self._sources = {id_: each.name for each in profile.fitted_on for id_ in each.picture_ids()}
        self._sampled: list[Statistics] = []
        self._lacks_depth = False

    def refuse_if_fitted_on(self, frame: Frame) -> None:
        if self._sources and (source := self._sources.get(picture_id(frame.rgb))):
            raise InputError(
                f"{frame.name}: the profile was fitted on this frame, in {source}, "
                "so scoring it would flatter the defense; fit on other frames"
            )

    def observe(self, index: int, frame: Frame) -> None:
        self._lacks_depth |= frame.depth is None
        if self.profile.statistics and index % self._stride == 0:
            self._sampled.append(Statistics.of(self.profile.constraints, frame))

    def warnings(self) -> list[str]:
        found, usual = profile_warnings(self.profile), self.profile.statistics
        idle = [c.kind for c in self.profile.constraints if isinstance(c, Surface | Boxes)]
        if idle and self._lacks_depth:
            found.append(f"These frames lack depth, which leaves {' and '.join(idle)} idle.")
        if usual and self._sampled and (shifts := usual.shifts(Statistics.mean(self._sampled))):
            found.append(
                f"These frames are unlike those that the profile was fitted on: "
                f"{'; '.join(shifts)}. Calibrate on frames like them."
            )
        return found
