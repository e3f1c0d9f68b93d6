"""YOLO's text files of boxes or polygons, with Ultralytics' YAML or Darknet's list of names."""

import logging
import os
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import read_text
from armory_clamp.datasets.formats.base import (
    WHOLE,
    Labels,
    Picture,
    Splits,
    is_number,
    label_files,
    lines_of,
    listed_in,
    numbers_in,
)
from armory_clamp.datasets.paths import (
    PICTURE_SUFFIXES,
    PictureFinder,
    by_name,
    frame_name,
    list_files,
    path_parts,
    split_named,
    subfolder,
    subfolders,
)
from armory_clamp.datasets.settings import option

log = logging.getLogger(__name__)

_YAML_SUFFIXES = (".yaml", ".yml")
_PICTURE_FOLDERS = ("images", "rgb", "data")


@dataclass(frozen=True)
class _Description:
    """What a YAML or a list of names says. `splits` has each one's folders or lists of pictures."""

    file: Path
    names: dict[int, str]
    base: str = ""
    splits: dict[str, list[str]] = field(default_factory=dict)
    has_keypoints: bool = False


def find(path: Path) -> Splits:
    """A YAML, or a folder with one, or with text files in labels/ or beside the pictures."""
    if path.is_file() and path.suffix.lower() not in _YAML_SUFFIXES:
        return {}
    root = path if path.is_dir() else path.parent
    about = _description(root) if path.is_dir() else _read_yaml(path)
    if path.is_file() and not about:
        raise InputError(f"{path}: has no `names`, so it describes no YOLO data")
    if about and about.splits:
        return _listed_splits(about)
    folders = _picture_folders(root)
    if not folders:
        return {}
    if not about and split_named(root.absolute().name):  # one split of a larger set
        about = _description(root.absolute().parent)
    return {name: partial(_read_folder, root, each, about) for name, each in folders.items()}


def _picture_folders(root: Path) -> dict[str, Path]:
    """By split, where no YAML lists them."""
    pictures, labels = subfolder(root, _PICTURE_FOLDERS), subfolder(root, ["labels"])
    if pictures and labels and label_files(labels, ".txt"):
        named = {split_named(each.name) or "": each for each in subfolders(pictures)}
        is_split = named and "" not in named and len(named) == len(subfolders(pictures))
        return named if is_split else {WHOLE: pictures}
    darknet = {  # as CVAT exports it
        split_named(each.name.removesuffix("_data")) or each.name: each
        for each in subfolders(root)
        if each.name.startswith("obj_") and each.name.endswith("_data")
    }
    beside = next(filter(_has_labels_beside, filter(None, (pictures, root))), None)
    return {WHOLE: beside} if beside else darknet


def _has_labels_beside(pictures: Path) -> bool:
    texts = label_files(pictures, ".txt", recursive=False)
    names = texts and texts.keys() & by_name(pictures, PICTURE_SUFFIXES, recursive=False)
    rows = (words for name in sorted(names) for _, words in lines_of(texts[name]))
    return is_number(next(rows, [""])[0])  # and not, say, captions


def _description(folder: Path) -> _Description | None:
    yamls = (_read_yaml(folder / file) for file in list_files(folder, _YAML_SUFFIXES, False))
    found = [about for about in yamls if about]
    found = [about for about in found if about.splits] or found
    if any((each.names, each.splits) != (found[0].names, found[0].splits) for each in found):
        choices = " or ".join(str(about.file) for about in found)
        raise InputError(f"{folder}: its YAML files disagree; give the path of one: {choices}")
    if found:
        return found[0]
    for place in (folder, folder / "labels", folder / "images"):
        for file in list_files(place, {".txt", ".names", ".labels"}, recursive=False):
            if file.lower() == "classes.txt" or not file.lower().endswith(".txt"):
                return _Description(place / file, dict(enumerate(listed_in(place / file))))
    return None


def _read_yaml(path: Path) -> _Description | None:
    import yaml

    text = read_text(path)
    if "names" not in text:
        return None
    try:
        # This loader builds only text, lists and dicts, so a class named "no" stays a name.
        content: Any = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise InputError(f"{path}: not a readable YAML file ({cause})") from None
    if not isinstance(content, dict) or "names" not in content:
        return None
    names = content["names"]
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        key.isdecimal() and isinstance(name, str) for key, name in names.items()
    ):
        raise InputError(f"{path}: names: expected a list, or a name for each class number")
    splits: dict[str, list[str]] = {}
    for key in sorted(content, key=lambda key: split_named(key) != "val"):
        places = content[key] if isinstance(content[key], list) else [content[key]]
        places = [place for place in map(str, places) if place not in ("", "null", "~")]
        # Small sets give one folder as both train and val; it cannot serve as both.
        if key.isalpha() and (name := split_named(key)) and places not in ([], *splits.values()):
            splits[name] = places
    numbered = dict(sorted((int(key), name) for key, name in names.items()))
    return _Description(
        path, numbered, str(content.get("path", "")), splits, "kpt_shape" in content
    )


