"""Writing defended frames, and the paper's Fig. 1 for each."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import write_png
from armory_clamp._support.threads import ordered_map
from armory_clamp.constraints import Constraint
from armory_clamp.constraints.pipeline import changed_pixels, clamp
from armory_clamp.datasets import FrameFolder
from armory_clamp.frame import Frame


def write_defended(
    folder: FrameFolder, constraints: Sequence[Constraint], output: Path, *, masks: bool = False
) -> Iterator[float]:
    """Write `output/<name>.png` for every frame, yielding the share of its pixels changed."""
    _refuse_to_write_among_inputs(folder, output, masks)

    def write(index: int) -> float:
        frame = folder[index]
        defended, replacements = clamp(constraints, frame.rgb, frame.depth)
        write_png(output / f"{frame.name}.png", defended)
        if masks:
            write_png(output / "masks" / f"{frame.name}.png", mask_panels(frame, constraints))
        return np.count_nonzero(changed_pixels(replacements)) / (defended.size / 3)

    return ordered_map(write, range(len(folder)))


def mask_panels(frame: Frame, constraints: Sequence[Constraint]) -> np.ndarray:
    """Side by side: the picture, then in white what each constraint alone flags in it."""
    panels = [frame.rgb]
    for constraint in (c for c in constraints if c.changes_pixels):
        panel = np.zeros_like(frame.rgb)
        panel[constraint.flag(frame.rgb, frame.depth)] = 255
        panel[:, :1] = 128
        cv2.putText(panel, constraint.kind, (8, 22), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (255, 170, 0))
        panels.append(panel)
    return np.hstack(panels)


def _refuse_to_write_among_inputs(folder: FrameFolder, output: Path, masks: bool) -> None:
    names = folder.names()
    pictures = [f"masks/{name}" for name in names] if masks else []
    if clashes := set(names) & set(pictures):
        raise InputError(f"{folder.path}: frame {min(clashes)!r} clashes with a mask picture")
    targets = {parent.resolve() for parent in {(output / name).parent for name in names + pictures}}
    for file in folder.files():
        if targets & {file.parent.resolve(), file.resolve().parent}:
            raise InputError(f"{output}: would write beside or over the input {file}")
