"""A start for attacks on depth: the shapes of objects, carved into the patch as far as allowed.

A hardened depth model learns to ignore noise, so its gradient alone seldom finds such shapes.
"""

from dataclasses import replace
from functools import cache

import cv2
import numpy as np
from numpy.random import Generator

from armory_clamp.attacks import goals
from armory_clamp.attacks.renderer import Renderer
from armory_clamp.datasets.rendered.carving import figure
from armory_clamp.datasets.rendered.stock import Stock
from armory_clamp.defenses.defended import Defended
from armory_clamp.defenses.view import to_tensor
from armory_clamp.ground import find_ground

_TRIES = 60


def sculpted(renderer: Renderer, detector: Defended, rng: Generator) -> np.ndarray:
    """The patch's hxw depth, from 0 (as near as allowed) to 1 (as far).

    Each try adds one person, vehicle or light, which stays if the defense then proposes more.
    """
    clean, site = renderer.clean, renderer.site
    assert clean.depth
    depth, shown = clean.depth, site.footprint()
    nearest, farthest = (each.metres() for each in depth.limits(site.depth_bound or 0))
    known = goals.proposed(detector, clean)
    known = known[known.scores > 0.3]

    def worth(metres: np.ndarray) -> float:
        channels = np.where(shown[..., None], depth.at(metres).channels(), depth.channels())
        moved = depth.with_channels(channels)
        view = replace(
            clean, depth_channels=to_tensor(channels, renderer.device), known_depth=moved
        )
        found = goals.proposed(detector, view)
        return float(np.square(found.scores[~(found.overlaps(known) > 0.4).any(axis=1)]).sum())

    # Pushed back, the rest of the patch makes a shape stand out twice as far.
    best, most = depth.metres(), worth(depth.metres())
    figures = np.full(shown.shape, np.inf, np.float32)
    ground, focal = find_ground(depth.log_grey()), depth.focal or max(shown.shape)
    for _ in range(_TRIES):
        more = np.minimum(figures, figure(_stock(), nearest, shown, ground, focal, rng))
        behind = farthest if rng.random() < 0.6 else depth.metres()
        tried = np.minimum(more, behind).clip(nearest, farthest)
        if (gained := worth(tried)) > most + 0.01:
            best, most, figures = tried, gained, more
    shares = np.log(best / nearest) / np.maximum(np.log(farthest / nearest), 1e-6)
    places = renderer.places().astype(np.float32)
    return cv2.remap(shares, places, None, cv2.INTER_NEAREST, None, cv2.BORDER_REPLICATE)


@cache
def _stock() -> Stock:
    return Stock.make(np.random.default_rng(0), count=16)
