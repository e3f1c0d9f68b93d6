"""From boxes as a file writes them to corners in pixels, refusing what cannot be meant as read."""

import re
from collections.abc import Callable
from typing import get_args

import numpy as np

from armory_clamp._support.errors import InputError
from armory_clamp._support.sampling import spread
from armory_clamp.classes import ANY_CLASS, number_categories
from armory_clamp.datasets.formats.base import Labels
from armory_clamp.datasets.settings import BoxFormat, FolderSettings, option
from armory_clamp.frame import Objects, box_areas

_SAMPLE = 500  # boxes that a reading is tested on
_LARGEST_FRACTION = 2  # a box may reach past the frame
_FEWEST_MISFITS = 3  # one or two boxes that leave the frame are no evidence
_DROPPED = 0
_WORDS = {
    "xywh": "x, y, width, height",
    "xyxy": "x1, y1, x2, y2",
    "cxcywh": "centre x, centre y, width, height",
}


class BoxTable:
    """The boxes of one split. `size_of` gives the width and height of a picture, by its index."""

    def __init__(
        self, labels: Labels, settings: FolderSettings, size_of: Callable[[int], tuple[int, int]]
    ) -> None:
        self._source, self._pictures = labels.source, labels.pictures
        rows = np.frombuffer(labels.rows, np.int64).reshape(-1, 3)
        order = np.argsort(rows[:, 0], kind="stable")
        self._picture, category, flagged = rows[order].T
        numbers = np.frombuffer(labels.numbers).reshape(-1, 6)[order]
        self._values, self._degrees, areas = numbers[:, :4], numbers[:, 4], numbers[:, 5]
        self._starts = np.searchsorted(self._picture, np.arange(len(labels.pictures) + 1))

        _check_names([labels.categories[index] for index in np.unique(category)], labels.source)
        self.classes, by_name = number_categories(labels.categories, settings.class_map)
        by_index = np.array([by_name[name] or _DROPPED for name in labels.categories], np.int64)
        self._labels = by_index[category]
        is_crowd = flagged.astype(bool) & (settings.crowds == "ignore")
        self._is_region = is_crowd | (self._labels == ANY_CLASS)

        units = labels.box_units if settings.box_units == "auto" else settings.box_units
        self._in_fractions = units == "fractions"
        self._format = labels.box_format if settings.box_format == "auto" else settings.box_format
        self._refuse_first(~np.isfinite(numbers[:, :5].sum(axis=1)), "is not finite")
        if len(numbers) and settings.box_units == "auto":
            self._check_units()
        if len(numbers) and settings.box_format == "auto":
            self._check_format(areas, size_of)
        corners = _corners(self._values, self._format)
        self._refuse_first(
            (corners[:, 2:] < corners[:, :2]).any(axis=1) & (self._labels != _DROPPED),
            f"has a negative width or height as {_WORDS[self._format]}; correct it, or see "
            + option("box_format", "FORMAT"),
        )

    def of(self, picture: int, width: int, height: int) -> tuple[Objects, Objects]:
        """A picture's objects and its ignored regions, clipped to it, without empty boxes."""
        own, size = slice(*self._starts[picture : picture + 2]), np.array([width, height] * 2)
        boxes = _corners(self._values[own], self._format)
        if self._in_fractions:
            # Six decimals of a side are a few thousandths of a pixel off, which would move the
            # pixels that a box of whole numbers covers.
            boxes = (boxes * size).round(2)
        boxes = _enclosing(boxes, self._degrees[own]).clip(0, size).astype(np.float32)
        labels, is_region = self._labels[own], self._is_region[own]
        kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1) & (labels != _DROPPED)
        objects, regions = kept & ~is_region, kept & is_region
        return Objects(boxes[objects], labels[objects]), Objects(boxes[regions], labels[regions])

    def labels(self, pictures: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The labels of these pictures' objects, and those of their ignored regions."""
        kept = np.isin(self._picture, pictures) & (self._labels != _DROPPED)
        return self._labels[kept & ~self._is_region], self._labels[kept & self._is_region]

    def __len__(self) -> int:
        return len(self._labels)

    def _check_units(self) -> None:
        is_small = abs(self._values).max(axis=1) <= _LARGEST_FRACTION
        if self._in_fractions:
            how = option("box_units", "pixels")
            self._refuse_first(~is_small, f"is not in fractions of the picture; if so, pass {how}")
        elif (is_small & self._values.any(axis=1)).mean() > 0.5:
            raise InputError(
                f"{self._source}: its boxes lie in 0-1, so they cannot be pixels; "
                f"pass {option('box_units', 'fractions')}"
            )

    def _check_format(self, areas: np.ndarray, size_of: Callable[[int], tuple[int, int]]) -> None:
        """Refuse boxes that leave their pictures as read, or that fit their stated areas only
        as corners."""
        sample = spread(len(self), _SAMPLE)
        values, areas = self._values[sample], areas[sample]
        shares = values
        if not self._in_fractions:
            sizes = {index: size_of(index) for index in set(self._picture[sample].tolist())}
            shares = values / np.tile([sizes[index] for index in self._picture[sample]], 2)
        misfits = _misfits(shares, self._format, slack=0.03)
        has_area = {
            each: np.isclose(box_areas(_corners(values, each)), areas, rtol=0.01).mean() > 0.9
            for each in (self._format, "xyxy")
        }
        are_many = misfits.sum() >= _FEWEST_MISFITS and misfits.mean() > 0.1
        for other in sorted(set(get_args(BoxFormat)) - {self._format}, reverse=True):
            # Few sets of boxes are valid as corners by chance, so less evidence is enough.
            is_suspect = are_many or (
                other == "xyxy" and (misfits.any() or (has_area[other] and areas.any()))
            )
            if is_suspect and _misfits(shares, other, slack=0.01).mean() <= 0.02:
                raise InputError(
                    f"{self._source}: its boxes make sense as {_WORDS[other]}, but not as "
                    f"{_WORDS[self._format]}; pass {option('box_format', other)}, "
                    f"or {self._format} to read them so all the same"
                )
        if are_many and misfits.mean() > 0.5:
            raise InputError(
                f"{self._source}: {misfits.mean():.0%} of its boxes do not fit in their pictures. "
                "Were those resized after labelling? To clip the boxes all the same, pass "
                + option("box_format", self._format)
            )

    def _refuse_first(self, wrong: np.ndarray, fault: str) -> None:
        if wrong.any():
            picture = self._pictures[self._picture[wrong.argmax()]]
            box = self._values[wrong.argmax()].tolist()
            raise InputError(f"{picture.label_file}: the box {box} of {picture.name} {fault}")


def _check_names(categories: list[str], source: object) -> None:
    for name in categories:
        if not name.strip() or re.search(r"[\x00-\x1f\x7f-\x9f]", name):
            raise InputError(f"{source}: the category {name!r} needs a name in plain characters")


def _corners(values: np.ndarray, box_format: str) -> np.ndarray:
    first, second = values[:, :2], values[:, 2:]
    if box_format == "cxcywh":
        return np.hstack([first - second / 2, first + second / 2])
    return np.hstack([first, first + second]) if box_format == "xywh" else values


def _misfits(shares: np.ndarray, box_format: str, slack: float) -> np.ndarray:
    """Which boxes, in shares of their picture's sides, are inside out or reach past it."""
    corners = _corners(shares, box_format)
    is_outside = (abs(corners - 0.5) > 0.5 + slack).any(axis=1)
    return is_outside | (corners[:, 2:] < corners[:, :2]).any(axis=1)


def _enclosing(boxes: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """The upright box around each box, once it is turned about its centre."""
    angles, sides = np.radians(degrees)[:, None], boxes[:, 2:] - boxes[:, :2]
    growth = (sides * abs(np.cos(angles)) + sides[:, ::-1] * abs(np.sin(angles)) - sides) / 2
    return boxes + np.hstack([-growth, growth])
