"""Classes and functions that a config names by module and name."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from pydantic import Field

from armory_clamp.errors import InputError
from armory_clamp.randomness import seeded
from armory_clamp.settings import Settings, unknown_setting


class Component(Settings):
    module: str
    name: str
    kwargs: dict[str, Any] = Field(default={})

    @property
    def is_ours(self) -> bool:
        return self.module.partition(".")[0] == "armory_clamp"

    def find(self, section: str) -> Any:
        if not self.is_ours and "" not in sys.path:
            sys.path.append("")  # the folder that the user runs in
        with blaming(section):
            module = import_module(self.module)
        if not hasattr(module, self.name):
            known = getattr(module, "__all__", dir(module))
            fault = unknown_setting(self.name, known).replace("setting", "name")
            raise InputError(f"{section}: {self.module}: {fault}")
        return getattr(module, self.name)

    def build(self, section: str, *arguments: Any, **more: Any) -> Any:
        """Call it. Whatever it draws at random, it draws the same each time."""
        kwargs = self.kwargs | more
        if kwargs.get("clip_values"):
            kwargs["clip_values"] = tuple(kwargs["clip_values"])  # ART refuses a list
        with blaming(section), seeded(0):
            return self.find(section)(*arguments, **kwargs)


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
