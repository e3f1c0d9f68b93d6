"""Which files under a path are frames, and what each is named."""

import os
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from unicodedata import normalize

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import inside
from armory_clamp.classes import ClassMap
from armory_clamp.datasets.coco import LabelledImage, read_coco

_IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp"}


@dataclass(frozen=True, slots=True)
class Entry:
    """Its files are paths below the listing's root."""

    name: str
    rgb: str
    depth: str | None
    labels: LabelledImage | None


@dataclass(frozen=True, eq=False)
class Listing:
    root: Path
    annotations: Path | None
    categories: list[str]
    entries: list[Entry]


def list_frames(path: Path, class_map: ClassMap) -> Listing:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    root, annotations = path if path.is_dir() else path.parent, _annotations(path)
    categories: list[str] = []
    files: list[tuple[str, LabelledImage | None]]
    if annotations:
        if path.is_file() and root.absolute().name == "annotations":  # COCO's own layout
            root = Path(os.path.normpath(root / ".."))
        images, categories = read_coco(annotations, class_map)
        files = [(_locate(image.file_name, root, annotations), image) for image in images]
    elif path.is_file():
        files = [(path.name, None)]
    elif (path / "rgb").is_dir():
        files = [(f"rgb/{file}", None) for file in _list(path / "rgb", _IMAGE_SUFFIXES)]
    else:
        files = [(file, None) for file in _list(path, _IMAGE_SUFFIXES, recursive=False)]
    if not files:
        raise InputError(f"{path}: holds no images{annotations_hint(path)}")
    named = _by_name([file for file, _ in files], root)
    depths = _depth_files(root / "depth", named) if annotations or path.is_dir() else {}
    entries = [
        Entry(name, file, depths.get(name), labels)
        for name, (file, labels) in zip(named, files, strict=True)
    ]
    return Listing(root, annotations, categories, entries)


def annotations_hint(folder: Path) -> str:
    """Labelling tools each name the file otherwise, and a folder may hold several."""
    found = (file for part in ("annotations/", "") for file in sorted(folder.glob(f"{part}*")))
    others = [str(file) for file in found if _is_json(file) and file.stem != "placements"]
    return f"; if they are labelled in {' or '.join(others[:3])}, give that path" if others else ""


def _annotations(path: Path) -> Path | None:
    file = path / "annotations.json" if path.is_dir() else path
    return file if _is_json(file) else None


def _is_json(file: Path) -> bool:
    return file.suffix.lower() == ".json" and file.is_file()


def _locate(file_name: str, root: Path, annotations: Path) -> str:
    file = inside(file_name, annotations)
    # instances_val2017.json lists val2017/.
    split = annotations.stem.rpartition("_")[2].strip(".")
    # macOS spells an accent in a file's name as two characters, and most editors as one.
    spellings = [file, *(Path(normalize(form, str(file))) for form in ("NFC", "NFD"))]
    for parts in product(("", "rgb", "images"), ("", split), spellings):
        if root.joinpath(*parts).is_file():
            return Path(*parts).as_posix()
    raise InputError(f"{root / file}: no such file, though {annotations.name} lists it")


def _depth_files(folder: Path, pictures: dict[str, str]) -> dict[str, str]:
    if not folder.is_dir():
        return {}
    files = _by_name(_list(folder, _IMAGE_SUFFIXES | {".npy"}), folder)
    for name, picture in pictures.items():
        if name not in files:
            raise InputError(f"{folder / name}.*: no depth file for {picture}")
    return {name: f"depth/{file}" for name, file in files.items()}


def _list(folder: Path, suffixes: set[str], recursive: bool = True) -> list[str]:
    """Sorted paths below `folder`, without hidden files such as macOS's `._name.png`."""
    found = []
    for item in os.scandir(folder):
        if item.name.startswith("."):
            continue
        if not item.is_dir():
            found += [item.name] if Path(item.name).suffix.lower() in suffixes else []
        elif recursive:
            found += [f"{item.name}/{file}" for file in _list(Path(item), suffixes)]
    return sorted(found)


def _by_name(files: list[str], folder: Path) -> dict[str, str]:
    named: dict[str, str] = {}
    for file in files:
        name = file.removeprefix("rgb/").removeprefix("images/").removesuffix(Path(file).suffix)
        name = normalize("NFC", name)
        if name in named:
            raise InputError(f"{folder}: {named[name]} and {file} would both be frame {name!r}")
        named[name] = file
    return named
