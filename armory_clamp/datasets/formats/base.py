"""What the reader of a label format returns, and what the readers share."""

import logging
import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import read_text
from armory_clamp.datasets.paths import (
    PICTURE_SUFFIXES,
    by_name,
    frame_name,
    path_parts,
    split_named,
)
from armory_clamp.datasets.settings import BoxFormat, BoxUnits

log = logging.getLogger(__name__)

WHOLE = "all"  # the split of data that has no others
CLASS_LISTS = ("classes.txt", "labels.txt", "labelmap.txt", "readme.txt")  # text, but no labels


@dataclass(frozen=True, slots=True)
class Picture:
    """`file` is below the data's root. `size` is the width and height that its labels state."""

    name: str
    file: str
    label_file: Path | None = None
    size: tuple[int, int] | None = None
    focal: float | None = None


@dataclass(eq=False)
class Labels:
    """One split's pictures, and its boxes as they are written, in columns to keep millions small.

    `source` is the file or folder of labels, or None if the pictures have none. `depth_scale` is
    the metres per unit of 16-bit depth, where the layout fixes it.
    """

    format: str
    root: Path
    source: Path | None
    box_format: BoxFormat = "xyxy"
    box_units: BoxUnits = "pixels"
    depth_scale: float | None = None
    pictures: list[Picture] = field(default_factory=list)
    categories: list[str] = field(default_factory=list)
    numbers: array[float] = field(default_factory=lambda: array("d"))
    rows: array[int] = field(default_factory=lambda: array("q"))

    def add_box(
        self,
        picture: int,
        category: int,
        box: Sequence[float],
        is_crowd: bool = False,
        degrees: float = 0,
        area: float = 0,
    ) -> None:
        """By indices into `pictures` and `categories`. `degrees` turns it about its centre."""
        self.rows.extend((picture, category, is_crowd))
        self.numbers.extend((*box, degrees, area))

    def category(self, name: str) -> int:
        """The index of a category, for formats that name them only in their boxes."""
        if name not in self.categories:
            self.categories.append(name)
        return self.categories.index(name)


Splits = dict[str, Callable[[], Labels]]  # each is read only when it is called
Subset = Path | str | None  # a list of frames, a subfolder, or all


def lines_of(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Each line that is not blank or a comment: where it is, for messages, and its words."""
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        if (words := line.split()) and not words[0].startswith("#"):
            yield f"{path}: line {number}", words


def listed_in(path: Path) -> list[str]:
    """The lines of a list of names or paths."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def is_number(word: str) -> bool:
    try:
        return math.isfinite(float(word))
    except ValueError:
        return False


def numbers_in(words: Sequence[str], where: object) -> list[float]:
    if wrong := [word for word in words if not is_number(word)]:
        hint = "; write decimals with a point, and no commas" if "," in wrong[0] else ""
        raise InputError(f"{where}: expected a number, not {wrong[0]!r:.40}{hint}")
    return list(map(float, words))


def label_files(folder: Path, suffix: str, recursive: bool = True) -> dict[str, Path]:
    """The files that each label one picture, by that picture's name."""
    files = by_name(folder, {suffix}, recursive).items()
    return {name: folder / file for name, file in files if file.lower() not in CLASS_LISTS}


def subsets(files: dict[str, Path], lists: Path) -> dict[str, Subset]:
    """The splits of label `files`: the lists in a folder such as ImageSets/, or their subfolders.

    VOC's lists for one class (car_train.txt) and of both splits (trainval.txt) are no splits.
    """
    texts = by_name(lists, {".txt"}, recursive=False).items()
    found: dict[str, Subset] = {
        split: lists / file
        for name, file in texts
        if name.isalpha() and (split := split_named(name))
        # The benchmarks withhold the labels of their test splits.
        if files.keys() & _names_in(lists / file, files)
    }
    folders = {name.rpartition("/")[0] for name in files}
    named: dict[str, Subset] = {split: f for f in folders if (split := split_named(f))}
    return found or (named if 0 < len(named) == len(folders) else {WHOLE: None})


def paired(
    pictures: Path, files: dict[str, Path], subset: Subset, recursive: bool = True
) -> Iterator[tuple[str, str | None, Path]]:
    """Each label file of a split: its name, its picture, and itself.

    A picture is a path below `pictures`, or None if none has that name.
    """
    found = by_name(pictures, PICTURE_SUFFIXES, recursive)
    wanted = set(files)
    if isinstance(subset, Path):
        wanted = _names_in(subset, files)
        if missing := wanted - files.keys():
            raise InputError(f"{subset}: lists {min(missing)!r}, which has no label file")
    elif subset:
        wanted = {name for name in files if name.startswith(f"{subset}/")}
    elif unlabelled := found.keys() - files.keys():
        log.warning(
            "%s: leaving out %d pictures that have no label file of their name, such as %s",
            *(pictures, len(unlabelled), found[min(unlabelled)]),
        )
    return ((name, found.get(name), file) for name, file in files.items() if name in wanted)


def _names_in(listing: Path, files: dict[str, Path]) -> set[str]:
    """The frames that a list names, with or without their suffix."""
    listed = ("/".join(path_parts(line)) for line in listed_in(listing))
    return {name if name in files else frame_name(name) for name in listed}
