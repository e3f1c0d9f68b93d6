"""What a profile remembers of its clean frames, to tell when others are unlike them."""

import hashlib
from collections.abc import Sequence

import numpy as np
from pydantic import Field

from armory_clamp._support.settings import Settings
from armory_clamp.constraints import ColorAnomaly, Constraint
from armory_clamp.constraints.pipeline import clamp
from armory_clamp.frame import Frame

_COLOURS = ColorAnomaly(bins=8)
_UNSEEN = 0.2  # the share of pixels in colours that the clean frames lacked
_FACTOR, _FLOOR = 3, 0.005


class Statistics(Settings):
    """Means over frames: the share that each constraint flags, and each coarse colour's share."""

    flagged: dict[str, float]
    colours: tuple[float, ...] = Field(min_length=512, max_length=512, repr=False)

    @classmethod
    def of(cls, constraints: Sequence[Constraint], frame: Frame) -> Statistics:
        pixels = frame.rgb.size / 3
        _, replaced = clamp(constraints, frame.rgb, frame.depth)
        flagged = {
            each.kind: int(np.count_nonzero(each.mask)) / pixels
            for each, constraint in zip(replaced, constraints, strict=True)
            if constraint.changes_pixels and (frame.depth or each.kind != "surface")
        }
        return cls(flagged=flagged, colours=(_COLOURS.count(frame.rgb) / pixels).tolist())

    @classmethod
    def mean(cls, frames: Sequence[Statistics]) -> Statistics:
        kinds = dict.fromkeys(kind for frame in frames for kind in frame.flagged)
        shares = {k: [frame.flagged[k] for frame in frames if k in frame.flagged] for k in kinds}
        return cls(
            flagged={kind: round(float(np.mean(own)), 6) for kind, own in shares.items()},
            colours=np.mean([frame.colours for frame in frames], axis=0).round(4).tolist(),
        )

    def shifts(self, other: Statistics) -> list[str]:
        """The ways in which `other` is unlike these."""
        found = []
        for kind, share in other.flagged.items():
            usual = self.flagged.get(kind, share)
            too_many = share > _FACTOR * usual + _FLOOR
            if too_many or (kind == "surface" and share < usual / _FACTOR):
                found.append(f"`{kind}` flags {share:.1%} of their pixels, against {usual:.1%}")
        unseen = np.dot(other.colours, np.array(self.colours) == 0)
        if unseen > _UNSEEN:
            found.append(f"{unseen:.0%} of their pixels have colours it never saw")
        return found


def picture_id(rgb: np.ndarray) -> str:
    """The same for a picture under any name, and in any lossless format."""
    return hashlib.sha256(np.ascontiguousarray(rgb).data).hexdigest()[:12]
