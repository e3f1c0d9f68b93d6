"""Class names, and matching those of a data set with those of a detector."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from unicodedata import normalize

from armory_clamp._support.errors import InputError

Classes = Mapping[int, str]  # names by label
ClassMap = dict[str, str | None]  # a new name for each old one; None drops the class

CARLA: Classes = {1: "pedestrian", 2: "vehicle", 3: "traffic_light"}
IGNORE = "ignore"  # in a class map: the boxes are regions in which detections count neither way
ANY_CLASS = -1  # the label of such a region

_NO_CLASS = ("background", "n/a", "")
_IGNORED = ("dontcare", "ignore", "ignored", "ignoreregion", "ignoredregion")
# Other words for one thing, as COCO, Pascal VOC, Darknet and KITTI spell it.
_SYNONYMS = (
    "pedestrian person people walker",
    "motorcycle motorbike",
    "bicycle bike",
    "bus buses",
    "airplane aeroplane",
    "couch sofa",
    "tv tvmonitor",
)
_VEHICLES = ("car", "truck", "van", "bus", "motorcycle", "bicycle")  # the most typical first


def by_label(names: Sequence[str] | Classes) -> dict[int, str]:
    """A detector's classes from a list, whose positions are the labels, or from a mapping.

    Placeholders such as "background" are left out.

    >>> by_label(["background", "car", "person"])
    {1: 'car', 2: 'person'}
    """
    listed = names.items() if isinstance(names, Mapping) else enumerate(names)
    return {int(label): name for label, name in listed if _spelling(name) not in _NO_CLASS}


def number_categories(
    names: Iterable[str], class_map: ClassMap
) -> tuple[dict[int, str], dict[str, int | None]]:
    """A data set's classes, and the label of each of its categories after `class_map`.

    Labels count from 1 in the order of `names`, but CARLA's classes always keep CARLA's labels.
    A dropped category or a placeholder such as "background" has the label None, and an ignored
    one `ANY_CLASS`.
    """
    new_names = {name: mapped_name(name, class_map) for name in names}
    new_names |= {old: None for old, new in new_names.items() if _spelling(new or "") in _NO_CLASS}
    kept: dict[str, str] = {}
    for name in new_names.values():
        if name is not None and name != IGNORE:
            kept.setdefault(_spelling(name), name)
    classes = dict(enumerate(kept.values(), start=1))
    if is_carla(classes):
        classes = dict(CARLA)
    labels: dict[str, int | None] = {}
    for category, name in new_names.items():
        if name is None:
            labels[category] = None
        else:
            labels[category] = ANY_CLASS if name == IGNORE else find_label(name, classes)
    return classes, labels


def renamed(classes: Classes, class_map: ClassMap) -> dict[int, str]:
    """A detector's classes after `class_map`. Several labels may then share a name."""
    names = {label: mapped_name(name, class_map) for label, name in classes.items()}
    return {label: name for label, name in names.items() if name is not None and name != IGNORE}


def mapped_name(name: str, class_map: ClassMap) -> str | None:
    """What `class_map` makes of `name`: another name, None, or the name as it is.

    KITTI's "DontCare" and the like become `IGNORE`, unless the map says otherwise.
    """
    for compare in (_spelling, _singular):
        for old, new in class_map.items():
            if compare(old) == compare(name):
                return new
    return IGNORE if _singular(name) in _IGNORED else name


def entries_for(names: Iterable[str], class_map: ClassMap) -> ClassMap:
    """The part of `class_map` that is about `names`."""
    known = set(map(_singular, names))
    return {old: new for old, new in class_map.items() if _singular(old) in known}


def check_class_map(names: Iterable[str], class_map: ClassMap, owner: object) -> None:
    """Refuse an entry about none of `names`, since a misspelt one would silently do nothing."""
    if absent := class_map.keys() - entries_for(names, class_map):
        raise InputError(f"class_map: {owner} has no category {min(absent)!r}")


def find_label(name: str, classes: Classes) -> int | None:
    """The label in `classes` of the class that `name` is, or belongs to.

    Case, spacing, plurals and synonyms do not matter. A car belongs to "vehicle".
    """
    for compare in (_spelling, _meaning):
        for label, other in classes.items():
            if compare(other) == compare(name):
                return label
    return find_label("vehicle", classes) if _is_a_vehicle(name) else None


def translation(source: Classes, target: Classes) -> dict[int, int]:
    """The label in `target` for each label in `source` that has one, the most typical first."""
    ordered = sorted(source, key=lambda label: _rank_among_vehicles(source[label]))
    found = {label: find_label(source[label], target) for label in ordered}
    return {label: other for label, other in found.items() if other is not None}


def scored_classes(data: Classes, detector: Classes) -> dict[int, str]:
    """The classes on which a detector is scored on some data.

    They are CARLA's three if either side has those. Otherwise they are those of the data that the
    detector can report, with kinds of vehicle merged if it knows only "vehicle".
    """
    if is_carla(data) or is_carla(detector):
        return dict(CARLA)
    reported = set(translation(detector, data).values())
    classes = {label: name for label, name in data.items() if label in reported}
    for label, name in data.items():
        broader = find_label(name, detector)
        if broader is not None and find_label(name, classes) is None:
            classes[label] = detector[broader]
    return dict(sorted(classes.items()))


def pooled_classes(sources: Sequence[Classes]) -> dict[int, str]:
    """One set of classes for several data sets: CARLA's if one has those, or else all by name."""
    if any(map(is_carla, sources)):
        return dict(CARLA)
    return number_categories((name for each in sources for name in each.values()), {})[0]


def is_carla(classes: Classes) -> bool:
    """Whether these are CARLA's classes: "vehicle", one or both of the other two, and no more."""
    names, carla = set(map(_meaning, classes.values())), set(map(_meaning, CARLA.values()))
    return "vehicle" in names and len(names) > 1 and names <= carla


@lru_cache(maxsize=4096)
def _spelling(name: str) -> str:
    return re.sub(r"[\s_-]", "", normalize("NFKC", name).casefold())


def _singular(name: str) -> str:
    return re.sub(r"(?<=..)s$", "", _spelling(name))


@lru_cache(maxsize=4096)
def _meaning(name: str) -> str:
    return _USUAL_WORDS.get(_singular(name), _singular(name))


def _is_a_vehicle(name: str) -> bool:
    return _rank_among_vehicles(name) > 0


def _rank_among_vehicles(name: str) -> int:
    kinds = list(map(_meaning, _VEHICLES))
    return kinds.index(_meaning(name)) + 1 if _meaning(name) in kinds else 0


_USUAL_WORDS = {_singular(word): words.split()[0] for words in _SYNONYMS for word in words.split()}
