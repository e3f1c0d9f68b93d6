"""Mapping other people's class names to ours."""

import re
from collections.abc import Iterable, Mapping
from typing import Literal
from unicodedata import normalize

from armory_clamp._support.errors import InputError
from armory_clamp.frame import CLASSES

ClassMap = dict[str, Literal["pedestrian", "vehicle", "traffic_light"] | None]

# The most typical name first.
_USUAL_NAMES = {
    "pedestrian": "pedestrian person people walker",
    "vehicle": "vehicle car truck van bus buses motorcycle motorbike bicycle bike",
    "traffic_light": "trafficlight",
}


def our_labels(names: Iterable[str], class_map: Mapping[str, str | None]) -> dict[str, int | None]:
    """Our label for each of `names` that is known, the most typical first. None is 'ignore'."""
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(_plain(name), []).append(name)
    classes = _USUAL_CLASSES | {_plain(name): ours for name, ours in class_map.items()}
    return {
        name: CLASSES.get(ours or "")
        for plain, ours in classes.items()
        for name in spellings.get(plain, ())
    }


def our_class(name: str) -> str | None:
    return _USUAL_CLASSES.get(_plain(name))


def entries_for(names: Iterable[str], class_map: ClassMap) -> ClassMap:
    """The part of `class_map` that is about `names`."""
    known = set(map(_plain, names))
    return {name: ours for name, ours in class_map.items() if _plain(name) in known}


def check_class_map(names: Iterable[str], class_map: ClassMap, owner: object) -> None:
    """A misspelt entry would silently drop that category's objects."""
    if absent := class_map.keys() - entries_for(names, class_map):
        raise InputError(f"class_map: {owner} has no category {min(absent)!r}")


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", normalize("NFKC", name).casefold()).removesuffix("s")


_USUAL_CLASSES: dict[str, str | None] = {
    _plain(name): ours for ours, usual in _USUAL_NAMES.items() for name in usual.split()
}
