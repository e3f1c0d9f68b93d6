"""Finding files in a data set's folders, however another machine spelt their paths."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path
from unicodedata import normalize
from urllib.parse import unquote

from armory_clamp._support.errors import InputError

PICTURE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp"})
PICTURE_FOLDERS = ("rgb", "images", "image_2", "JPEGImages", "data")
_SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "eval": "val",
    "dev": "dev",
    "test": "test",
    "testing": "test",
}


def split_named(name: str) -> str | None:
    """The split that a folder's or file's name ends in: "val" for "instances_valid2017"."""
    words = re.findall("[a-z]+", name.lower())
    return _SPLIT_WORDS.get(words[-1]) if words else None


def children(folder: Path) -> list[os.DirEntry[str]]:
    """What a folder holds, in order, without hidden files such as macOS's `._name.png`."""
    if not folder.is_dir():
        return []
    with os.scandir(folder) as items:
        shown = [item for item in items if not item.name.startswith((".", "__MACOSX"))]
    return sorted(shown, key=lambda item: item.name)


def subfolders(folder: Path) -> list[Path]:
    return [Path(item) for item in children(folder) if item.is_dir()]


def subfolder(folder: Path, names: Iterable[str]) -> Path | None:
    """The first of `names` that is a folder in `folder`, in any case."""
    found = {each.name.lower(): each for each in subfolders(folder)}
    return next((found[name.lower()] for name in names if name.lower() in found), None)


def list_files(folder: Path, suffixes: Collection[str], recursive: bool = True) -> list[str]:
    """Sorted paths below `folder` that have one of the lower-case `suffixes`, in any case."""
    found = []
    for item in children(folder):
        if item.is_dir():
            below = list_files(Path(item), suffixes) if recursive else []
            found += [f"{item.name}/{file}" for file in below]
        elif item.name[item.name.rfind(".") :].lower() in suffixes:
            found.append(item.name)
    return sorted(found)


def frame_name(file: str) -> str:
    """A path without its suffix. macOS spells an accent as two characters, and editors as one."""
    return normalize("NFC", file.rpartition(".")[0] or file)


def by_name(folder: Path, suffixes: Collection[str], recursive: bool = True) -> dict[str, str]:
    """`list_files`, each under its `frame_name`."""
    files = list_files(folder, suffixes, recursive)
    check_names(folder, ((frame_name(file), file) for file in files))
    return {frame_name(file): file for file in files}


def check_names(folder: Path, named: Iterable[tuple[str, str]]) -> None:
    """Refuse two files under one name."""
    seen: dict[str, str] = {}
    for name, file in named:
        if name in seen:
            raise InputError(f"{folder}: {seen[name]} and {file} would both be frame {name!r}")
        seen[name] = file


def path_parts(path: str) -> list[str]:
    """The folders and file of a path from any system. An absolute one starts with ".."."""
    parts = [part for part in re.split(r"[\\/]", path) if part not in ("", ".")]
    return ["..", *parts] if re.match(r"[\\/]|\w+:[\\/]", path) else parts


class PictureFinder:
    """Finds inside `root` the pictures that the file `listed_in` names. It never looks outside."""

    def __init__(self, root: Path, listed_in: Path) -> None:
        self.root, self.listed_in = root, listed_in
        split = listed_in.stem.rpartition("_")[2].strip(".")  # instances_val2017 lists val2017/
        self._prefixes = [
            "".join(f"{part}/" for part in (folder, below) if part)
            for folder in ("", *PICTURE_FOLDERS)
            for below in dict.fromkeys(("", split))
        ]
        self._folders: dict[str, dict[str, str]] = {}

    def find(self, listed: str) -> str:
        """The picture's path below `root`."""
        parts = path_parts(listed)
        if ".." not in parts:
            path = "/".join(parts)
            for prefix in self._prefixes:
                folder, slash, file = (prefix + path).rpartition("/")
                if found := self._files_in(folder).get(normalize("NFC", file)):
                    return folder + slash + found
        fitting = self._best_fits(parts) or self._best_fits(path_parts(unquote(listed)))
        if len(fitting) == 1:
            return fitting[0]
        if fitting:
            raise InputError(
                f"{self.listed_in}: {listed!r} could be {fitting[0]} or {fitting[1]}; "
                "list it by its path inside the folder"
            )
        if ".." in parts:
            raise InputError(
                f"{self.listed_in}: {listed!r} lies outside the folder, and no picture in "
                f"{self.root} has that name; copy the pictures into {self.root / 'images'}"
            )
        missing = self.root.joinpath(*parts)
        raise InputError(f"{missing}: no such file, though {self.listed_in.name} lists it")

    def _files_in(self, folder: str) -> dict[str, str]:
        if folder not in self._folders:
            names = (item.name for item in children(self.root / folder) if item.is_file())
            self._folders[folder] = {normalize("NFC", name): name for name in names}
        return self._folders[folder]

    def _best_fits(self, parts: list[str]) -> list[str]:
        """The pictures of that file name whose folders agree with most of `parts`."""
        wanted = [_folded(part) for part in reversed(parts)]
        own_split = split_named(self.listed_in.stem)
        fits = defaultdict(list)
        for file in self._by_file_name.get(wanted[0], []) if wanted else []:
            found = [_folded(part) for part in reversed(file.split("/"))]
            shared = [*map(str.__eq__, found, wanted, strict=False), False].index(False)
            is_usual = file.partition("/")[0] in PICTURE_FOLDERS
            # cam1/a.png is not cam2/a.png, but a path from another machine says nothing.
            agrees = ".." in parts or shared >= min(len(wanted), len(found) - is_usual)
            splits = set(map(split_named, found[shared:])) - {None, own_split}
            if agrees and not (own_split and splits):
                fits[shared, is_usual].append(file)
        return fits[max(fits)] if fits else []

    @cached_property
    def _by_file_name(self) -> dict[str, list[str]]:
        files = defaultdict(list)
        for file in list_files(self.root, PICTURE_SUFFIXES):
            folder, _, name = file.rpartition("/")
            if not re.search("(?i)depth|mask|segmentation", folder):  # these share pictures' names
                files[_folded(name)].append(file)
        return files


def _folded(name: str) -> str:
    return normalize("NFC", name).casefold()
