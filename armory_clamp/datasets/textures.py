"""RGBA textures for the synthetic streets."""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

GREEN_SCREEN = (0, 144, 58)  # the colour of Armory's
_GLASS, _TYRE = (35, 45, 58), (18, 18, 20)


def muted(rng: Generator, low: float, high: float, tint: float) -> np.ndarray:
    return np.clip(rng.uniform(low, high) + rng.normal(0, tint, 3), 0, 255)


def flat(colour: ArrayLike, width: int = 2, height: int = 2) -> np.ndarray:
    return np.full((height, width, 4), [*np.asarray(colour), 255], np.uint8)


def _fill(texture: np.ndarray, colour: ArrayLike, *points: tuple[float, float]) -> None:
    """Paint a polygon, or the rectangle between two points, given in shares of the texture."""
    if len(points) == 2:
        (left, top), (right, bottom) = points
        points = ((left, top), (right, top), (right, bottom), (left, bottom))
    pixels = np.rint(np.multiply(points, texture.shape[1::-1])).astype(np.int32)
    cv2.fillPoly(texture, [pixels], [*np.asarray(colour).tolist(), 255])


def _disc(texture: np.ndarray, colour: ArrayLike, x: float, y: float, radius: float) -> None:
    height, width = texture.shape[:2]
    centre, paint = (round(x * width), round(y * height)), [*np.asarray(colour).tolist(), 255]
    cv2.circle(texture, centre, round(radius * width), paint, -1)