def _listed_splits(about: _Description) -> Splits:
    splits: Splits = {}
    for name, places in about.splits.items():
        found = [each for place in places if (each := _resolve(about, place))]
        if len(found) == len(places):
            splits[name] = partial(_read_listed, about, found)
        elif name != "test":  # Roboflow lists all three splits, even those that it did not export
            log.warning("%s: leaving out %s, whose %s is not there", about.file, name, places)
    if not splits:
        raise InputError(f"{about.file}: none of its splits is there; correct `path` and theirs")
    return splits


def _read_listed(about: _Description, places: list[tuple[Path, Path]]) -> Labels:
    root, files = places[0][0], []
    for _, place in places:
        if place.is_dir():
            below = Path(os.path.relpath(place, root)).as_posix()
            files += [f"{below}/{file}" for file in list_files(place, PICTURE_SUFFIXES)]
        else:
            files += map(PictureFinder(root, place).find, listed_in(place))
    return _read(root, [file.removeprefix("./") for file in files], about)


def _resolve(about: _Description, place: str) -> tuple[Path, Path] | None:
    """The data's root, and a split's folder or list.

    A YAML's paths are often those of the machine that wrote it, so its own folder comes first.
    """
    home, parts = about.file.parent, path_parts(place)
    named = [part for part in parts if part != ".."]
    stated = home / about.base.replace("\\", "/")
    roots = [home, stated] if ".." in path_parts(about.base) else [stated, home]
    starts = range(max(len(named) - 1, 1)) if ".." in parts else [0]
    candidates = [(root, root.joinpath(*named[start:])) for root in roots for start in starts]
    elsewhere = Path(os.path.normpath(stated / place))
    candidates.append((elsewhere.parent, elsewhere))
    return next(((root, found) for root, found in candidates if found.exists()), None)


def _read_folder(root: Path, folder: Path, about: _Description | None) -> Labels:
    files = list_files(folder, PICTURE_SUFFIXES, recursive=folder != root)
    return _read(root, [(folder / file).relative_to(root).as_posix() for file in files], about)


def _read(root: Path, files: list[str], about: _Description | None) -> Labels:
    labels = Labels("YOLO", root, about.file if about else root, "cxcywh", "fractions")
    names = about.names if about else {}
    labels.categories = list(names.values())
    categories = {float(number): index for index, number in enumerate(names)}
    folders = sorted({file.rpartition("/")[0] for file in files})
    texts = {folder: _label_files(root / folder) for folder in folders}
    common = os.path.commonpath(folders or [""])
    for index, file in enumerate(files):
        folder, _, own = file.rpartition("/")
        text = texts[folder].pop(frame_name(own), None)  # a picture of no object needs none
        labels.pictures.append(Picture(frame_name(file[len(common) :].lstrip("/")), file, text))
        for where, words in lines_of(text) if text else ():
            number, *values = numbers_in(words, where)
            if number not in categories:
                if about or number < 0 or not number.is_integer():
                    listing = f" in {about.file}" if about else ""
                    raise InputError(f"{where}: there is no class {words[0]}{listing}")
                categories[number] = labels.category(str(int(number)))
            box = _box(values[:4] if about and about.has_keypoints else values, where)
            labels.add_box(index, categories[number], box)
    if left := [text for folder in folders if folder for text in texts[folder].values()]:
        log.warning("%d label files have no picture of their name, such as %s", len(left), left[0])
    if not about:
        how = option("class_map", "0=person")
        log.warning("%s: no YAML or classes.txt names its classes; name them with %s", root, how)
    return labels


def _label_files(pictures: Path) -> dict[str, Path]:
    """In the labels/ that mirrors the last images/ of the path, or else beside the pictures."""
    pictures = pictures.absolute()
    for folder in (pictures, *pictures.parents):
        if folder.name.lower() in _PICTURE_FOLDERS and (
            labels := subfolder(folder.parent, ["labels"])
        ):
            if found := label_files(labels / pictures.relative_to(folder), ".txt", recursive=False):
                return found
            break
    return label_files(pictures, ".txt", recursive=False)


def _box(values: list[float], where: str) -> list[float]:
    """The centre and size of a box, or of the box around a polygon."""
    if len(values) == 4:
        return values
    if len(values) < 6 or len(values) % 2:
        raise InputError(
            f"{where}: expected a class and then a box's 4 numbers or a polygon's x y pairs, "
            f"not {len(values)} numbers; remove any score or track number"
        )
    x, y = values[::2], values[1::2]
    return [(min(x) + max(x)) / 2, (min(y) + max(y)) / 2, max(x) - min(x), max(y) - min(y)]
