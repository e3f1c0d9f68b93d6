"""The most that any defense which masks the patch could do."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from armory_clamp._support.errors import InputError
from armory_clamp.defenses.art import PreprocessorDefense
from armory_clamp.defenses.view import View


class Oracle(PreprocessorDefense):
    """Blacks out the true patch, which a study tells it. No real defense can know that."""

    is_deterministic = True
    footprint: Tensor | None = None

    def for_frame(self, footprint: np.ndarray) -> Self:
        told = super().for_frame(footprint)
        told.footprint = torch.from_numpy(footprint)
        return told

    def pixels(self, view: View) -> Tensor:
        if self.footprint is None:
            raise InputError("Oracle: works only in a study, which tells it where the patch is")
        return view.rgb.masked_fill(self.footprint.to(view.rgb.device), 0)
