"""The patches that a mask is trained on."""

from pathlib import Path

import numpy as np
from numpy.random import Generator

from armory_clamp._support.files import write_png
from armory_clamp.datasets.folder import FrameFolder

UNIVERSAL, SINGLE = "universal", "single"  # in the names of their files
_MOST = 12_000  # of each kind


class PatchBank:
    """hxwx3 uint8 patches of two kinds, which are drawn equally often, however many there are.

    `folder` has those to begin with, and gets the new ones that are finished.
    """

    def __init__(self, folder: Path | None, rng: Generator) -> None:
        self.folder, self.rng, self._written = folder, rng, 0
        self.kinds: dict[str, list[np.ndarray]] = {UNIVERSAL: [], SINGLE: []}
        for frame in FrameFolder(folder) if folder and any(folder.glob("*")) else ():
            self.add(frame.rgb, UNIVERSAL if UNIVERSAL in frame.name else SINGLE)
            self._written += 1

    def add(self, patch: np.ndarray, kind: str, is_finished: bool = False) -> None:
        patches = self.kinds[kind]
        patches.append(patch)
        if len(patches) > _MOST:
            del patches[self.rng.integers(len(patches))]
        if self.folder and is_finished:
            while (path := self.folder / f"{self._written:05}-{kind}.png").exists():
                self._written += 1
            write_png(path, patch)
            self._written += 1

    def draw(self, count: int, kind: str | None = None) -> list[np.ndarray]:
        """So many, unless there are none. The latest come most often: they are the least learnt."""
        kinds = [each for name, each in self.kinds.items() if each and kind in (name, None)]
        chosen = (kinds[at] for at in self.rng.integers(len(kinds), size=count)) if kinds else ()
        return [each[int(len(each) * self.rng.random() ** 0.5)] for each in chosen]
