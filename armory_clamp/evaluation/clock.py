"""How long a study has left."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import timedelta

import numpy as np

_SECONDS_BETWEEN_REPORTS = 5


class Clock:
    """The time left, from how long each attack's records have taken so far."""

    def __init__(self, attacks: Iterable[str]) -> None:
        self._left = Counter(attacks)
        self.total, self.done = self._left.total(), 0
        self._seconds: dict[str, list[float]] = defaultdict(list)
        self._last = time.monotonic()
        self._reported = -np.inf

    def tick(self, attack: str) -> str | None:
        """Count a record, and now and then say how long the rest will take."""
        now = time.monotonic()
        self._seconds[attack].append(now - self._last)
        self._left[attack] -= 1
        self._last, self.done = now, self.done + 1
        if now - self._reported < _SECONDS_BETWEEN_REPORTS:
            return None
        self._reported = now
        pace = {name: float(np.mean(seconds)) for name, seconds in self._seconds.items()}
        slowest = max(pace.values())
        left = sum(count * pace.get(name, slowest) for name, count in self._left.items())
        return str(timedelta(seconds=round(left)))
