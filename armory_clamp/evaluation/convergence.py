"""How attacks fared on their way, over many frames."""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from armory_clamp._support.settings import Settings

if TYPE_CHECKING:  # reading results must not load torch
    from armory_clamp.attacks.trace import Trace

_STILL_GAINING = 0.05  # of all that an attack gained, within its last quarter
_NOISE = 0.1  # damage per frame
_OF_EACH_FRAME = "moved", "zero_gradients", "used_identity", "erased", "blind_to_alarm", "stability"


class Convergence(Settings):
    """Which losses ran and how their gradients were computed, and then means over frames.

    `damage` is the best so far, by step. `moved` and the signs of trouble are shares of the frames.
    """

    loss_names: list[str] = Field(default=[])
    paths: list[str] = Field(default=[])
    losses: list[float] = Field(default=[])
    damage: list[tuple[int, float]] = Field(default=[])
    moved: float | None = None
    zero_gradients: float = 0
    used_identity: float = 0
    erased: float = 0
    blind_to_alarm: float = 0
    stability: float | None = None

    @property
    def converged(self) -> bool | None:
        """None for an attack that was not judged often enough to tell."""
        if len(self.damage) < 3:
            return None
        steps, best = np.array(self.damage).T
        late = best[-1] - np.interp(0.75 * steps[-1], steps, best)
        return bool(late <= max(_STILL_GAINING * (best[-1] - best[0]), _NOISE))


class TraceSums:
    """Sums traces exactly, so that their order does not show, in memory that does not grow."""

    _UNIT = 10**6

    def __init__(self) -> None:
        self._sums: dict[str, Counter[int]] = defaultdict(Counter)
        self._counts: dict[str, Counter[int]] = defaultdict(Counter)
        self._losses: set[str] = set()
        self._paths: set[str] = set()

    def add(self, trace: Trace) -> None:
        self._losses.update(filter(None, [trace.loss]))
        self._paths.update(filter(None, [trace.path]))
        steps, damage = zip(*trace.damage, strict=True) if trace.damage else ((), ())
        series = {
            "losses": enumerate(trace.losses),
            "damage": zip(steps, np.maximum.accumulate(damage), strict=True),
        } | {name: [(0, getattr(trace, name))] for name in _OF_EACH_FRAME}
        for name, points in series.items():
            for step, value in points:
                if value is not None and np.isfinite(value):
                    self._sums[name][step] += round(value * self._UNIT)
                    self._counts[name][step] += 1

    def mean(self) -> Convergence:
        means = {
            name: [(at, sums[at] / self._counts[name][at] / self._UNIT) for at in sorted(sums)]
            for name, sums in self._sums.items()
        }
        losses, damage = [loss for _, loss in means.pop("losses", [])], means.pop("damage", [])
        shares = {name: points[0][1] for name, points in means.items()}
        return Convergence(
            loss_names=sorted(self._losses),
            paths=sorted(self._paths),
            losses=losses,
            damage=damage,
            **shares,
        )
