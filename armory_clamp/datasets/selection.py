"""Opening a data set as a config or a user asks for it: which frames, and with which sites."""

import logging
import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from armory_clamp._support.errors import InputError
from armory_clamp._support.settings import Settings, parse
from armory_clamp.classes import Classes, check_class_map, entries_for
from armory_clamp.datasets.base import Source
from armory_clamp.datasets.folder import FrameFolder
from armory_clamp.datasets.formats.base import WHOLE
from armory_clamp.datasets.listing import choose_split, find_splits
from armory_clamp.datasets.memory import FrameList
from armory_clamp.datasets.placement import choose_site
from armory_clamp.datasets.releases import ReleaseSettings, open_release
from armory_clamp.datasets.scenes import HOLD_OUT_EVERY, hold_out
from armory_clamp.datasets.settings import FolderSettings
from armory_clamp.datasets.synthetic import SPLITS, StreetSettings, SyntheticStreets
from armory_clamp.frame import Frame

log = logging.getLogger(__name__)

DEFAULT_SPLIT = "dev"  # what Armory's CARLA scenario asks for when a config names none
_PATCH_SIZE = 100
_ABOUT_ONE_FOLDER = {"label_format", "subset", "placements"}


class Request(Settings):
    """What every data set takes. `docs/data.md` explains each setting."""

    split: str = DEFAULT_SPLIT
    index: list[NonNegativeInt] | str | None = None
    class_ids: list[int] | None = None
    modality: Literal["rgb", "both"] = "both"
    depth_noise: float = Field(default=0, ge=0, le=0.5)


class _FolderRequest(Request, FolderSettings):
    path: Path
    patch_size: int | None = Field(default=None, ge=8)
    placement_seed: NonNegativeInt = 0
    hold_out_every: int | None = Field(default=None, ge=2)


class _StreetRequest(Request, StreetSettings):
    train_size: PositiveInt = 48


class _ReleaseRequest(Request, ReleaseSettings):
    cache: Path = Path("~/.armory/datasets/armory-clamp")


@dataclass(frozen=True)
class Selection(Sequence[Frame]):
    """Some frames of `source`, each with its patch site. A frame is read when it is asked for.

    `open_train` opens other frames of the same data to fit on, if it has any.
    """

    source: Source
    indices: list[int]
    prepare: Callable[[Frame], Frame]
    open_train: Callable[[], Source] | None = None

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
    def __getitem__(self, position: slice) -> Selection: ...
    def __getitem__(self, position: int | slice) -> Frame | Selection:
        if isinstance(position, slice):
            return replace(self, indices=self.indices[position])
        return self.prepare(self.source[self.indices[position]])

    def for_fitting(self) -> tuple[Selection, Source]:
        """Frames to score, and others to fit a defense on.

        Those are the data's own train split or, without one, every fourth scene, held out.
        """
        if self.open_train:
            return self, self.open_train()
        source = self.source
        if not isinstance(source, FrameFolder | FrameList):
            source = FrameList([source[index] for index in range(len(source))], source.name)
        scored, held_out = hold_out(source.scene_groups(), HOLD_OUT_EVERY, self.name)
        positions = {index: position for position, index in enumerate(scored)}
        indices = [positions[index] for index in self.indices if index in positions]
        if not indices:
            raise InputError(f"{self.name}: every selected frame is held out to fit on")
        fitting = source.part(held_out, " (held out)")
        return Selection(source.part(scored), indices, self.prepare, lambda: fitting), fitting


def load_data(path: str | Path, **settings: Any) -> Selection:
    """The labelled frames in a COCO, YOLO, Pascal VOC or KITTI folder, or "synthetic_streets".

    `settings` are those of a config's `dataset`, such as `class_map`, `fov` or `split="train"`.
    Where the data has splits, the default is its validation split.
    """
    if path == "synthetic_streets":
        return synthetic_streets(**settings)
    return coco_folder(path=path, **settings)


def as_selection(frames: Selection | FrameFolder | SyntheticStreets | Iterable[Frame]) -> Selection:
    """Any of these as `load_data` would give them, with a patch site in every frame."""
    if isinstance(frames, Selection):
        return frames
    if isinstance(frames, FrameFolder):
        frames.require_labels()
        return _selection(frames, Request(), _with_site, _own_train_split(frames))
    if isinstance(frames, SyntheticStreets):
        sizes = {"train_size": len(frames)} if frames.split == "train" else {}
        return synthetic_streets(split=frames.split, **frames.settings.model_dump(), **sizes)
    listed = list(frames) if isinstance(frames, Iterable) else []
    return _selection(FrameList(listed), Request(), _with_site)


