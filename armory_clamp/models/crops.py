"""Augmented training crops, mostly around objects."""

import cv2
import numpy as np
from numpy.random import Generator

from armory_clamp.frame import Frame, Objects

_NEAR_AN_OBJECT = 0.8
_WITH_DEPTH = 0.5


def random_crop(frame: Frame, side: int, rng: Generator) -> tuple[np.ndarray, Objects]:
    """A side x side x 6 float32 crop and the objects in it. Its depth is level where withheld."""
    transform = _random_view(frame, side, rng)

    def warp(image: np.ndarray, interpolation: int) -> np.ndarray:
        between_centres = transform.copy()
        between_centres[:, 2] += (transform.diagonal() - 1) / 2
        return cv2.warpAffine(image, between_centres, (side, side), flags=interpolation)

    crop = np.zeros((side, side, 6), np.float32)
    crop[..., :3] = _relit(warp(frame.rgb, cv2.INTER_LINEAR) / np.float32(255), rng)
    if frame.depth is not None and rng.random() < _WITH_DEPTH:
        crop[..., 3:] = warp(frame.depth.log_grey(), cv2.INTER_NEAREST)[..., None] / 255

    corners = frame.objects.boxes.reshape(-1, 2, 2) * transform.diagonal() + transform[:, 2]
    whole = np.sort(corners, axis=1)
    shown = whole.clip(0, side)
    size = shown[:, 1] - shown[:, 0]
    share = size.prod(axis=1) / (whole[:, 1] - whole[:, 0]).prod(axis=1)
    kept = (size.min(axis=1) >= 1.5) & ((share > 0.3) | (size.min(axis=1) > 40))
    return crop, Objects.of(shown[kept], frame.objects.labels[kept])


def _random_view(frame: Frame, side: int, rng: Generator) -> np.ndarray:
    """A 2x3 matrix that zooms, stretches, mirrors and shifts the frame."""
    size = np.array(frame.rgb.shape[1::-1])
    # Small frames are enlarged more, so that their objects also appear as they would at 800 px.
    zoom_range = (0.9, 1.1) if rng.random() < 0.35 else (0.7, max(1.4, 1.5 * 800 / size[0]))
    zoom = np.exp(rng.uniform(*np.log(zoom_range)) + np.array([rng.normal(0, 0.1), 0]))
    centre = rng.uniform(0, size)
    labels = frame.objects.labels
    if len(labels) and rng.random() < _NEAR_AN_OBJECT:
        box = rng.choice(frame.objects.boxes[labels == rng.choice(np.unique(labels))])
        centre = (box[:2] + box[2:]) / 2 + rng.uniform(-0.35, 0.35, 2) * side / zoom
    half_view = np.minimum(side / zoom, size) / 2
    centre = centre.clip(half_view, size - half_view)
    zoom[0] *= rng.choice([-1, 1])
    return np.column_stack([np.diag(zoom), side / 2 - zoom * centre])


def _relit(rgb: np.ndarray, rng: Generator) -> np.ndarray:
    """Other weather and times of day: most real training frames are overcast."""
    if rng.random() < 0.25:
        return rgb
    grey = rgb.mean(axis=2, keepdims=True)
    rgb = (grey + (rgb - grey) * rng.uniform(0.5, 1.7)).clip(0, 1)
    # Only the brighter crops are darkened: a night frame would turn black.
    darkest = 2.4 if grey.mean() > 0.2 else 1.2
    gamma = np.exp(rng.uniform(np.log(0.6), np.log(darkest)))
    gain = np.exp(rng.normal(0.1, 0.3) + rng.normal(0, 0.1, 3))
    rgb = rgb**gamma * gain + rng.normal(0, rng.uniform(0, 0.01), rgb.shape)
    return np.rint(rgb.clip(0, 1) * 255) / 255


def degraded(rgb: np.ndarray, rng: Generator) -> np.ndarray:
    """As a worse camera would see it: a narrow gamut, shifted hues, banding or dead shadows."""
    grey = rgb.mean(axis=2, keepdims=True)
    chroma = rgb - grey
    strength = np.linalg.norm(chroma, axis=2, keepdims=True)
    chroma = chroma * np.minimum(1, rng.uniform(0.08, 0.5) / (strength + 1e-6))
    turn = rng.normal(0, 0.25)
    rgb = grey + np.cos(turn) * chroma + np.sin(turn) * np.cross(np.ones(3) / np.sqrt(3), chroma)
    if rng.random() < 0.5:
        rgb = rgb * (grey > rng.uniform(0, 0.04))
    if rng.random() < 0.5:
        dead = cv2.blur(rng.standard_normal(grey.shape[:2]), (3, 3)) > rng.uniform(0.3, 0.9)
        rgb = rgb * ~(dead[..., None] & (grey < 0.15))
    levels = rng.choice([255, 255, 31, 15])
    return np.rint(rgb.clip(0, 1) * levels) / levels
