"""Dataset functions, as Armory calls them."""

import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from armory import paths
from armory.data.datasets import ArmoryDataGenerator
from pydantic import Field, NonNegativeInt, PositiveInt

from armory_clamp._support.errors import InputError
from armory_clamp._support.settings import Settings, parse
from armory_clamp.classes import check_class_map
from armory_clamp.datasets import FolderSettings, FrameFolder, SyntheticStreets
from armory_clamp.datasets.placement import choose_site
from armory_clamp.datasets.releases import ReleaseFrames, ReleaseSettings, open_release
from armory_clamp.datasets.synthetic import SPLITS, StreetSettings
from armory_clamp.frame import Frame

DEFAULT_SPLIT = "dev"  # what Armory's CARLA scenario asks for when a config names none

Batch = tuple[np.ndarray, Any]
Source = FrameFolder | SyntheticStreets | ReleaseFrames


class _Request(Settings):
    """What Armory passes to every dataset function, and what all of ours take."""

    batch_size: Literal[1] = 1
    framework: Literal["numpy"] = "numpy"
    epochs: PositiveInt = 1
    split: str = DEFAULT_SPLIT
    shuffle_files: bool = False
    index: list[NonNegativeInt] | str | None = None
    class_ids: list[int] | None = None
    modality: Literal["rgb", "both"] = "both"
    depth_noise: float = Field(default=0, ge=0, le=0.5)


class _FolderRequest(_Request, FolderSettings):
    path: Path
    patch_size: int = Field(default=100, ge=8)
    placement_seed: NonNegativeInt = 0
    hold_out_every: int | None = Field(default=None, ge=2)


class _StreetRequest(_Request, StreetSettings):
    train_size: PositiveInt = 48


class _ReleaseRequest(_Request, ReleaseSettings):
    pass


@dataclass(frozen=True)
class Selection:
    """The frames of `source` that a request picks, as it wants them."""

    source: Source
    indices: list[int]
    prepare: Callable[[Frame], Frame]

    @property
    def name(self) -> str:
        return self.source.name

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Frame:
        return self.prepare(self.source[self.indices[position]])

    def first(self, count: int | None) -> "Selection":
        return replace(self, indices=self.indices[: count or None])


class FrameBatches(ArmoryDataGenerator):
    """Frames of `source`, one per batch, in the form of Armory's CARLA datasets."""

    def __init__(
        self,
        source: Source,
        request: _Request,
        place: Callable[[Frame], Frame] = lambda frame: frame,
    ) -> None:
        def prepare(frame: Frame) -> Frame:
            frame = place(frame)  # first, so that sites are those of the true depth
            if frame.depth and request.depth_noise:
                rng = np.random.default_rng(zlib.crc32(frame.name.encode()))
                frame = replace(frame, depth=frame.depth.with_noise(request.depth_noise, rng))
            return frame if request.modality == "both" else replace(frame, depth=None)

        self.frames = frames = Selection(source, _select(source, request), prepare)

        def batches() -> Iterator[Batch]:
            rng, count = np.random.default_rng(0), len(frames)
            for _ in range(request.epochs):
                for at in rng.permutation(count) if request.shuffle_files else range(count):
                    yield _batch(frames[at], frames.indices[at])

        super().__init__(batches(), len(frames), request.epochs, batch_size=1)


def coco_folder(**settings: Any) -> FrameBatches:
    """The COCO folder `path`, or its subfolder named by the split."""
    request = parse(_FolderRequest, settings, "dataset")
    path = request.path.expanduser()
    if request.hold_out_every:
        _check_split(request.split)
        folder = FrameFolder(path, request).divided(request.hold_out_every)[
            request.split == "train"
        ]
    else:
        in_subfolder = request.split != DEFAULT_SPLIT or (path / DEFAULT_SPLIT).is_dir()
        folder = FrameFolder(path / request.split if in_subfolder else path, request)
    folder.require_labels()
    check_class_map(folder.categories, request.class_map, folder.path)

    def place(frame: Frame) -> Frame:
        site = frame.site or choose_site(frame, request.patch_size, request.placement_seed)
        return replace(frame, site=site)

    return FrameBatches(folder, request, place)


def synthetic_streets(**settings: Any) -> FrameBatches:
    """Seeded synthetic scenes, which need no download."""
    request = parse(_StreetRequest, settings, "dataset")
    _check_split(request.split)
    own = request.model_dump(include=set(StreetSettings.model_fields))
    if request.split == "train":
        own["size"] = request.train_size
    return FrameBatches(SyntheticStreets(StreetSettings(**own), request.split), request)


def official_release(**settings: Any) -> FrameBatches:
    """One of Armory's CARLA releases, from its archive."""
    request = parse(_ReleaseRequest, settings, "dataset")
    _check_split(request.split)
    cache = Path(paths.runtime_paths().dataset_dir, "armory-clamp")
    return FrameBatches(open_release(request, request.split, cache), request)


def _check_split(split: str) -> None:
    if split not in SPLITS:
        raise InputError(f"dataset: no split {split!r}; choose from {', '.join(SPLITS)}")


def _select(source: Source, request: _Request) -> list[int]:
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


def _batch(frame: Frame, index: int) -> Batch:
    labels = {
        "boxes": frame.objects.boxes,
        "labels": frame.objects.labels,
        # Armory's exporter reads the first id, also in a frame without objects.
        "image_id": np.full(max(1, len(frame.objects.labels)), index),
        "crowd_boxes": frame.crowds.boxes,
        "crowd_labels": frame.crowds.labels,
    }
    return frame.as_input()[None], (labels, frame.site.to_metadata()) if frame.site else [labels]
