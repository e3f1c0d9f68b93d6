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
from armory_clamp.datasets.rendered.camera import Camera, DepthBuffer
from armory_clamp.datasets.rendered.stock import Stock
from armory_clamp.defenses.defended import Defended
from armory_clamp.defenses.view import to_tensor
from armory_clamp.depth import Depth
from armory_clamp.ground import Ground, find_ground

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
    ground = find_ground(depth.log_grey())
    for _ in range(_TRIES):
        more = np.minimum(figures, _figure(depth, ground, nearest, shown, rng))
        behind = farthest if rng.random() < 0.6 else depth.metres()
        tried = np.minimum(more, behind).clip(nearest, farthest)
        if (gained := worth(tried)) > most + 0.01:
            best, most, figures = tried, gained, more
    shares = np.log(best / nearest) / np.maximum(np.log(farthest / nearest), 1e-6)
    height, width = renderer.shape
    grid = np.dstack(np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height)))
    places = renderer.in_frame(grid).astype(np.float32)
    return cv2.remap(shares, places, None, cv2.INTER_NEAREST, None, cv2.BORDER_REPLICATE)


def _figure(
    depth: Depth, ground: Ground | None, nearest: np.ndarray, shown: np.ndarray, rng: Generator
) -> np.ndarray:
    """HxW metres, infinite but for one object at a pixel of the patch, of about its true size."""
    row, column = rng.choice(np.argwhere(shown)).tolist()
    metres, stock = float(nearest[row, column]), _stock()
    kind = (stock.people, stock.cars, stock.two_wheelers, stock.lights)[rng.choice([0, 0, 1, 2, 3])]
    mesh = kind[rng.integers(len(kind))]
    middle = mesh.vertices[mesh.faces[mesh.parts == 1]].mean(axis=(0, 1))
    # Small ones fit where the ground is near, and the network may take them for distant.
    size = rng.choice([1, rng.uniform(0.25, 1)])
    focal = depth.focal or max(shown.shape)
    if ground and ground.down > 0 and kind is not stock.lights and rng.random() < 0.6:
        feet = (1 / metres - ground.inverse_metres(column, 0)) / ground.down
        row = feet - middle[1] * size * focal / metres
    buffer = DepthBuffer(Camera(focal, (column, row), 0.001), shown.shape)
    buffer.inverse[:] = 0  # no ground
    place = (0, 0, metres + 0.3 * size)
    buffer.draw(mesh.moved(-middle), place, rng.uniform(0, 2 * np.pi), size, see_through=False)
    with np.errstate(divide="ignore"):
        return 1 / buffer.inverse


@cache
def _stock() -> Stock:
    return Stock.make(np.random.default_rng(0), count=16)
