"""Importing what a config names."""

import gc
import inspect
import sys
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from armory_clamp._support.errors import InputError, unknown_setting


def find(module_name: str, name: str, section: str) -> Any:
    """What a module calls `name`. Errors name the config's `section`."""
    if not module_name.startswith("armory_clamp") and "" not in sys.path:
        sys.path.append("")  # the folder that the user runs in
    with blaming(section):
        module = import_module(module_name)
    if not hasattr(module, name):
        known = getattr(module, "__all__", dir(module))
        raise InputError(f"{section}: {module_name}: {unknown_setting(name, known, 'name')}")
    return getattr(module, name)


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Its annotations may name what only a type checker imports."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


@contextmanager
def blaming(section: str, *more: type[Exception]) -> Iterator[None]:
    """Report what other people's code raises for a bad setting, and `more`, as one line."""
    usual = ValueError, TypeError, KeyError, ImportError, OSError, SyntaxError
    try:
        yield
    except InputError:
        raise
    except usual + more as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{section}: {type(error).__name__}: {cause}") from error


@contextmanager
def quick_imports() -> Iterator[None]:
    """Pause the garbage collector, which otherwise takes a quarter of the time to import torch."""
    was_on, loaded = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > loaded and not gc.get_freeze_count():
            gc.freeze()  # with the next line, moves all to the oldest generation without a scan
            gc.unfreeze()
        if was_on:
            gc.enable()
