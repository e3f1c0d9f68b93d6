"""Opening a data set as a config or a user asks for it: which frames, and with which sites."""

import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from armory_clamp._support.errors import InputError
from armory_clamp._support.settings import Settings, parse
from armory_clamp.classes import Classes, check_class_map
from armory_clamp.datasets.base import Source
from armory_clamp.datasets.folder import FolderSettings, FrameFolder
from armory_clamp.datasets.placement import choose_site
from armory_clamp.datasets.releases import ReleaseSettings, open_release
from armory_clamp.datasets.synthetic import SPLITS, StreetSettings, SyntheticStreets
from armory_clamp.frame import Frame

DEFAULT_SPLIT = "dev"  # what Armory's CARLA scenario asks for when a config names none


class Request(Settings):
    """What every data set takes. `docs/data.md` explains each setting."""

    split: str = DEFAULT_SPLIT
    index: list[NonNegativeInt] | str | None = None
    class_ids: list[int] | None = None
    modality: Literal["rgb", "both"] = "both"
    depth_noise: float = Field(default=0, ge=0, le=0.5)


class _FolderRequest(Request, FolderSettings):
    path: Path
    patch_size: int = Field(default=100, ge=8)
    placement_seed: NonNegativeInt = 0
    hold_out_every: int | None = Field(default=None, ge=2)


class _StreetRequest(Request, StreetSettings):
    train_size: PositiveInt = 48


class _ReleaseRequest(Request, ReleaseSettings):
    cache: Path = Path("~/.armory/datasets/armory-clamp")


@dataclass(frozen=True)
class Selection(Sequence[Frame]):
    """Some frames of `source`, each with its patch site. A frame is read when it is asked for."""

    source: Source
    indices: list[int]
    prepare: Callable[[Frame], Frame]

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def classes(self) -> Classes:
        """The names of the labels in `frame.objects.labels`."""
        return self.source.classes

    def __len__(self) -> int:
        return len(self.indices)

    @overload
    def __getitem__(self, position: int) -> Frame: ...
    @overload
    def __getitem__(self, position: slice) -> "Selection": ...
    def __getitem__(self, position: int | slice) -> "Frame | Selection":
        if isinstance(position, slice):
            return replace(self, indices=self.indices[position])
        return self.prepare(self.source[self.indices[position]])

    def for_fitting(self) -> "tuple[Selection, Source]":
        """Frames to score, and others to fit a defense on: every fourth scene is held out."""
        raise NotImplementedError


def load_data(path: str | Path, **settings: Any) -> Selection:
    """The labelled frames in a folder or annotation file. `settings` are a config's `dataset`'s."""
    return coco_folder(path=path, **settings)


def coco_folder(**settings: Any) -> Selection:
    """The labelled folder `path`, or its subfolder named by the split."""
    request = parse(_FolderRequest, settings, "dataset")
    path = request.path.expanduser()
    if request.hold_out_every:
        _check_split(request.split)
        scored, held_out = FrameFolder(path, request).divided(request.hold_out_every)
        folder = held_out if request.split == "train" else scored
    else:
        in_subfolder = request.split != DEFAULT_SPLIT or (path / DEFAULT_SPLIT).is_dir()
        folder = FrameFolder(path / request.split if in_subfolder else path, request)
    folder.require_labels()
    check_class_map(folder.categories, request.class_map, folder.path)

    def place(frame: Frame) -> Frame:
        site = frame.site or choose_site(frame, request.patch_size, request.placement_seed)
        return replace(frame, site=site)

    return _selection(folder, request, place)


def synthetic_streets(**settings: Any) -> Selection:
    """Seeded synthetic scenes, which need no download."""
    request = parse(_StreetRequest, settings, "dataset")
    _check_split(request.split)
    own = request.model_dump(include=set(StreetSettings.model_fields))
    if request.split == "train":
        own["size"] = request.train_size
    return _selection(SyntheticStreets(StreetSettings(**own), request.split), request)


def official_release(**settings: Any) -> Selection:
    """One of Armory's CARLA releases, from its archive."""
    request = parse(_ReleaseRequest, settings, "dataset")
    _check_split(request.split)
    return _selection(open_release(request, request.split, request.cache.expanduser()), request)


# By their names in a config.
DATASETS: dict[str, Callable[..., Selection]] = {
    "coco_folder": coco_folder,
    "synthetic_streets": synthetic_streets,
    "official_release": official_release,
}


def _selection(
    source: Source, request: Request, place: Callable[[Frame], Frame] = lambda frame: frame
) -> Selection:
    def prepare(frame: Frame) -> Frame:
        frame = place(frame)  # first, so that sites are those of the true depth
        if frame.depth and request.depth_noise:
            rng = np.random.default_rng(zlib.crc32(frame.name.encode()))
            frame = replace(frame, depth=frame.depth.with_noise(request.depth_noise, rng))
        return frame if request.modality == "both" else replace(frame, depth=None)

    return Selection(source, _indices(source, request), prepare)


def _check_split(split: str) -> None:
    if split not in SPLITS:
        raise InputError(f"dataset: no split {split!r}; choose from {', '.join(SPLITS)}")


def _indices(source: Source, request: Request) -> list[int]:
    indices = list(range(len(source)))
    if request.class_ids is not None:
        indices = [i for i in indices if np.isin(source[i].objects.labels, request.class_ids).any()]
    if isinstance(request.index, str):
        if not (bounds := re.fullmatch(r"\[(\d*):(\d*)\]", request.index)):
            raise InputError(f"index: expected a list or '[start:stop]', not {request.index!r}")
        indices = indices[slice(*(int(bound) if bound else None for bound in bounds.groups()))]
    elif request.index is not None:
        if max(request.index, default=0) >= len(indices):
            raise InputError(f"index: {request.index} is past the last of {len(indices)} frames")
        indices = [indices[position] for position in sorted(set(request.index))]
    if not indices:
        raise InputError("dataset: index and class_ids select no frame")
    return indices
