"""A config's dataset as frames."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from armory.utils import config_loading

from armory_clamp._support.errors import InputError
from armory_clamp._support.imports import blaming
from armory_clamp._support.settings import parse
from armory_clamp.datasets import FolderSettings, FrameFolder
from armory_clamp.depth import Depth
from armory_clamp.evaluation.study import Frames
from armory_clamp.frame import Frame, Objects
from armory_clamp.plugin.config import Config
from armory_clamp.plugin.datasets import DEFAULT_SPLIT, FrameBatches, Source
from armory_clamp.site import PatchSite


def scored_frames(dataset: Config, limit: int | None) -> Frames:
    """The first `limit` frames of the split that is scored, or all."""
    batches = _load(dataset)
    if limit and limit > len(batches):
        raise InputError(f"--num-eval-batches: {limit} is more than the {len(batches)} frames")
    if isinstance(batches, FrameBatches):
        return batches.frames.first(limit)
    return _StreamedFrames(dataset, batches, limit or len(batches))


def frames_to_fit_on(dataset: Config, split: str) -> Source:
    whole = {key: value for key, value in dataset.items() if key not in ("index", "class_ids")}
    if split == whole.get("eval_split", DEFAULT_SPLIT):
        raise InputError(f"fit_split: {split!r} is the split being scored; fit on another")
    if not whole["module"].startswith("armory_clamp."):
        raise InputError("fit_split: needs a dataset of armory_clamp.plugin; use `fit_on`")
    with blaming("fit_split"):
        return config_loading.load_dataset(whole, split=split).frames.source


def folders_to_fit_on(dataset: Config, paths: Sequence[str | Path]) -> list[FrameFolder]:
    """Their depth and classes are read as the dataset's are."""
    keys = dataset.keys() & {"depth_encoding", "depth_scale", "class_map"}
    settings = parse(FolderSettings, {key: dataset[key] for key in keys}, "dataset")
    folders = [FrameFolder(path, settings) for path in paths]
    for folder in folders:
        folder.warn_of_unmapped()
    return folders


def _load(dataset: Config) -> Any:
    split = dataset.get("eval_split", DEFAULT_SPLIT)
    with blaming("dataset"):
        return config_loading.load_dataset(dataset, epochs=1, split=split, shuffle_files=False)


class _StreamedFrames:
    """One of Armory's own datasets, which can only be read from its start."""

    def __init__(self, dataset: Config, batches: Iterator[Any], count: int) -> None:
        self.name, self._dataset, self._count = dataset["name"], dataset, count
        self._batches, self._next = batches, 0

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Frame:
        if index < self._next:
            self._batches, self._next = _load(self._dataset), 0
        while self._next <= index:
            (x, y), self._next = next(self._batches), self._next + 1
        labels, metadata = y if isinstance(y, tuple) else (y[0], None)
        return frame_of(f"{self.name}_{index:04d}", x[0], labels, metadata)


def frame_of(name: str, x: np.ndarray, labels: Config, metadata: Config | None) -> Frame:
    """From one HxWxC frame in 0-1 of any of Armory's datasets."""
    levels = np.rint(x * 255).astype(np.uint8)
    return Frame(
        name,
        np.ascontiguousarray(levels[..., :3]),
        Depth.of(levels[..., 3:]) if levels.shape[2] == 6 else None,
        Objects.of(labels["boxes"], labels["labels"]),
        site=PatchSite.from_metadata(metadata, levels.shape[:2]) if metadata else None,
    )
