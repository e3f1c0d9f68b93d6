"""Classes and functions that a config names by module and name."""

from typing import Any

from pydantic import Field

from armory_clamp._support.imports import blaming, find
from armory_clamp._support.seeds import seeded
from armory_clamp._support.settings import Settings


class Component(Settings):
    """A class or function, and its arguments. Errors name the config's `section`."""

    module: str
    name: str
    args: list[Any] = Field(default=[])
    kwargs: dict[str, Any] = Field(default={})

    def find(self, section: str) -> Any:
        """Import it."""
        return find(self.module, self.name, section)

    def build(self, section: str, **more: Any) -> Any:
        """Import it and call it, with `more` keywords."""
        return self.call(self.find(section), section, **more)

    def call(self, found: Any, section: str, **more: Any) -> Any:
        """Call what `find` gave. Whatever it draws at random is the same each time."""
        kwargs = self.kwargs | more
        if kwargs.get("clip_values"):
            kwargs["clip_values"] = tuple(kwargs["clip_values"])  # ART refuses a list
        with blaming(section), seeded(0):
            return found(*self.args, **kwargs)