def _weathered(rng: Generator, texture: np.ndarray, strength: float = 0.05) -> np.ndarray:
    """Add stains and grain, so that no surface is one flat colour."""
    height, width = texture.shape[:2]
    stains = cv2.resize(rng.standard_normal((height // 16 + 2, 8), np.float32), (width, height))
    shade = 1 + strength * (stains + 0.5 * rng.standard_normal((height, width), np.float32))
    for channel in range(3):  # broadcasting over three values at a time is slow
        texture[..., channel] = np.clip(texture[..., channel] * shade, 0, 255)
    return texture


def sky(rng: Generator, width: int, height: int) -> np.ndarray:
    zenith = rng.uniform((90, 130, 185), (140, 165, 220))
    haze = rng.uniform((195, 190, 185), (235, 220, 225))
    column = np.linspace(zenith, 2 * haze - zenith, height).clip(0, 255).astype(np.uint8)
    return np.repeat(column[:, None], width, axis=1)


def road(rng: Generator, kerb: float) -> np.ndarray:
    """Seen from above, with pavements beyond `kerb` (a share of the width) on either side."""
    texture = flat(muted(rng, 125, 170, 3), 512, 2048)
    _fill(texture, muted(rng, 70, 120, 2), (kerb, 0), (1 - kerb, 1))
    for x in (kerb + 0.01, 0.986 - kerb):
        _fill(texture, (220, 220, 215), (x, 0), (x + 0.004, 1))
    for y in np.arange(0, 1, 0.04):
        _fill(texture, (205, 175, 70), (0.498, y), (0.502, y + 0.02))
    return _weathered(rng, texture, 0.03)


def facade(rng: Generator, width: float, height: float) -> np.ndarray:
    wall = muted(rng, 90, 190, 6) * (rng.uniform(1, 1.2), 1, rng.uniform(0.8, 1))
    texture = flat(wall.clip(0, 255), round(width * 12), round(height * 12))
    columns, floors = max(1, int(width / 3)), max(1, int(height / 3.2))
    for column, floor in np.ndindex(columns, floors):
        top_left = ((column + 0.3) / columns, (floor + 0.25) / floors)
        bottom_right = ((column + 0.7) / columns, (floor + 0.7) / floors)
        _fill(texture, np.add(_GLASS, rng.uniform(0, 50)), top_left, bottom_right)
    return _weathered(rng, texture)


def tree(rng: Generator) -> np.ndarray:
    texture = np.zeros((144, 96, 4), np.uint8)
    _fill(texture, (70, 55, 40), (0.46, 0.4), (0.54, 1))
    for x, y, light in rng.uniform((0.15, 0.1, 0.6), (0.85, 0.55, 1.3), (60, 3)):
        _disc(texture, np.multiply((62, 92, 48), light), x, y, 0.1)
    return _weathered(rng, texture, 0.12)


def pedestrian(rng: Generator) -> np.ndarray:
    texture = np.zeros((128, 48, 4), np.uint8)
    skin = np.multiply((220, 170, 140), rng.uniform(0.4, 1))
    shirt, trousers = muted(rng, 40, 190, 40), muted(rng, 25, 100, 12)
    stride = rng.uniform(0.05, 0.35)
    for side in (-1, 1):
        foot, hand = 0.5 + side * stride, 0.5 + side * rng.uniform(0.3, 0.42)
        leg = (0.5, 0.5), (0.5 + side * 0.24, 0.5), (foot + side * 0.1, 1), (foot - side * 0.04, 1)
        _fill(texture, trousers, *leg)
        arm = (0.5 + side * 0.15, 0.18), (0.5 + side * 0.32, 0.2), (hand + side * 0.05, 0.5)
        _fill(texture, shirt * 0.8, *arm, (hand - side * 0.05, 0.5))
        _disc(texture, skin, hand, 0.52, 0.06)
    _fill(texture, shirt, (0.24, 0.16), (0.76, 0.16), (0.72, 0.53), (0.28, 0.53))
    _disc(texture, muted(rng, 20, 70, 6), 0.5, 0.06, 0.16)
    _disc(texture, skin, 0.5, 0.095, 0.14)
    return _weathered(rng, texture, 0.08)


def vehicle_end(rng: Generator, paint: np.ndarray) -> np.ndarray:
    texture = np.zeros((96, 112, 4), np.uint8)
    _fill(texture, paint, (0.12, 0), (0.88, 0), (1, 0.4), (1, 0.85), (0, 0.85), (0, 0.4))
    _fill(texture, _GLASS, (0.18, 0.06), (0.82, 0.06), (0.9, 0.36), (0.1, 0.36))
    _fill(texture, paint * 0.45, (0, 0.72), (1, 0.86))
    _fill(texture, (215, 215, 205), (0.4, 0.56), (0.6, 0.66))
    lamp = (170, 25, 25) if rng.random() < 0.6 else (235, 235, 215)
    for x in (0.03, 0.79):
        _fill(texture, lamp, (x, 0.48), (x + 0.18, 0.58))
        _fill(texture, _TYRE, (x, 0.86), (x + 0.18, 1))
    return _weathered(rng, texture)


def vehicle_side(rng: Generator, paint: np.ndarray) -> np.ndarray:
    texture = np.zeros((64, 192, 4), np.uint8)
    outline = (0, 0.4), (0.08, 0), (0.62, 0), (0.76, 0.38), (1, 0.48), (1, 0.85), (0, 0.85)
    _fill(texture, paint * 0.8, *outline)
    _fill(texture, _GLASS, (0.12, 0.07), (0.6, 0.07), (0.7, 0.37), (0.07, 0.37))
    _fill(texture, paint * 0.8, (0.37, 0), (0.39, 0.4))
    for x in (0.18, 0.8):
        _disc(texture, _TYRE, x, 0.78, 0.075)
        _disc(texture, (150, 150, 155), x, 0.78, 0.035)
    return _weathered(rng, texture)


def traffic_light(rng: Generator) -> np.ndarray:
    texture = flat(muted(rng, 25, 55, 3), 24, 64)
    lit = rng.integers(3)
    for index, colour in enumerate([(255, 60, 40), (255, 200, 50), (60, 240, 110)]):
        _disc(texture, np.multiply(colour, 1 if index == lit else 0.2), 0.5, 0.2 + 0.3 * index, 0.3)
    return texture
