"""Frames that a user has made in Python."""

import copy
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from armory_clamp._support.errors import InputError
from armory_clamp.classes import pooled_classes
from armory_clamp.datasets.scenes import Scenes
from armory_clamp.datasets.settings import FolderSettings
from armory_clamp.frame import Frame


class FrameList:
    """A list of frames as a data set. Those that name no scene are grouped as a folder's are."""

    def __init__(self, frames: Sequence[Frame], name: str = "frames") -> None:
        if not frames or not all(isinstance(frame, Frame) for frame in frames):
            raise InputError("data: expected what `load_data` gives, or a list of Frames")
        self.name, self.classes = name, frames[0].classes
        if any(frame.classes != self.classes for frame in frames):
            self.classes = pooled_classes([frame.classes for frame in frames])
            frames = [frame.with_classes(self.classes) for frame in frames]
        usual = FolderSettings()
        names = [frame.name for frame in frames]
        if len(set(names)) < len(names):
            raise InputError(f"data: two frames are named {max(names, key=names.count)!r}")
        views = [usual.view_pattern.sub("", name) for name in names]
        scenes = Scenes(views, lambda index: frames[index].rgb, usual.scene_tolerance)
        self._frames = [
            frame if frame.scene else replace(frame, scene=scenes.name(index))
            for index, frame in enumerate(frames)
        ]

    def __len__(self) -> int:
        return len(self._frames)

    def __getitem__(self, index: int) -> Frame:
        return self._frames[index]

    def rgb(self, index: int) -> np.ndarray:
        return self._frames[index].rgb

    def rgb_digest(self) -> str:
        """A hash of the pictures' pixels."""
        digest = hashlib.sha256()
        for frame in self._frames:
            digest.update(frame.rgb.tobytes())
        return digest.hexdigest()

    def scene_groups(self) -> list[str | None]:
        return [frame.scene for frame in self._frames]

    def part(self, indices: Sequence[int], note: str = "") -> Self:
        """These frames alone, with `note` after the name."""
        part = copy.copy(self)
        part._frames, part.name = [self._frames[index] for index in indices], self.name + note
        return part
