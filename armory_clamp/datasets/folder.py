"""Frames on disk: a COCO folder, a folder with rgb/ and depth/, plain images, or one image."""

import copy
import hashlib
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Literal, Self
from unicodedata import normalize

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from armory_clamp.classes import ClassMap
from armory_clamp.datasets.coco import LabelledImage, read_coco
from armory_clamp.depth import Depth
from armory_clamp.errors import InputError
from armory_clamp.files import inside, read_array, read_rgb, reading
from armory_clamp.frame import CLASSES, Frame, Objects
from armory_clamp.settings import Settings, parse_file
from armory_clamp.site import PatchSite

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp"}


class FolderSettings(Settings):
    depth_encoding: Literal["auto", "log", "packed", "metres"] = "auto"
    depth_scale: PositiveFloat = 1.0
    class_map: ClassMap = Field(default={})
    view_pattern: re.Pattern[str] = re.compile(r"(?i)[_-](left|right)$")
    placements: Path | None = None

    @model_validator(mode="after")
    def _scale_needs_metres(self) -> Self:
        if self.depth_scale != 1 and self.depth_encoding != "metres":
            raise ValueError("depth_scale applies only to the depth encoding 'metres'")
        return self


class _Placement(Settings):
    gs_coords: list[tuple[float, float]]
    mask: Path | None = None


@dataclass(frozen=True, slots=True)
class _Entry:
    name: str
    file: str
    labels: LabelledImage | None


