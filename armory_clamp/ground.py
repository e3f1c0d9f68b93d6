"""The ground in a depth map, found without knowing the camera."""

from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from armory_clamp.depth import log_to_metres

_GRID = 24, 32
_TRIES = 160
_TOLERANCE = 0.03  # of the distance: a little over one level of log depth
_MOST_ROLL = 0.15
_LEAST_SHARE = 0.03
_NO_HORIZON = 0.15  # inverse depth at the top of the frame, as a share of that at its bottom
_LOWEST_OVERHEAD = 8.0  # metres; anything nearer that fills the frame is a wall or a truck

Viewpoint = Literal["street", "overhead"]


class Ground(NamedTuple):
    """A plane, on which inverse depth is `across * column + down * row + offset`."""

    across: float
    down: float
    offset: float

    def inverse_metres(self, columns: Any, rows: Any) -> Any:
        """For numbers, arrays or tensors. It is negative above the horizon."""
        return self.across * columns + (self.down * rows + self.offset)


def find_ground(levels: np.ndarray) -> Ground | None:
    """In HxW log depth (0-255): the plane that holds much of it, and has little beneath it.

    The camera may look ahead or down, but must be about upright. None if no plane fits.
    """
    height, width = levels.shape
    rows, columns = (
        np.linspace(0, side - 1, count).astype(int)
        for side, count in zip(levels.shape, _GRID, strict=True)
    )
    sampled = levels[np.ix_(rows, columns)].ravel().astype(np.float32)
    x, y = np.meshgrid(columns / width, rows / height)
    seen = sampled > 1  # the sky stays, since no ground lies in front of it
    places = np.column_stack([x.ravel(), y.ravel(), np.ones(x.size)])[seen]
    metres, is_solid = log_to_metres(sampled[seen]), sampled[seen] < 255
    if (count := is_solid.sum()) < 3:
        return None
    # Each point is a row whose product with the plane is 1 if it lies on it, and over 1 beneath.
    points = places * metres[:, None]
    triples = points[is_solid][(_draws() * count).astype(int)]
    triples = triples[abs(np.linalg.det(triples)) > 1e-9]
    planes = np.linalg.solve(triples, np.ones((len(triples), 3, 1)))[..., 0]
    across, down = planes[:, 0] / width, planes[:, 1] / height
    slack = 0.1 * abs(planes[:, 2]) / width  # from overhead, both slopes are near zero
    planes = planes[abs(across) < _MOST_ROLL * down + slack]
    if not len(planes):
        return None
    ratios, weights = planes @ points.T, 0.2 + places[:, 1] ** 2
    scores = ((abs(ratios - 1) < _TOLERANCE) - 0.5 * (ratios > 1.15)) @ weights
    # A wall that faces the camera is like the ground from overhead, so a street's comes first.
    top, bottom = planes[:, 0] / 2 + planes[:, 2], planes @ (0.5, 1, 1)
    plane = planes[(scores * np.where(top > _NO_HORIZON * bottom, 0.4, 1)).argmax()]
    for _ in range(2):
        on_it = abs(points @ plane - 1) < _TOLERANCE
        if on_it.sum() < _LEAST_SHARE * len(sampled):
            return None
        plane = np.linalg.lstsq(points[on_it], np.ones(on_it.sum()))[0]
    return Ground(*(plane / (width, height, 1)).tolist())


def view_of(levels: np.ndarray) -> Viewpoint:
    """From HxW log depth: overhead if the ground's horizon is far above the frame."""
    height, width = levels.shape
    if not (ground := find_ground(levels)):
        return "street"
    top, bottom = ground.inverse_metres(width / 2, np.array([0, height]))
    return "overhead" if top > _NO_HORIZON * bottom and bottom < 1 / _LOWEST_OVERHEAD else "street"


@cache
def _draws() -> np.ndarray:
    """Triples of points, as shares of their number. Most come from low in the frame."""
    rng = np.random.default_rng(0)
    return 1 - rng.uniform(1e-6, 1, (_TRIES, 3)) * rng.uniform(0.15, 1, (_TRIES, 1))
