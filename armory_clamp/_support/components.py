"""Classes and functions that a config names by module and name."""

from typing import Any

from pydantic import Field

from armory_clamp._support.imports import blaming, find
from armory_clamp._support.seeds import seeded
from armory_clamp._support.settings import Settings


class Component(Settings):
    module: str
    name: str
    kwargs: dict[str, Any] = Field(default={})

    @property
    def is_ours(self) -> bool:
        return self.module.partition(".")[0] == "armory_clamp"

    def find(self, section: str) -> Any:
        return find(self.module, self.name, section)

    def build(self, section: str, *arguments: Any, **more: Any) -> Any:
        return self.call(self.find(section), section, *arguments, **more)

    def call(self, found: Any, section: str, *arguments: Any, **more: Any) -> Any:
        """Whatever it draws at random, it draws the same each time."""
        kwargs = self.kwargs | more
        if kwargs.get("clip_values"):
            kwargs["clip_values"] = tuple(kwargs["clip_values"])  # ART refuses a list
        with blaming(section), seeded(0):
            return found(*arguments, **kwargs)
