"""Timing helpers."""

import statistics
import time


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def median_seconds(*works, repeats=15):
    """Each work's median after a warm-up, taken in turns so that drift affects all alike."""
    rounds = [[timed(work)[0] for work in works] for _ in range(repeats + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
