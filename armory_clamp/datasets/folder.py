"""Frames on disk: a COCO folder or file, rgb/ and depth/, plain images, or one image."""

import copy
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import files_digest, read_array, read_rgb
from armory_clamp._support.settings import Settings, parse_file
from armory_clamp.classes import ClassMap, number_categories
from armory_clamp.datasets.listing import annotations_hint, list_frames
from armory_clamp.depth import FAR_METRES, HOW_TO_SCALE, Depth
from armory_clamp.frame import Frame, Objects
from armory_clamp.site import PatchSite

log = logging.getLogger(__name__)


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


class FrameFolder:
    """The frames under `path`. A frame's name is its path below `rgb/`, without the suffix."""

    def __init__(self, path: str | Path, settings: FolderSettings | None = None) -> None:
        self.path = Path(path).expanduser()
        self.settings = settings or FolderSettings()
        self._listing = list_frames(self.path, self.settings.class_map)
        self._root, self._entries = self._listing.root, self._listing.entries
        named = self._root if self.path.name == "annotations.json" else self.path
        self.name = "/".join(named.resolve().parts[-2:])
        self.categories = self._listing.categories
        self.classes = number_categories(self.categories, self.settings.class_map)[0]
        self._announced: set[str] = set()
        self._placements_file = self.settings.placements or self._root / "placements.json"
        self._placements = self._read_placements()

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Frame]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Frame:
        entry = self._entries[index]
        rgb = read_rgb(self._root / entry.rgb)
        height, width = rgb.shape[:2]
        objects = crowds = Objects()
        if labels := entry.labels:
            if all(labels.size) and labels.size != (width, height):
                raise InputError(
                    f"{self._root / entry.rgb}: it is {width}x{height}, but "
                    f"{self._listing.annotations} says {labels.size[0]}x{labels.size[1]}"
                )
            objects = _clipped(labels.objects, width, height)
            crowds = _clipped(labels.crowds, width, height)
        depth = self._read_depth(self._root / entry.depth, (height, width)) if entry.depth else None
        site = self._site(entry.name, height, width)
        return Frame(entry.name, rgb, depth, objects, crowds, site, self.scene(index), self.classes)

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
        if not self._listing.annotations:
            raise InputError(
                f"{self.path}: has no annotations.json, and this needs COCO labels"
                + annotations_hint(self.path)
            )

    def class_counts(self) -> dict[str, int]:
        listed = [entry.labels.objects.labels for entry in self._entries if entry.labels]
        counts = np.bincount(np.concatenate([[0], *listed]), minlength=len(self.classes) + 1)
        return {name: int(counts[label]) for label, name in self.classes.items()}

    def names(self) -> list[str]:
        return [entry.name for entry in self._entries]

    def rgb(self, index: int) -> np.ndarray:
        """A frame's picture alone, for work that needs nothing else."""
        return read_rgb(self._root / self._entries[index].rgb)

    def rgb_digest(self) -> str:
        """A hash of the picture files' content."""
        return files_digest(self._root / entry.rgb for entry in self._entries)

    def files(self) -> Iterator[Path]:
        """Every RGB, depth and mask file."""
        yield from (self._root / file for e in self._entries for file in (e.rgb, e.depth) if file)
        masks = (placement.mask for placement in self._placements.values())
        yield from (self._placements_file.parent / mask for mask in masks if mask)

    def _read_depth(self, path: Path, shape: tuple[int, int]) -> Depth:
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
        if depth.encoding != "metres":
            return depth
        if self.settings.depth_scale == 1 and values.dtype.kind != "f" and _is_out_of_sight(values):
            raise InputError(f"{path}: its whole numbers cannot be metres; {HOW_TO_SCALE}")
        return Depth(depth.values * self.settings.depth_scale, "metres")

    def _read_placements(self) -> dict[str, _Placement]:
        is_whole = self._listing.annotations or self.path.is_dir()
        if not (self.settings.placements or (is_whole and self._placements_file.is_file())):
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


def _is_out_of_sight(values: np.ndarray) -> bool:
    """Whether most of what was measured lies beyond the far plane. The extremes are holes."""
    sample = values[::8, ::8]
    measured = sample[(sample > 0) & (sample < sample.max())]
    return measured.size > 0 and bool(np.median(measured) > FAR_METRES)


def _clipped(objects: Objects, width: int, height: int) -> Objects:
    boxes = objects.boxes.clip(0, np.array([width, height] * 2, np.float32))
    kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    return Objects(boxes[kept], objects.labels[kept])
