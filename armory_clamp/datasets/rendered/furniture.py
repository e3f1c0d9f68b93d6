"""Traffic lights, and the things in a street that are not objects, though some look like them."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from armory_clamp.datasets.rendered.meshes import Mesh, ball, block, joined, leaves, tube


def traffic_lights(rng: Generator, given: Mesh | None = None) -> Mesh:
    """Heads on a post, or hung from its arm. Each is an object, and the post is not."""
    head = given or _signal_head(rng)
    if rng.random() < 0.4:
        base, thick = rng.uniform(1.9, 3.2), rng.uniform(0.04, 0.08)
        post = _post(base + rng.choice([0.1, 1.25]), thick)
        return joined(post, head.moved((0, base, rng.choice([0, 0.22]))).as_object())
    top, reach, rise = rng.uniform((5.3, 4, 0), (7, 15, 0.9))
    reach *= rng.choice([-1, 1])
    arm = [(0, top - rise, 0), (reach * 0.35, top - rise / 4, 0), (reach, top, 0)]
    parts = [_post(top + rng.uniform(0, 3), rng.uniform(0.1, 0.18)), tube(arm, [0.13, 0.1, 0.06])]
    count, drop = rng.integers(1, 4), rng.uniform(0.5, 1.15)
    places = [(reach * (0.96 - 0.27 * at), top - drop, 0.2) for at in range(count)]
    places += [(rng.normal(0, 0.25), rng.uniform(2.2, 3.6), 0.3)] * (rng.random() < 0.6)
    parts += [head.moved(place).as_object(at + 1) for at, place in enumerate(places)]
    for at in rng.choice(3, rng.integers(3), replace=False):
        plate = (rng.uniform(0.4, min(2, abs(reach) / 6)), rng.uniform(0.3, 0.8), 0.04)
        parts.append(block((reach * (0.82 - 0.27 * at), top - 0.1, 0.15), plate))
    if rng.random() < 0.4:
        parts.append(_lamp_arm(top + 2, np.sign(reach), rng))
    return joined(*parts)


def scenery(rng: Generator) -> Mesh:
    """One thing that stands on the ground."""
    return _SCENERY[rng.integers(len(_SCENERY))](rng)


def tree(rng: Generator) -> Mesh:
    height, kind = rng.uniform(4, 14), rng.random()
    count, spread = int(rng.integers(400, 1500)), height * rng.uniform(0.18, 0.35)
    directions = rng.normal(size=(count, 3))
    if kind < 0.35:  # a conifer
        up = rng.triangular(0.15, 0.2, 1, count)
        crown = directions * (0.5, 0, 0.5) * spread * (1.03 - up[:, None])
        crown += np.outer(up, (0, height, 0))
    elif kind < 0.5:  # a palm
        out = rng.uniform(0, 2.5, (count, 1))
        crown = (rng.normal(size=(18, 3)) * 0.6)[rng.integers(18, size=count)] * out
        crown += (height - 0.2 * out**2) * (0, 1, 0)
    else:
        clumps = rng.normal(0, spread / 2, (12, 3)) + np.array([0, 0.75 * height, 0])
        crown = clumps[rng.integers(12, size=count)] + directions * spread / 5
    trunk = tube([(0, 0, 0), (rng.normal(0, 0.2), 2, 0), (0, height, 0)], [height / 40, 0.15, 0.06])
    return joined(trunk, leaves(crown, rng.uniform(0.15, 0.6), rng))


def building(rng: Generator) -> Mesh:
    """Its front faces along x, at x = 0."""
    length, height = rng.uniform(8, 35), rng.choice([rng.uniform(3, 9), rng.uniform(9, 35)])
    parts = [block((-6, height / 2, 0), (12, height, length))]
    bay, jut = rng.uniform(1.5, 5), rng.uniform(0.1, 1.2)
    pier, piers = (rng.uniform(0.2, 1), rng.choice([3.2, height]), rng.uniform(0.2, 1.2)), []
    if rng.random() < 0.7:
        piers = [
            block((jut, pier[1] / 2, z), pier) for z in np.arange(-length / 2, length / 2, bay)
        ]
    for floor in np.arange(3.2, height, rng.uniform(3, 12)):
        parts.append(block((0, floor, 0), (2 * jut + 0.3, rng.uniform(0.15, 1), length)))
    return joined(*parts, *piers)


def _signal_head(rng: Generator) -> Mesh:
    width, height, thick = rng.uniform((0.27, 0.9, 0.2), (0.42, 1.25, 0.35))
    parts, visor = [block((0, height / 2, 0), (width, height, thick))], rng.uniform(0.1, 0.3)
    for y in np.array([0.19, 0.51, 0.83]) * height:
        parts.append(tube([(0, y, 0), (0, y + 0.04, thick / 2 + visor)], [0.14, 0.1]))
    if rng.random() < 0.45:
        border = rng.uniform(0.08, 0.3)
        parts.append(block((0, height / 2, 0.05), (width + border, height + border, 0.03)))
    if rng.random() < 0.4:
        parts.append(tube([(0, -0.2, -0.1), (0, height + 0.2, -0.1)], 0.07))
    return joined(*parts)


def _post(height: float, radius: float, x: float = 0) -> Mesh:
    return tube([(x, 0, 0), (x, height, 0)], [radius * 1.15, radius * 0.85])


def _lamp_arm(height: float, side: float, rng: Generator) -> Mesh:
    reach = side * rng.uniform(0.8, 3)
    arm = tube([(0, height - 1, 0), (reach / 2, height - 0.1, 0), (reach, height, 0)], 0.04)
    return joined(arm, ball((reach, height, 0), (0.4, 0.1, 0.18)))


def _lamp(rng: Generator) -> Mesh:
    height = rng.uniform(3, 10)
    parts = [_post(height, rng.uniform(0.05, 0.12)), _post(rng.uniform(0.3, 1.4), 0.2)]
    if rng.random() < 0.35:
        return joined(*parts, ball((0, height, 0), rng.uniform((0.15, 0.2, 0.15), 0.45)))
    banner = (rng.uniform(0.4, 1.1), rng.uniform(0.9, 2.4), 0.03)
    for side in (-1, 1)[: rng.integers(1, 3)]:
        parts.append(_lamp_arm(height, side, rng))
        if banner[1] > 1.4 and height > 5:
            parts.append(block((side * (banner[0] / 2 + 0.15), height * 0.65, 0), banner))
    return joined(*parts)


def _sign(rng: Generator) -> Mesh:
    height, (width, tall) = rng.uniform(1.2, 3.5), rng.uniform(0.35, 0.9, 2)
    plate = block((0, height, 0), (width, min(tall, 1.5 * width), 0.04))
    if rng.random() < 0.5:
        plate = tube([(0, height, 0), (0, height, 0.04)], width / 2, rng.choice([3, 4, 8, 12]))
    return joined(_post(height, 0.035), plate)


def _hoarding(rng: Generator) -> Mesh:
    width, tall, clearance = rng.uniform((0.8, 0.8, 0), (6, 3.5, 3))
    board = block((0, clearance + tall / 2, 0), (width, tall, rng.uniform(0.03, 0.4)))
    legs = [0] if rng.random() < 0.4 else [-0.4 * width, 0.4 * width]
    return joined(board, *(_post(clearance + 0.1, 0.08, x) for x in legs))


def _crate(rng: Generator) -> Mesh:
    size = np.exp(rng.uniform(np.log(0.4), np.log((2.6, 2.3, 3))))
    lid = ball((0, size[1], 0), size * (0.55, rng.uniform(0.02, 0.25), 0.55))
    return joined(block((0, size[1] / 2, 0), size), lid)


def _bollards(rng: Generator) -> Mesh:
    """Also bins, hydrants, cones and meters."""
    heights = np.linspace(0, rng.uniform(0.5, 1.6), 5)
    radii = rng.uniform(0.06, 0.35) * rng.uniform(rng.uniform(0.3, 1), 1, 5)
    one, gap = tube(np.outer(heights, (0, 1, 0)), radii, 8), rng.uniform(1, 3)
    return joined(*(one.moved((at * gap, 0, 0)) for at in range(rng.choice([1, 1, 2, 6]))))


def _fence(rng: Generator) -> Mesh:
    length, height, gap = rng.uniform((4, 0.6, 0.12), (25, 2.2, 1.5))
    slats = np.arange(-length / 2, length / 2, gap * rng.choice([0.4, 1, 2]) + 0.08)
    slat = (rng.uniform(0.02, 0.12), height, 0.05)
    parts = [block((x, height / 2, 0), slat) for x in slats]
    for share in rng.uniform(0.2, 1, rng.integers(1, 4)):
        parts.append(block((0, height * share, 0), (length, rng.choice([0.05, 0.12, 0.4]), 0.06)))
    if rng.random() < 0.35:
        pier = (0.5, height + 0.3, 0.5)
        parts += [block((x, pier[1] / 2, 0), pier) for x in np.arange(-length / 2, length / 2, 3)]
        parts.append(block((0, height / 4, 0), (length, height * rng.uniform(0.5, 1.4), 0.3)))
    return joined(*parts)


def _shelter(rng: Generator) -> Mesh:
    """Or, when low, a bench or a table."""
    height = rng.choice([rng.uniform(0.4, 0.9), rng.uniform(2.2, 3)])
    width, deep = rng.uniform((1.2, 0.5), (2.2, 0.8)) * max(1, height * 0.8)
    parts = [block((0, height, 0), (width, 0.05 * height + 0.04, deep))]
    for x in (-0.45 * width, 0.45 * width):
        parts += [_post(height, 0.04, x).moved((0, 0, z)) for z in (-deep / 2, deep / 2)]
    parts.append(block((0, 0.8, deep / 2), (width, rng.uniform(0.1, 0.5), 0.05)))
    return joined(*parts)


def _bush(rng: Generator) -> Mesh:
    """Or a hedge, or without leaves a rock."""
    radii = np.exp(rng.uniform(np.log((0.3, 0.3, 0.3)), np.log((3, 1.3, 1.2))))
    centre, around = np.array([0, radii[1] * 0.7, 0]), rng.normal(size=(500, 3))
    core = ball(centre, radii * 0.9)
    if rng.random() < 0.3:
        return Mesh.of(core.vertices + rng.normal(0, 0.12, core.vertices.shape) * radii, core.faces)
    around /= np.linalg.norm(around, axis=1, ord=rng.choice([2, 6]))[:, None]
    return joined(core, leaves(centre + around * radii, rng.uniform(0.08, 0.3), rng))


def _hedge(rng: Generator) -> Mesh:
    """Or without leaves a wall."""
    size = rng.uniform((2, 0.7, 0.3), (14, 2.6, 1.5))
    core = block((0, size[1] / 2, 0), size)
    if rng.random() < 0.35:
        return core
    around = rng.uniform(-1, 1, (1500, 3))
    around /= abs(around).max(axis=1, keepdims=True)
    return joined(
        core, leaves((around + np.array([0, 1, 0])) * size / 2, rng.uniform(0.08, 0.2), rng)
    )


def _pylon(rng: Generator) -> Mesh:
    height = rng.uniform(7, 11)
    parts = [_post(height, 0.14), block((0, height - 0.6, 0), (2.2, 0.1, 0.1))]
    parts += [tube([(x, height - 0.5, -30), (x, height - 0.5, 30)], 0.02, 3) for x in (-1, 0, 1)]
    return joined(*parts, tube([(0.4, height - 2.5, 0), (0.4, height - 1.6, 0)], 0.25))


_SCENERY: list[Callable[[Generator], Mesh]] = [
    *(_lamp, _lamp, _lamp, _sign, _sign, _hoarding, _hoarding, _crate, _crate),
    *(_bollards, _bollards, _fence, _fence, _shelter, _bush, _bush, _hedge, _pylon),
]
