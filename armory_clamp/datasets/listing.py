"""Which splits a path holds, in any format, and which of them is meant."""

from functools import partial
from pathlib import Path

from armory_clamp._support.errors import InputError
from armory_clamp.datasets.formats import FORMATS
from armory_clamp.datasets.formats.base import WHOLE, Labels, Picture, Splits
from armory_clamp.datasets.paths import (
    PICTURE_SUFFIXES,
    frame_name,
    list_files,
    split_named,
    subfolder,
    subfolders,
)
from armory_clamp.datasets.settings import option

_SCORED_FIRST = ("dev", WHOLE, "val", "test")
_MOST_SUBFOLDERS = 20  # more are recordings or classes, and not splits


def find_splits(path: Path, label_format: str) -> Splits:
    """The labelled splits at `path` and in its subfolders or, if it has none, its pictures."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    splits, plain = _own_splits(path, label_format), partial(_plain_pictures, path)
    if splits and WHOLE not in splits:
        return splits
    folders = subfolders(path)
    if splits:  # Armory's own two splits may lie beside other labels
        folders = [folder for folder in folders if folder.name in ("dev", "train")]
    elif len(folders) > _MOST_SUBFOLDERS or plain().pictures:
        folders = [folder for folder in folders if split_named(folder.name)]
    nested = {f.name: found for f in folders if (found := _own_splits(f, label_format))}
    if not splits and len(nested) == 1 and not split_named(only := min(nested)):
        return nested[only]  # an archive's own folder, such as VOCdevkit/VOC2007
    splits |= {name: found.popitem()[1] for name, found in nested.items() if len(found) == 1}
    if len(trains := _named(splits, "train")) == 1:
        splits["train"] = splits.pop(trains[0])
    if not splits and label_format != "auto":
        raise InputError(f"{path}: holds no labels in the format {label_format!r}")
    return splits or {WHOLE: plain}


def choose_split(path: Path, splits: Splits, wanted: str | None) -> str:
    """The split that `wanted` names or, without it, the one to score."""
    if wanted:
        choices = _named(splits, wanted)
    else:
        others = [name for name in splits if name != "train"] or ["train"]
        choices = next(filter(None, (_named(splits, name) for name in _SCORED_FIRST)), others)
    if len(choices) == 1:
        return choices[0]
    if list(splits) == [WHOLE]:
        raise InputError(f"{path}: has no split {wanted!r}, nor any other")
    fault = f"has no split {wanted!r}" if wanted else "holds several sets of labels"
    raise InputError(
        f"{path}: {fault}; choose from {', '.join(splits)} with {option('subset', 'NAME')}"
    )


def _named(splits: Splits, wanted: str) -> list[str]:
    """The split of that name or else those that mean the same, as "valid" and "val2017" do."""
    meaning = split_named(wanted) or wanted
    return [wanted] if wanted in splits else [n for n in splits if split_named(n) == meaning]


def _own_splits(path: Path, label_format: str) -> Splits:
    finders = FORMATS.values() if label_format == "auto" else [FORMATS[label_format]]
    return next(filter(None, (find(path) for find in finders)), {})


def _plain_pictures(path: Path) -> Labels:
    if path.is_file():
        if path.suffix.lower() in (".txt", ".xml"):
            raise InputError(f"{path}: give the folder that holds the pictures and their labels")
        return Labels("none", path.parent, None, pictures=[Picture(path.stem, path.name)])
    files = [] if (path / "rgb").is_dir() else list_files(path, PICTURE_SUFFIXES, recursive=False)
    prefix = ""
    if not files and (folder := subfolder(path, ["rgb", "images"])):
        files, prefix = list_files(folder, PICTURE_SUFFIXES), f"{folder.name}/"
    pictures = [Picture(frame_name(file), prefix + file) for file in files]
    return Labels("none", path, None, pictures=pictures)