def fitting_settings(
    path: str | Path, settings: FolderSettings | Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """What a config's `dataset` needs so that its split "train" is that of `for_fitting`."""
    if path == "synthetic_streets":
        return {}
    path, reading = Path(path).expanduser(), _folder_settings(settings or {})
    splits = find_splits(path, reading.label_format)
    has_train = "train" in splits and choose_split(path, splits, reading.subset) != "train"
    return {} if has_train else {"hold_out_every": HOLD_OUT_EVERY}


def open_for_fitting(
    path: str | Path, dataset_settings: FolderSettings | Mapping[str, Any] | None = None
) -> FrameFolder:
    """Frames to fit on, read as a config's `dataset` is: the train split, if there is one.

    They need no labels. Settings that are not about how to read files are passed over.
    """
    settings = dict(dataset_settings or {})
    shared = {key: settings[key] for key in settings.keys() - _ABOUT_ONE_FOLDER}
    folder = FrameFolder(path, _folder_settings(shared), to_fit=True)
    folder.check()
    return folder


def fitting_sources(fit_on: Any) -> list[Source]:
    """From a path, what `load_data` gives, a list of frames, or a list of any of these."""
    if fit_on is None:
        return []
    if isinstance(fit_on, str | Path):
        return [open_for_fitting(fit_on)]
    if hasattr(fit_on, "rgb_digest"):
        return [fit_on]
    if isinstance(fit_on, list | tuple) and not any(isinstance(each, Frame) for each in fit_on):
        return [source for each in fit_on for source in fitting_sources(each)]
    chosen = as_selection(fit_on)
    is_whole = len(chosen) == len(chosen.source)
    return [chosen.source if is_whole else as_selection(list(chosen)).source]


def coco_folder(**settings: Any) -> Selection:
    """The labelled frames under `path`, in any format."""
    request = parse(_FolderRequest, settings, "dataset")
    open_train: Callable[[], Source] | None
    if request.hold_out_every:
        _check_split(request.split)
        whole = _labelled(request.path, request)
        scored, held_out = whole.divided(request.hold_out_every)
        folder = held_out if request.split == "train" else scored
        open_train = None if folder is held_out else lambda: held_out
    else:
        path, subset = request.path.expanduser(), request.subset
        if request.split != DEFAULT_SPLIT:
            is_folder = (path / request.split / "annotations.json").is_file()
            path, subset = (path / request.split, None) if is_folder else (path, request.split)
        folder = _labelled(path, request.model_copy(update={"subset": subset}))
        open_train = _own_train_split(folder)
    place = partial(_with_site, size=request.patch_size, seed=request.placement_seed)
    return _selection(folder, request, place, open_train)


def synthetic_streets(**settings: Any) -> Selection:
    """Seeded synthetic scenes, which need no download."""
    request = parse(_StreetRequest, settings, "dataset")
    _check_split(request.split)
    own = request.model_dump(include=set(StreetSettings.model_fields))
    train = SyntheticStreets(StreetSettings(**own | {"size": request.train_size}), "train")
    if request.split == "train":
        return _selection(train, request)
    return _selection(SyntheticStreets(StreetSettings(**own)), request, open_train=lambda: train)


def official_release(**settings: Any) -> Selection:
    """One of Armory's CARLA releases, from its archive."""
    request = parse(_ReleaseRequest, settings, "dataset")
    _check_split(request.split)
    open_split = partial(open_release, request, cache=request.cache.expanduser())
    open_train = None if request.split == "train" else partial(open_split, "train")
    return _selection(open_split(request.split), request, open_train=open_train)


# By their names in a config.
DATASETS: dict[str, Callable[..., Selection]] = {
    "coco_folder": coco_folder,
    "synthetic_streets": synthetic_streets,
    "official_release": official_release,
}


def _folder_settings(settings: FolderSettings | Mapping[str, Any]) -> FolderSettings:
    own = {
        key: value for key, value in dict(settings).items() if key in FolderSettings.model_fields
    }
    return parse(FolderSettings, own, "dataset")


def _labelled(path: Path, settings: FolderSettings) -> FrameFolder:
    folder = FrameFolder(path, settings)
    folder.require_labels()
    # A category may have boxes in one split alone, and some formats list no others.
    if not (folder.split == "train" and len(folder.splits) > 1):
        categories = folder.categories
        if (
            folder.has_train_split
            and entries_for(categories, settings.class_map) != settings.class_map
        ):
            categories = [*categories, *open_for_fitting(path, settings).categories]
        check_class_map(categories, settings.class_map, folder.path)
    if folder.split != WHOLE:
        log.info("%s: reading the split %r of %s", path, folder.split, ", ".join(folder.splits))
    return folder


def _own_train_split(folder: FrameFolder) -> Callable[[], Source] | None:
    settings = folder.settings.model_copy(update={"subset": "train"})
    return partial(FrameFolder, folder.path, settings) if folder.has_train_split else None


def _with_site(frame: Frame, size: int | None = None, seed: int = 0) -> Frame:
    size = size or min(_PATCH_SIZE, max(min(frame.rgb.shape[:2]) // 3, 2))
    return frame if frame.site else replace(frame, site=choose_site(frame, size, seed))


def _selection(
    source: Source,
    request: Request,
    place: Callable[[Frame], Frame] = lambda frame: frame,
    open_train: Callable[[], Source] | None = None,
) -> Selection:
    def prepare(frame: Frame) -> Frame:
        frame = place(frame)  # first, so that sites are those of the true depth
        if frame.depth and request.depth_noise:
            rng = np.random.default_rng(zlib.crc32(frame.name.encode()))
            frame = replace(frame, depth=frame.depth.with_noise(request.depth_noise, rng))
        return frame if request.modality == "both" else replace(frame, depth=None)

    return Selection(source, _indices(source, request), prepare, open_train)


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
