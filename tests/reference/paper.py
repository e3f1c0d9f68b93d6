"""The constraints of paper §4, window by window in float64, with no short cuts."""

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.fft import dctn
from scipy.ndimage import median_filter


def dct_energy(rgb, window):
    energy = np.zeros(rgb.shape[:2])
    half = window // 2
    if min(energy.shape) >= window:
        for top, windows in enumerate(sliding_window_view(rgb, (window, window), axis=(0, 1))):
            coefficients = dctn(windows.astype(np.float64), axes=(2, 3), norm="ortho")
            sums = abs(coefficients[..., half:, half:]).sum(axis=(1, 2, 3))
            energy[top + half, half : half + len(sums)] = sums
    return energy


def dct_mask(rgb, log_depth, settings):
    mask = np.zeros(rgb.shape[:2], bool)
    window, half = settings.window, settings.window // 2
    energy = dct_energy(rgb, window)
    if log_depth is not None and energy.any():
        edges = cv2.Canny(log_depth, settings.canny_low, settings.canny_high)
        rows, columns = sliding_window_view(edges, (window, window)).any(axis=(2, 3)).nonzero()
        energy[rows + half, columns + half] = 0
    if energy.max() < 1e-6:
        return mask
    filtered = median_filter(energy / energy.max(), settings.median, mode="nearest")
    for threshold in sorted(settings.thresholds, reverse=True):
        above = (filtered > threshold).astype(np.uint8)
        contours, _ = cv2.findContours(above, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
        areas = [cv2.contourArea(contour) for contour in contours]
        if areas and max(areas) >= settings.search_area:
            x, y, width, height = cv2.boundingRect(contours[np.argmax(areas)])
            if (
                max(areas) / (width * height) >= settings.min_fill
                and energy[y : y + height, x : x + width].mean() >= settings.min_energy
                and max(areas) >= settings.min_area
            ):
                mask[y : y + height, x : x + width] = True
            break
    return mask


def hsv_mask(rgb, settings):
    mask = np.zeros(rgb.shape[:2], bool)
    window, half = settings.window, settings.window // 2
    hue, saturation, _ = cv2.split(cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV))
    bins = (hue.astype(int) * settings.hue_bins // 180).astype(np.uint8)
    for top in range(len(mask) - window + 1):
        for left in range(mask.shape[1] - window + 1):
            area = np.s_[top : top + window, left : left + window]
            if len(set(bins[area].tobytes())) >= settings.min_hues:
                mask[top + half, left + half] = saturation[area].mean() >= settings.min_saturation
    return mask


def valid_bins(pictures, bins, rare_pixels):
    colours = np.concatenate([picture.reshape(-1, 3) for picture in pictures])
    counts, _ = np.histogramdd(colours, bins, [(0, 256)] * 3)
    return counts / len(pictures) > rare_pixels


def color_mask(rgb, valid):
    cells = (rgb / 256 * len(valid)).astype(int)
    return ~valid[cells[..., 0], cells[..., 1], cells[..., 2]]


def distance_to_valid_colour(colour, valid):
    """The least squared distance from a colour to any colour in any valid bin."""
    levels = np.arange(256)
    cell_of_level = (levels / 256 * len(valid)).astype(int)
    red, green, blue = (
        np.array(
            [((levels[cell_of_level == cell] - level) ** 2).min() for cell in range(len(valid))]
        )
        for level in colour.astype(int)
    )
    return (red[:, None, None] + green[:, None] + blue)[valid].min()
