"""Random resizing and padding (Xie et al., 2018)."""

import torch
from torch import Tensor
from torch.nn import functional

from armory_clamp._support.errors import InputError
from armory_clamp.defenses.art import PreprocessorDefense
from armory_clamp.defenses.view import BoxTransform, View


class RandomResizeAndPad(PreprocessorDefense):
    """Shrinks the frame by up to the share `most`, to a random place on black. Depth moves too."""

    reads_depth = True

    def __init__(self, most: float = 0.1) -> None:
        super().__init__()
        if not 0 <= most < 1:
            raise InputError(f"RandomResizeAndPad: most must lie in 0-1, not {most}")
        self.most = most

    def pixels(self, view: View) -> View:
        shrink, down, across = torch.rand(3).tolist()
        old_height, old_width = view.rgb.shape[2:]
        height, width = (max(1, round(n * (1 - shrink * self.most))) for n in view.rgb.shape[2:])
        rows, columns = old_height - height, old_width - width
        top, left = round(down * rows), round(across * columns)

        def moved(x: Tensor, mode: str, border: float) -> Tensor:
            resized = functional.interpolate(x, (height, width), mode=mode)
            return functional.pad(resized, (left, columns - left, top, rows - top), value=border)

        depth = view.depth_channels
        return View(
            moved(view.rgb, "bilinear", 0),
            None if depth is None else moved(depth, "nearest-exact", 1),
            transform=BoxTransform.of((width / old_width, height / old_height), (left, top)),
        )