class FrameFolder:
    """The frames under `path`. A frame's name is its path below `rgb/`, without the suffix."""

    def __init__(self, path: str | Path, settings: FolderSettings | None = None) -> None:
        self.path = Path(path).expanduser()
        self.settings = settings or FolderSettings()
        if not self.path.exists():
            raise InputError(f"{self.path}: no such file or folder")
        self.name = "/".join(self.path.resolve().parts[-2:])
        self._root = self.path if self.path.is_dir() else self.path.parent
        self._annotations = self.path / "annotations.json"
        self.labelled = self._annotations.is_file()
        self._entries = self._list_entries()
        self._announced: set[str] = set()
        self._depth_files = self._list_depth()
        self._placements_file = self.settings.placements or self.path / "placements.json"
        self._placements = self._read_placements()

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Frame]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Frame:
        entry = self._entries[index]
        rgb = read_rgb(self._root / entry.file)
        height, width = rgb.shape[:2]
        objects = crowds = Objects()
        if labels := entry.labels:
            if all(labels.size) and labels.size != (width, height):
                raise InputError(
                    f"{self._root / entry.file}: it is {width}x{height}, but "
                    f"{self._annotations.name} says {labels.size[0]}x{labels.size[1]}"
                )
            objects = _clipped(labels.objects, width, height)
            crowds = _clipped(labels.crowds, width, height)
        depth = self._read_depth(entry.name, (height, width))
        site = self._site(entry.name, height, width)
        return Frame(entry.name, rgb, depth, objects, crowds, site, self.scene(index))

    def scene(self, index: int) -> str:
        return self.settings.view_pattern.sub("", self._entries[index].name)

    def divided(self, every: int) -> tuple["FrameFolder", "FrameFolder"]:
        """Without each `every`-th scene, and with those scenes alone."""
        scenes = list(dict.fromkeys(map(self.scene, range(len(self)))))
        if len(scenes) < 2:
            raise InputError(f"{self.path}: holds one scene, so none can be held out")
        held_out = set(scenes[1::every])
        parts = copy.copy(self), copy.copy(self)
        for part, wanted in zip(parts, (False, True), strict=True):
            listed = enumerate(self._entries)
            part._entries = [e for i, e in listed if (self.scene(i) in held_out) == wanted]
        parts[1].name += " (held out)"
        return parts

    def require_labels(self) -> None:
        if not self.labelled:
            raise InputError(f"{self._annotations}: no such file; this needs COCO labels")
        if not self._unmapped:
            return
        advice = f"{self._annotations}: the categories {self._unmapped} map to no class"
        if not any(self.class_counts().values()):
            raise InputError(f"{advice}, which leaves no object; map them with `class_map`")
        log.warning("%s and are ignored; `class_map` can map them", advice)

    def class_counts(self) -> dict[str, int]:
        listed = [entry.labels.objects.labels for entry in self._entries if entry.labels]
        counts = np.bincount(np.concatenate([[0], *listed]), minlength=len(CLASSES) + 1)
        return {name: int(counts[label]) for name, label in CLASSES.items()}

    def names(self) -> list[str]:
        return [entry.name for entry in self._entries]

    def rgb(self, index: int) -> np.ndarray:
        """A frame's picture alone, for work that needs nothing else."""
        return read_rgb(self._root / self._entries[index].file)

    def rgb_digest(self) -> str:
        """A hash of the picture files' content."""
        digest = hashlib.sha256()
        for entry in self._entries:
            with reading(self._root / entry.file, "image"):
                digest.update((self._root / entry.file).read_bytes())
        return digest.hexdigest()

    def files(self) -> Iterator[Path]:
        """Every RGB and depth file."""
        yield from (self._root / entry.file for entry in self._entries)
        yield from (self._root / "depth" / file for file in self._depth_files.values())

    def _list_entries(self) -> list[_Entry]:
        files: list[tuple[str, LabelledImage | None]]
        if self.labelled:
            images, self._unmapped = read_coco(self._annotations, self.settings.class_map)
            files = [(self._locate(image.file_name), image) for image in images]
        elif self.path.is_file():
            files = [(self.path.name, None)]
        elif (self.path / "rgb").is_dir():
            files = [(f"rgb/{file}", None) for file in _list(self.path / "rgb", IMAGE_SUFFIXES)]
        else:
            found = _list(self.path, IMAGE_SUFFIXES, recursive=False)
            files = [(file, None) for file in found]
        if not files:
            raise InputError(f"{self.path}: holds no images")
        names = _by_name([file for file, _ in files], self._root)
        return [_Entry(name, *entry) for name, entry in zip(names, files, strict=True)]

    def _locate(self, file_name: str) -> str:
        file = inside(file_name, self._annotations)
        # macOS spells an accent in a file's name as two characters, and most editors as one.
        spellings = [file, *(Path(normalize(form, str(file))) for form in ("NFC", "NFD"))]
        for folder, spelling in product(("", "rgb", "images"), spellings):
            if (self._root / folder / spelling).is_file():
                return (folder / spelling).as_posix()
        raise InputError(f"{self._root / file}: no such file, though annotations.json lists it")

    def _list_depth(self) -> dict[str, str]:
        folder = self.path / "depth"
        if not folder.is_dir():
            return {}
        files = _by_name(_list(folder, IMAGE_SUFFIXES | {".npy"}), folder)
        for entry in self._entries:
            if entry.name not in files:
                raise InputError(f"{folder / entry.name}.*: no depth file for {entry.file}")
        return files

    def _read_depth(self, name: str, shape: tuple[int, int]) -> Depth | None:
        if not self._depth_files:
            return None
        path = self._root / "depth" / self._depth_files[name]
        values = read_array(path)
        try:
            depth = Depth.of(values, self.settings.depth_encoding)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        if values.shape[:2] != shape:
            raise InputError(
                f"{path}: depth is {values.shape[1]}x{values.shape[0]}, "
                f"but its RGB is {shape[1]}x{shape[0]}"
            )
        if self.settings.depth_encoding == "auto" and depth.encoding not in self._announced:
            self._announced.add(depth.encoding)
            log.info("%s: reading depth as CARLA's %r encoding", self.path, depth.encoding)
        if depth.encoding == "metres":
            return Depth(depth.values * self.settings.depth_scale, "metres")
        return depth

    def _read_placements(self) -> dict[str, _Placement]:
        if not (self.settings.placements or self._placements_file.is_file()):
            return {}
        placements = parse_file(dict[str, _Placement], self._placements_file)
        if unknown := sorted(set(placements) - set(self.names())):
            raise InputError(
                f"{self._placements_file}: no frame is named {unknown[0]!r}; "
                f"names look like {self._entries[0].name!r}"
            )
        return placements

    def _site(self, name: str, height: int, width: int) -> PatchSite | None:
        if (placement := self._placements.get(name)) is None:
            return None
        mask = placement.mask and read_array(self._placements_file.parent / placement.mask)
        try:
            metadata = {"gs_coords": placement.gs_coords, "mask": mask}
            return PatchSite.from_metadata(metadata, (height, width))
        except InputError as error:
            raise InputError(f"{self._placements_file}: {name}: {error}") from None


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


def _clipped(objects: Objects, width: int, height: int) -> Objects:
    boxes = objects.boxes.clip(0, np.array([width, height] * 2, np.float32))
    kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    return Objects(boxes[kept], objects.labels[kept])
