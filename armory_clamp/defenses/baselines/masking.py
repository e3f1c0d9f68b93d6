"""What the published defenses that remove patches have in common."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from armory_clamp._support.errors import InputError
from armory_clamp.constraints.calibration.clean_cost import CleanFrames, strictest
from armory_clamp.constraints.calibration.selection import FitOn
from armory_clamp.datasets.selection import fitting_sources
from armory_clamp.defenses.art import PreprocessorDefense
from armory_clamp.defenses.view import View, to_levels, to_tensor
from armory_clamp.models.detector import Detector


class Masking(PreprocessorDefense):
    """Replaces what scores over `threshold`. Backward, the replaced pixels get no gradient."""

    is_deterministic = keeps_gradients_local = True
    ladder: ClassVar[Sequence[float]]  # of thresholds, from the mildest
    threshold: float

    def scores(self, rgb: np.ndarray) -> np.ndarray:
        """For an HxWx3 uint8 picture, whatever `defended` needs at any threshold."""
        raise NotImplementedError

    def defended(self, rgb: np.ndarray, scores: np.ndarray, threshold: float) -> np.ndarray:
        """The picture with its patches replaced."""
        raise NotImplementedError

    def pixels(self, view: View) -> Tensor:
        rgb = to_levels(view.rgb)
        defended = self.defended(rgb, self.scores(rgb), self.threshold)
        changed = torch.from_numpy((defended != rgb).any(axis=2)).to(view.rgb.device)
        return torch.where(changed, to_tensor(defended, view.rgb.device), view.rgb)

    def tune(self, clean: CleanFrames, clean_cost: float) -> None:
        """Take the strictest threshold that costs the detector at most `clean_cost` of mAP."""
        scored = [(frame.rgb, self.scores(frame.rgb)) for frame in clean.frames]

        def is_affordable(threshold: float) -> bool:
            pictures = [self.defended(rgb, scores, threshold) for rgb, scores in scored]
            return clean.cost(clean.found_in(pictures)) <= clean_cost

        self.threshold = strictest(self.ladder, is_affordable)


def tuning_frames(
    owner: object, fit_on: FitOn | None, detector: Detector | None
) -> CleanFrames | None:
    """The frames that a baseline is tuned on, or None if it is given none."""
    if fit_on is None:
        return None
    clean = CleanFrames(fitting_sources(fit_on), detector)
    if not (clean.detect and clean.is_labelled):
        raise InputError(
            f"{type(owner).__name__}: tuning needs labelled frames and `for_detector`; "
            "or give its `threshold`"
        )
    return clean
