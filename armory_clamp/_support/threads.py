"""Threads for work that releases the GIL: image codecs, Numba kernels and torch."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

_WORKER = "armory-clamp"
_BAND_PIXELS = 100_000  # for less, waking a thread costs more than it saves


def cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def keep_to_one_core() -> None:
    """From now on, this thread shares no picture with others, since the cores are all busy."""
    threading.current_thread().name = _WORKER


def ordered_map[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], workers: int | None = None
) -> Iterator[Result]:
    """`map` on threads. It runs only a little ahead, so memory does not grow with `items`."""
    workers = workers or cores()
    if isinstance(items, Sized):
        workers = min(workers, len(items))
    if workers <= 1:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(workers, _WORKER)
    try:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) >= 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def in_bands[Result](
    work: Callable[[slice], Result], shape: tuple[int, ...], overlap: int = 0
) -> list[Result]:
    """Share the rows of one picture among the cores, unless whole pictures already are.

    Each band reaches `overlap` rows into the next, for windows that straddle them.
    """
    height, width = shape
    busy = threading.current_thread().name.startswith(_WORKER)
    count = 1 if busy else max(1, min(cores(), height, height * width // _BAND_PIXELS))
    first, *others = (
        slice(height * band // count, height * (band + 1) // count + overlap)
        for band in range(count)
    )
    pending = [_band_pool(os.getpid()).submit(work, band) for band in others]
    return [work(first), *(future.result() for future in pending)]


@cache
def _band_pool(process: int) -> ThreadPoolExecutor:
    """One per process, since a forked child inherits the pool but not its threads."""
    return ThreadPoolExecutor(cores(), _WORKER)
