"""Frames on disk: labelled as COCO, YOLO, Pascal VOC or KITTI, or plain pictures."""

import copy
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import (
    files_digest,
    read_array,
    read_header,
    read_reduced,
    read_rgb,
)
from armory_clamp._support.sampling import spread
from armory_clamp._support.settings import Settings, parse_file
from armory_clamp.classes import ANY_CLASS
from armory_clamp.datasets.boxes import BoxTable
from armory_clamp.datasets.depth_files import DepthFiles
from armory_clamp.datasets.listing import choose_split, find_splits
from armory_clamp.datasets.paths import check_names
from armory_clamp.datasets.scenes import Scenes, hold_out
from armory_clamp.datasets.settings import FolderSettings, option
from armory_clamp.depth import Depth
from armory_clamp.frame import Frame
from armory_clamp.site import PatchSite

log = logging.getLogger(__name__)

_HEADERS_CHECKED = 2000


class _Placement(Settings):
    gs_coords: list[tuple[float, float]]
    mask: Path | None = None


class FrameFolder:
    """The frames of one split under `path`. Each is read when it is asked for.

    The split is `settings.subset`, or else the one to score. With `to_fit`, the data's train split
    comes first. `categories` has the names in the label files, and `classes` the names by label
    after the class map.
    """

    def __init__(
        self, path: str | Path, settings: FolderSettings | None = None, to_fit: bool = False
    ) -> None:
        self.path = Path(path).expanduser()
        self.settings = settings = settings or FolderSettings()
        splits = find_splits(self.path, settings.label_format)
        wanted = settings.subset or ("train" if to_fit and "train" in splits else None)
        self.splits, self.split = list(splits), choose_split(self.path, splits, wanted)
        labels = splits[self.split]()
        if not labels.pictures:
            raise InputError(f"{self.path}: holds no images")
        check_names(labels.root, ((each.name, each.file) for each in labels.pictures))
        self.label_format, self.label_source = labels.format, labels.source
        self.categories = labels.categories
        self._root, self._pictures = labels.root, labels.pictures
        self._kept = list(range(len(self._pictures)))
        self.name = self._name()
        self._boxes = BoxTable(labels, settings, self._checked_size)
        self.classes = self._boxes.classes
        is_whole = bool(labels.source) or self.path.is_dir()  # and not one picture
        self._depth = DepthFiles(labels, settings, is_whole)
        views = [settings.view_pattern.sub("", each.name) for each in self._pictures]
        self._scenes = Scenes(views, self._read_reduced, settings.scene_tolerance)
        self._placements_file = settings.placements or self._root / "placements.json"
        has_placements = settings.placements or (is_whole and self._placements_file.is_file())
        self._placements = self._read_placements() if has_placements else {}

    def __len__(self) -> int:
        return len(self._kept)

    def __iter__(self) -> Iterator[Frame]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Frame:
        own = self._kept[index]
        name, (width, height) = self._pictures[own].name, self._checked_size(own)
        objects, crowds = self._boxes.of(own, width, height)
        rgb, depth = self._read_rgb(own), self._read_depth(own, width, height)
        site = self._site(name, height, width)
        return Frame(name, rgb, depth, objects, crowds, site, self.scene(index), self.classes)

    @property
    def has_train_split(self) -> bool:
        """Whether the data has a train split of its own, other than these frames."""
        return "train" in self.splits and self.split != "train"

    def scene(self, index: int) -> str:
        return self._scenes.name(self._kept[index])

    def scene_groups(self) -> list[int]:
        """A number for each frame, the same throughout a scene."""
        return self._scenes.groups(self._kept)

    def part(self, indices: Sequence[int], note: str = "") -> Self:
        """These frames alone, with `note` after the name."""
        part = copy.copy(self)
        part._kept, part.name = [self._kept[index] for index in indices], self.name + note
        return part

    def divided(self, every: int) -> tuple[Self, Self]:
        """Without each `every`-th scene, and with those scenes alone."""
        scored, held_out = hold_out(self.scene_groups(), every, self.path)
        return self.part(scored), self.part(held_out, " (held out)")

    def check(self) -> None:
        """Refuse now what would otherwise fail in the middle of a long run, from a sample."""
        for index in spread(len(self), _HEADERS_CHECKED):
            self._checked_size(self._kept[index])
        for index in spread(len(self), 3):
            self._read_depth(self._kept[index], *self._checked_size(self._kept[index]))
        objects, regions = self._boxes.labels(self._kept)
        if 0 < len(objects) < (crowds := np.count_nonzero(regions != ANY_CLASS)):
            log.warning("%s: %d boxes are %s", self.label_source, crowds, _about_crowds())

    def require_labels(self) -> None:
        """`check`, and refuse frames that have no object to score."""
        if not self.label_source:
            raise InputError(
                f"{self.path}: has no labels, and this needs them: a COCO file such as "
                "annotations.json, or YOLO, Pascal VOC or KITTI files"
            )
        objects, regions = self._boxes.labels(self._kept)
        if not len(objects):
            cause = "no box belongs to any of its pictures"
            if (regions != ANY_CLASS).any():
                cause = f"all its boxes are {_about_crowds()}"
            elif len(self._boxes):
                cause = f"all its boxes are dropped or ignored; see {option('class_map', 'A=B')}"
            raise InputError(f"{self.label_source}: there is no object to score: {cause}")
        self.check()

    def class_counts(self) -> dict[str, int]:
        """The number of objects that the label files hold, by class name."""
        counts = np.bincount(self._boxes.labels(self._kept)[0], minlength=len(self.classes) + 1)
        return {name: int(counts[label]) for label, name in self.classes.items()}

    def region_count(self) -> int:
        """The number of crowds, difficult objects and ignored regions."""
        return len(self._boxes.labels(self._kept)[1])

    def names(self) -> list[str]:
        return [self._pictures[own].name for own in self._kept]

    def rgb(self, index: int) -> np.ndarray:
        """A frame's picture alone, for work that needs nothing else."""
        return self._read_rgb(self._kept[index])

    def rgb_digest(self) -> str:
        """A hash of the picture files' content."""
        return files_digest(self._root / self._pictures[own].file for own in self._kept)

    def files(self) -> Iterator[Path]:
        """Every RGB, depth and mask file."""
        for own in self._kept:
            yield self._root / self._pictures[own].file
            yield from (self._root / file for file in self._depth.files[own : own + 1])
        masks = (placement.mask for placement in self._placements.values())
        yield from (self._placements_file.parent / mask for mask in masks if mask)

    def _name(self) -> str:
        named = self.path.parent if self.path.name == "annotations.json" else self.path
        parts = named.resolve().parts
        return "/".join((*parts, self.split)[-2:] if len(self.splits) > 1 else parts[-2:])

    def _read_rgb(self, own: int) -> np.ndarray:
        return read_rgb(self._root / self._pictures[own].file, self.settings.exif == "apply")

    def _read_reduced(self, own: int) -> np.ndarray:
        return read_reduced(self._root / self._pictures[own].file)

    def _checked_size(self, own: int) -> tuple[int, int]:
        """A picture's width and height as it is read, which its labels must not contradict."""
        picture = self._pictures[own]
        width, height, orientation = read_header(self._root / picture.file)
        if orientation > 4 and self.settings.exif == "apply":
            width, height = height, width
        if picture.size in (None, (width, height)):
            return width, height
        hint = ""
        if orientation > 4 and picture.size == (height, width):
            other = "ignore" if self.settings.exif == "apply" else "apply"
            hint = f"; it has an EXIF rotation, so pass {option('exif', other)}"
        raise InputError(
            f"{self._root / picture.file}: it is {width}x{height}, but {picture.label_file} "
            f"says {'x'.join(map(str, picture.size or ()))}{hint}"
        )

    def _read_depth(self, own: int, width: int, height: int) -> Depth | None:
        if not self._depth.files:
            return None
        picture = self._pictures[own]
        depth = self._depth.read(own, self.settings.focal_length(width) or picture.focal)
        if (shape := depth.values.shape[:2]) != (height, width):
            is_turned = shape == (width, height) and read_header(self._root / picture.file)[2] > 4
            raise InputError(
                f"{self._root / self._depth.files[own]}: depth is {shape[1]}x{shape[0]}, "
                f"but its RGB is {width}x{height}"
                + (f"; that has an EXIF rotation, see {option('exif', 'ignore')}" * is_turned)
            )
        return depth

    def _read_placements(self) -> dict[str, _Placement]:
        placements = parse_file(dict[str, _Placement], self._placements_file)
        unknown = sorted(set(placements) - set(self.names()))
        # One file serves every split, and a train split needs no sites.
        if unknown and not (self.split == "train" and len(self.splits) > 1):
            raise InputError(
                f"{self._placements_file}: no frame is named {unknown[0]!r}; "
                f"names look like {self._pictures[0].name!r}"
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


def _about_crowds() -> str:
    return (
        "marked as crowds (iscrowd) or as difficult, which count neither way. Exports of masks "
        f"mark all so; to score them, pass {option('crowds', 'objects')}"
    )
