"""Making other people's code repeatable, though it draws from the global generators."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_ONE_AT_A_TIME = threading.RLock()


@contextmanager
def seeded(seed: int, needed: bool = True) -> Iterator[None]:
    """Seed Python, NumPy and torch, and put their states back afterwards.

    The generators are shared, so threads take turns here, unless it is not `needed`.
    """
    if not needed:
        yield
        return
    # A GPU that is not in use is left alone: its driver may be too old to start.
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with _ONE_AT_A_TIME, torch.random.fork_rng(gpus):
        pythons, numpys = random.getstate(), np.random.get_state()  # noqa: NPY002
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        for generator in (torch.default_generator, *torch.cuda.default_generators[: len(gpus)]):
            generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(pythons)
            np.random.set_state(numpys)  # noqa: NPY002


def child_seed(rng: np.random.Generator) -> int:
    """A fresh seed that leaves `rng`'s own sequence as it was."""
    return int(rng.spawn(1)[0].integers(2**32))
