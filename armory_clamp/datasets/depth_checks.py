"""Telling from an 8-bit depth map's own content that it is not in CARLA's encodings."""

import numpy as np

from armory_clamp._support.sampling import spread
from armory_clamp.depth import Depth

_COLUMNS = 32
_LARGEST_STEP = 4  # levels between two rows of unbroken ground
_FEWEST_STEPS = 8
_OFFSETS = (-0.5, 3, 7, 12, 20)  # levels, since black need not be 0 m
_PLAINLY = 3  # times the misfit of the other reading


def is_swapped(packed: np.ndarray) -> bool:
    """Whether HxWx3 packed depth has its low byte last, as OpenCV's channel order leaves it.

    The low byte changes wherever the distance does, and the high byte only every 3.9 m.
    """
    first, _, last = np.count_nonzero(_differences(packed), axis=0)
    return bool(last > 1.2 * first)


def is_colour_map(colours: np.ndarray) -> bool:
    """Whether HxWx3 colours vary smoothly. In packed depth, the low byte jumps when green moves."""
    differences = _differences(colours)
    outer = differences[differences[:, 1] > 0][:, ::2].max(axis=1)
    return len(outer) >= 100 and bool(np.median(outer) < 16)


def ground_votes(levels: np.ndarray) -> np.ndarray:
    """How many columns of HxW grey show ground that is a plane as log depth, that is one as
    linear depth, and that darkens towards the horizon.

    On a plane, the row is an affine function of inverse distance. Most columns abstain.
    """
    votes = np.zeros(3, np.int64)
    for column in levels[::-1, spread(levels.shape[1], _COLUMNS)].T.astype(np.int64):
        rows, reached = _rising_run(column)
        if len(rows) >= _FEWEST_STEPS:
            log_metres = Depth(reached[None].astype(np.uint8), "log").metres()[0]
            as_log = _misfit(rows, 1 / log_metres)
            as_linear = min(_misfit(rows, 1 / (reached + offset)) for offset in _OFFSETS)
            votes[0] += as_log < 1.2 * as_linear
            votes[1] += as_log > _PLAINLY * as_linear
        elif len(_rising_run(255 - column)[0]) >= 2 * _FEWEST_STEPS:
            votes[2] += 1
    return votes


def _differences(colours: np.ndarray) -> np.ndarray:
    """Nx3: between neighbours, down some columns and along some rows."""
    down, along = colours[:, ::8].astype(np.int16), colours[::8].astype(np.int16)
    parts = np.diff(down, axis=0), np.diff(along, axis=1)
    return abs(np.vstack([part.reshape(-1, 3) for part in parts]))


def _rising_run(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows at which the level steps up, and the levels reached, in the longest unbroken run."""
    rows = np.flatnonzero(np.diff(column)) + 1
    steps = column[rows] - column[rows - 1]
    gaps = np.diff(rows, prepend=0)
    # Ground steps ever faster, so a long pause is a wall or an object that stands on it.
    is_break = (steps < 0) | (steps > _LARGEST_STEP) | (gaps > 2 * np.roll(gaps, 1) + 2)
    run = max((part[1:] for part in np.split(rows, np.flatnonzero(is_break))), key=len)
    return run, column[run]


def _misfit(rows: np.ndarray, inverse: np.ndarray) -> float:
    unexplained = max(1 - np.corrcoef(rows, inverse)[0, 1] ** 2, 0)
    return max(float(rows.std() * np.sqrt(unexplained)), 0.3)  # rows are whole numbers
