"""Jointed figures of many builds and gaits, facing along z."""

import numpy as np
from numpy.random import Generator

from armory_clamp.datasets.rendered.meshes import Mesh, ball, block, joined, tube


def person(rng: Generator, seated: bool = False) -> Mesh:
    """About 1.75 m tall, and scenery until it is made an object."""
    girth = rng.choice([rng.uniform(0.85, 1.2), rng.uniform(1.2, 1.7)], p=[0.8, 0.2])
    stride = rng.uniform(-0.55, 0.55) * (rng.random() < 0.85)
    lean = rng.uniform(0.1, 0.45) if seated else rng.normal(0.04, 0.06)
    hips = np.array([0, 0.92 - 0.25 * stride**2, 0])
    spine = np.array([0, np.cos(lean), np.sin(lean)])
    widths = np.array([0.13, 0.17, 0.15, 0.18, 0.17, 0.06]) * girth**0.8
    torso = tube(np.outer([-0.1, 0, 0.18, 0.4, 0.52, 0.59], spine), widths, 8)
    parts = [
        torso.moved(hips, scale=(1, 1, 0.7 * girth**0.4)),
        tube([hips + 0.55 * spine, hips + 0.68 * spine], 0.05),
        ball(hips + 0.72 * spine, np.array([0.085, 0.115, 0.1]) * rng.uniform(0.95, 1.25)),
    ]
    for side in (-1, 1):
        thigh = rng.uniform(1, 1.4) if seated else side * stride + 0.08
        swing = rng.uniform(0.7, 1.1) if seated else -side * stride * rng.uniform(0.4, 1.2)
        knee = thigh if seated else rng.uniform(0, 0.3 + 1.2 * abs(stride))
        leg = _limb(
            hips + np.array([side * 0.09, 0, 0]),
            0.44,
            thigh,
            -knee,
            side * 0.05 + side * seated / 3,
        )
        shoulder = hips + 0.5 * spine + np.array([side * (0.05 + 0.15 * girth**0.7), 0, 0])
        arm = _limb(shoulder, 0.33, swing, rng.exponential(0.4), side * rng.uniform(0.03, 0.25))
        parts += [
            tube(leg, np.array([0.09, 0.062, 0.045]) * girth**0.7),
            tube(arm, np.array([0.055, 0.045, 0.032]) * girth**0.7),
            block(leg[2] + (0, 0, 0.06), (0.09, 0.08, 0.26)),
        ]
    if rng.random() < 0.2:  # a skirt or a coat
        parts.append(tube([hips + 0.1 * spine, hips * rng.uniform(0.4, 0.75)], [0.16, 0.23], 8))
    if rng.random() < 0.12:  # a backpack
        parts.append(ball(hips + 0.33 * spine - (0, 0, 0.18), (0.15, 0.22, 0.11)))
    return joined(*parts)


def _limb(start: np.ndarray, length: float, swing: float, bend: float, splay: float) -> np.ndarray:
    """The three joints of an arm or a leg. Angles are forward from straight down."""
    angles = np.array([swing, swing + bend])
    bones = np.column_stack([np.full(2, splay), -np.cos(angles), np.sin(angles)]) * length
    return np.vstack([start, start + bones.cumsum(axis=0)])
