"""Importing what a config names."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from armory_clamp._support.errors import InputError
from armory_clamp._support.settings import unknown_setting


def find(module_name: str, name: str, section: str) -> Any:
    if not module_name.startswith("armory_clamp") and "" not in sys.path:
        sys.path.append("")  # the folder that the user runs in
    with blaming(section):
        module = import_module(module_name)
    if not hasattr(module, name):
        known = getattr(module, "__all__", dir(module))
        raise InputError(f"{section}: {module_name}: {unknown_setting(name, known, 'name')}")
    return getattr(module, name)


@contextmanager
def blaming(section: str) -> Iterator[None]:
    """Report what other people's loaders raise for a bad setting as one line."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, ImportError, OSError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{section}: {type(error).__name__}: {cause}") from error
