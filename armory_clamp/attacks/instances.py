"""One patch on every instance of a class."""

from armory_clamp.frame import Frame
from armory_clamp.site import PatchSite


def site_on_instances(frame: Frame, label: int, scale: float) -> PatchSite:
    raise NotImplementedError
