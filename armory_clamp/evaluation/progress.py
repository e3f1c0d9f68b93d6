"""How far a study has got, and how long it has left."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

Place = tuple[str, str]  # a defense and an attack

_LONG_SECONDS, _LONG_STEPS = 30, 400


@dataclass(frozen=True)
class Status:
    """Of the records that were not stored, `done` of `total` are made.

    `doing` names the frame, defense and attack in hand. `seconds_left` is None until known.
    """

    done: int
    total: int
    reused: int
    doing: tuple[str, str, str] | None
    seconds_left: float | None


class Clock:
    """The time left, from how long the records of each defense and attack have taken so far.

    `steps` gives the attack steps that go into one such record.
    """

    def __init__(self, steps: dict[Place, int]) -> None:
        self._steps = steps
        self._left: Counter[Place] = Counter()
        self._seconds: dict[Place, list[float]] = defaultdict(list)
        self._last, self.done = time.monotonic(), 0

    @property
    def total(self) -> int:
        return self.done + self._left.total()

    def expect(self, place: Place) -> None:
        """Add a record to those that are left."""
        self._left[place] += 1
        self._last = time.monotonic()

    def tick(self, place: Place) -> None:
        """Count a finished record."""
        now = time.monotonic()
        self._seconds[place].append(now - self._last)
        self._left[place] -= 1
        self._last, self.done = now, self.done + 1

    def is_long(self) -> bool:
        """Whether enough is left to be worth starting other processes for."""
        if self.done > 1 and (seconds := self.seconds_left()) is not None:
            return seconds > _LONG_SECONDS
        return sum(self._steps.get(at, 0) * left for at, left in self._left.items()) > _LONG_STEPS

    def seconds_left(self) -> float | None:
        """None until an attack has been timed, if any is left: a figure would be a guess."""
        # The first record of each kind also warms up, so later ones count if there are any.
        pace = {place: float(np.mean(s[1:] or s)) for place, s in self._seconds.items()}
        per_step = [each / self._steps[at] for at, each in pace.items() if self._steps.get(at)]
        scoring = [each for at, each in pace.items() if not self._steps.get(at)]
        total = 0.0
        for place, count in (+self._left).items():
            steps = self._steps.get(place, 0)
            if place not in pace and not (per_step if steps else pace):
                return None
            guess = steps * max(per_step, default=0) if steps else min(scoring or pace.values())
            total += count * pace.get(place, guess)
        return total
