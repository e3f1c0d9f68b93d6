"""What the rest of the package needs of a data set."""

from dataclasses import dataclass
from typing import Protocol, cast

import numpy as np

from armory_clamp.classes import Classes
from armory_clamp.frame import Frame


class Frames(Protocol):
    """Frames to score. `classes` names the labels of their objects."""

    @property
    def name(self) -> str: ...
    @property
    def classes(self) -> Classes: ...
    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> Frame: ...


class Source(Frames, Protocol):
    """Frames to fit on, whose pictures can also be read alone, and hashed."""

    def rgb(self, index: int) -> np.ndarray: ...
    def rgb_digest(self) -> str: ...


@dataclass(frozen=True)
class Relabelled[Wrapped: Frames]:
    """`frames` under other classes, matched by name. It is a `Source` if they are one."""

    frames: Wrapped
    classes: Classes

    @property
    def name(self) -> str:
        return self.frames.name

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: int) -> Frame:
        return self.frames[index].with_classes(self.classes)

    def rgb(self, index: int) -> np.ndarray:
        return cast(Source, self.frames).rgb(index)

    def rgb_digest(self) -> str:
        return cast(Source, self.frames).rgb_digest()
