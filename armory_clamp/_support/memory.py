"""How much memory there is, and not paying for it twice."""

import ctypes
import platform
from functools import cache
from pathlib import Path

import psutil

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # glibc's numbers for these settings
_CONTAINER = Path("/sys/fs/cgroup/memory.max")


@cache
def keep_freed_memory() -> None:
    """Have this process reuse the large blocks that it frees.

    glibc would hand each back at once, and every attack step would then fault its pages in again.
    """
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_MMAP_MAX, 0)
        library.mallopt(_TRIM_THRESHOLD, 2**31 - 1)


def used_bytes() -> int:
    """By this process."""
    return psutil.Process().memory_info().rss


def spare_bytes() -> int:
    """What other processes could still take, within any limit of the container's."""
    spare = psutil.virtual_memory().available
    limit = _CONTAINER.read_text().strip() if _CONTAINER.is_file() else "max"
    return spare if limit == "max" else min(spare, int(limit) - used_bytes())
