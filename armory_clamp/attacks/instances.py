"""One patch on every instance of a class."""

import numpy as np

from armory_clamp.frame import Frame
from armory_clamp.site import SQUARE, PatchSite, RepeatedSite

_RAISED = 0.1  # of the box's height, above its centre: a person's chest
_LEAST_SPAN = 0.1  # pixels between corners, so that the smallest square still has a perspective


def site_on_instances(frame: Frame, label: int, scale: float) -> PatchSite:
    """An upright square on each object with this label; its footprint is empty if there is none.

    A square's side is `scale` times its box's diagonal, and its centre lies a tenth of the box's
    height above the box's. Where squares overlap, the larger is in front.
    """
    boxes = frame.objects.boxes[frame.objects.labels == label].astype(np.float64)
    sizes = boxes[:, 2:] - boxes[:, :2]
    # Boxes run along the edges of pixels, and a site's corners are the centres of its outermost.
    centres = boxes[:, :2] + sizes * (0.5, 0.5 - _RAISED) - 0.5
    spans = np.maximum(scale * np.hypot(*sizes.T) - 1, _LEAST_SPAN)
    squares = centres[:, None] + spans[:, None, None] * SQUARE
    largest_first = np.argsort(-spans, kind="stable")
    return RepeatedSite.of(squares[largest_first], np.ones(frame.rgb.shape[:2], bool))
