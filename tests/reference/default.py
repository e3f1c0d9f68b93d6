"""The default's constraints as `docs/defense.md` states them, with no short cuts."""

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def smooth_field(rgb, sources, cell, far):
    y, x = sources.nonzero()
    colours = np.zeros((*(-(-side // cell) for side in sources.shape), 3), np.uint8)
    for row, column in np.ndindex(colours.shape[:2]):
        gaps = abs(np.array([y // cell - row, x // cell - column]))
        weights = (np.exp(-gaps) if far else np.maximum(1 - gaps / 2, 0)).prod(axis=0)
        if weights.any():
            colours[row, column] = np.rint(np.average(rgb[y, x], 0, weights))
    return cv2.resize(colours, sources.shape[::-1])


def plane_misfit(metres):
    """Of one window."""
    inverse = 1 / metres.astype(float).ravel()
    y, x = np.indices(metres.shape).reshape(2, -1)
    squares = np.linalg.lstsq(np.column_stack([y, x, np.ones_like(x)]), inverse)[1][0]
    return np.sqrt(squares / len(inverse)) / inverse.mean()


def texture_mask(energy, settings):
    side = max(round(settings.width * (energy.size / 480_000) ** 0.5), 13) | 1
    grain = np.quantile(energy[::8, ::8], 0.7, method="lower")
    loud = np.pad(energy >= max(settings.min_energy, 2 * grain), side // 2)
    mask, reach = np.zeros(energy.shape, bool), side // 2 + 2
    for y, x in np.argwhere(sliding_window_view(loud, (side, side)).mean(axis=(2, 3)) >= 0.85):
        mask[max(0, y - reach) : y + reach + 1, max(0, x - reach) : x + reach + 1] = True
    return mask
