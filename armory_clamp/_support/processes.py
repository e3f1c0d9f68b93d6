"""Other processes, for work that holds the GIL."""

import signal
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

import cloudpickle
from loky import ProcessPoolExecutor

from armory_clamp._support.memory import keep_freed_memory
from armory_clamp._support.threads import keep_to_one_core

_ONE_CORE = {
    "CUDA_VISIBLE_DEVICES": "",
    "MKL_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
}
_IDLE_SECONDS = 120  # so that none outlives a parent that was killed
_state: list[Any] = []  # in a worker, its own


class Processes[State]:
    """`count` workers, each with one core and its own copy of `state`.

    The code of `modules` goes with it. With a `count` of 0, work is done in this process as soon
    as it is submitted.
    """

    def __init__(self, state: State, count: int, modules: Iterable[str] = ()) -> None:
        self.state, self.count = state, count
        self._pool = count and ProcessPoolExecutor(
            count,
            timeout=_IDLE_SECONDS,
            initializer=_start,
            initargs=(_pickled(state, modules),),
            env=_ONE_CORE,
        )

    def submit[Result](self, work: Callable[..., Result], *arguments: Any) -> Future[Result]:
        """Have `work(state, *arguments)` called."""
        if self._pool:
            return self._pool.submit(_call, work, *arguments)
        done: Future[Result] = Future()
        done.set_result(work(self.state, *arguments))
        return done

    def close(self) -> None:
        """Stop the workers, whatever they are doing."""
        if self._pool:
            self._pool.shutdown(kill_workers=True)


def _pickled(value: Any, modules: Iterable[str]) -> bytes:
    for name in sys.modules.keys() & modules:
        cloudpickle.register_pickle_by_value(sys.modules[name])
    return cloudpickle.dumps(value)


def _start(state: bytes) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    keep_freed_memory()
    keep_to_one_core()
    _state.append(cloudpickle.loads(state))


def _call[Result](work: Callable[..., Result], *arguments: Any) -> Result:
    return work(_state[0], *arguments)
