"""Cars, vans, trucks, buses and two-wheelers, with their length along z."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.random import Generator

from armory_clamp.datasets.rendered.meshes import Mesh, ball, block, joined, loft, tube
from armory_clamp.datasets.rendered.people import person

# Width, height and length; the waist's share of the height; and where, in shares of the length
# from the back, the cabin starts, its roof starts and ends, and it ends.
_BODIES = {
    "saloon": (1.85, 1.45, 4.7, 0.66, (0.13, 0.29, 0.56, 0.74)),
    "coupe": (1.9, 1.3, 4.5, 0.68, (0.08, 0.33, 0.53, 0.7)),
    "hatchback": (1.75, 1.5, 3.9, 0.63, (0.02, 0.14, 0.57, 0.77)),
    "estate": (1.95, 1.8, 4.7, 0.63, (0.01, 0.08, 0.58, 0.72)),
    "off-roader": (1.85, 1.85, 3.9, 0.63, (0.01, 0.03, 0.6, 0.66)),
    "micro": (1.45, 1.42, 2.4, 0.6, (0.02, 0.22, 0.72, 0.97)),
    "pickup": (2.1, 1.9, 5.6, 0.66, (0.33, 0.38, 0.62, 0.76)),
    "van": (2, 2.3, 5.2, 0.58, (0.005, 0.03, 0.77, 0.9)),
    "truck": (2.4, 2.6, 6.5, 0.6, (0.68, 0.69, 0.88, 0.94)),
    "bus": (2.5, 3.1, 9, 0.5, (0.003, 0.015, 0.96, 0.995)),
}
_SHARES = np.array([5, 2, 4, 3, 1, 1, 1, 2.5, 2, 1]) / 22.5


def car(rng: Generator) -> Mesh:
    kind = rng.choice(list(_BODIES), p=_SHARES)
    *size, share, cabin = _BODIES[kind]
    width, height, length = np.multiply(size, rng.uniform(0.92, 1.08, 3))
    waist, wheel = height * share * rng.uniform(0.95, 1.05), 0.2 + 0.085 * height
    back, roof_back, roof_front, front = (
        cabin + rng.normal(0, 0.1, 4) * np.diff((0, *cabin, 1)).min()
    )
    nose = waist * rng.uniform(0.72, 0.95)
    outline = [
        (0, waist * 0.8),
        (back / 3, waist * 0.97),
        (back, waist),
        (roof_back, height * 0.97),
        ((roof_back + roof_front) / 2, height),
        (roof_front, height * 0.97),
        (front, waist),
        (1 - (1 - front) / 6, nose),
        (1, nose * 0.75),
    ]
    lean, rings = rng.uniform(0.15, 0.5) / max(1, height - 0.8) ** 2, []
    for at, top in outline:
        side = width / 2 * (1 - rng.uniform(0.1, 0.2) * abs(2 * at - 1) ** 8)
        belt = min(waist, top) - 0.08
        roof = side - lean * (top - belt) - 0.05
        half = [(side * 0.92, wheel * 0.7), (side, belt * 0.7), (side * 0.97, belt)]
        half += [(roof, top - 0.06), (roof * 0.7, top)]
        ring = [*half, *((-x, y) for x, y in half[::-1])]
        rings.append([(x, y, (at - 0.5) * length) for x, y in ring])
    parts = [glazed(loft(np.array(rings)), rng, waist)]
    axle = length * rng.uniform(0.27, 0.33)
    for side in (-1, 1):
        parts += [
            tube([(side * width * out, wheel, z) for out in (0.37, 0.5)], wheel, 12)
            for z in (-axle, axle)
        ]
        mirror = (side * (width / 2 + 0.06), waist + 0.07, (front - 0.5) * length - 0.3)
        parts.append(block(mirror, (0.18, 0.12, 0.08)))
    if kind == "truck":
        tall = rng.choice([0.5, 1.6, 2.2])
        parts.append(
            block((0, 1.1 + tall / 2, -0.17 * length), (width * 1.03, tall, length * 0.68))
        )
    elif rng.random() < 0.2:  # a light bar, a sign or a rack
        on_roof = (0, height + 0.06, ((roof_back + roof_front) / 2 - 0.5) * length)
        parts.append(block(on_roof, (rng.uniform(0.3, 1.2), 0.14, rng.uniform(0.2, 1))))
    return joined(*parts).as_object()


def glazed(body: Mesh, rng: Generator, waist: float | None = None) -> Mesh:
    """With seats, and with windows, which CARLA's depth sees through."""
    x, y, z = body.vertices.T
    height = y.max()
    low = (waist or 0.63 * height) + 0.03
    high = min(height * rng.uniform(0.9, 0.95), low + 1)
    roof, sill = y > min(high, 0.88 * height), y > low - 0.1
    half, back, front = abs(x[roof]).max() * rng.uniform(0.82, 0.92), z[roof].min(), z[roof].max()
    slants = np.clip([z[sill].min() - back, z[sill].max() - front], -0.6, 0.6) / (high - low)
    is_closed_behind = height > 2 and rng.random() < 0.5
    back = front - 1.2 if is_closed_behind else back
    windows: list[tuple[float, ...]] = [
        (-half, half, low, high, back if is_closed_behind else -99, 99, 0, 0)
    ]
    pillars = np.linspace(back + rng.uniform(0, 0.3), front, max(2, round(front - back) + 1))
    for index, (start, stop) in enumerate(pairwise(pillars)):
        ends = slants * (index == 0, index == len(pillars) - 2) * rng.uniform(0.4, 0.8)
        windows.append((-9, 9, low, high, start + 0.05, stop - 0.05, *ends))
    inside = [block((0, low - 0.3, (back + front) / 2), (2 * half, 0.1, front - back))]
    for row in np.arange(front - 0.6, back - 0.2, -0.9):
        for seat in (-0.6 * half, 0.6 * half):
            inside.append(ball((seat, low - 0.15, row), (0.26, rng.uniform(0.25, 0.32), 0.1)))
            inside.append(block((seat, low + 0.17, row), (0.22, rng.uniform(0.1, 0.25), 0.1)))
    return joined(replace(body, windows=np.array(windows), shell=len(body.faces)), *inside)


def two_wheeler(rng: Generator, bicycle: Mesh | None = None) -> Mesh:
    """A motorcycle or this bicycle, mostly with a rider, who is part of the same object."""
    parts = [bicycle] if bicycle else []
    if not bicycle:
        wheel, base, bulk = rng.uniform((0.22, 0.6, 0.15), (0.34, 0.8, 0.3))
        parts += [ball((0, wheel, z), (0.08, wheel, wheel)) for z in (-base, base)]
        parts += [
            ball((0, 0.55, -0.15), (bulk, rng.uniform(0.2, 0.33), base * 1.1)),
            ball((0, 0.8, base * 0.6), (bulk, 0.25, 0.2)),
            tube([(0, wheel, base), (0, 1.05, base * 0.55)], 0.06),
            tube([(-0.38, 1.05, base * 0.5), (0.38, 1.05, base * 0.5)], 0.025),
        ]
    if rng.random() < 0.85:
        parts.append(person(rng, seated=True).moved((0, rng.uniform(-0.12, 0.08), -0.25)))
    return joined(*parts).as_object()
