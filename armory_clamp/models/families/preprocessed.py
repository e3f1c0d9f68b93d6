"""A detector behind the resizing and normalising that its wrapper did for it."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from armory_clamp.frame import Detections, Objects
from armory_clamp.models.detector import Candidates, Detector, copy_traits
from armory_clamp.models.families.resizing import Resize, Size, size_of
from armory_clamp.models.windowed.window import Box, Windowing


class Preprocessed(Detector):
    """`inner`, given frames that are stretched to `size`, and then normalised.

    normalisation: 2xCx1x1, the mean to subtract and the deviation to divide by.
    """

    def __init__(
        self, inner: Detector, size: Size | None = None, normalisation: Tensor | None = None
    ) -> None:
        self.inner, self.size, self.normalisation = inner, size, normalisation
        copy_traits(inner, self)

    @property
    def device(self) -> torch.device:
        return self.inner.device

    @property
    def gradient_path(self) -> str:  # type: ignore[override]
        return self.inner.gradient_path

    def detect(self, x: Tensor) -> Detections:
        found = self.inner.detect(self._prepared(x))
        boxes = self._resize(x).to_frame(torch.tensor(found.boxes))
        return replace(found, boxes=boxes.numpy())

    def candidates(self, x: Tensor) -> Candidates:
        return self._in_frame(self.inner.candidates(self._prepared(x)), x)

    def candidates_near(self, x: Tensor, boxes: Tensor, count: int) -> Candidates:
        boxes = self._resize(x).to_canvas(boxes)
        return self._in_frame(self.inner.candidates_near(self._prepared(x), boxes, count), x)

    def training_loss(self, x: Tensor, objects: Objects) -> Tensor:
        boxes = self._resize(x).to_canvas(torch.tensor(objects.boxes))
        return self.inner.training_loss(self._prepared(x), replace(objects, boxes=boxes.numpy()))

    def for_attack(
        self, clean: Tensor, region: Box, rng: np.random.Generator, windowed: Windowing = True
    ) -> Detector:
        if self.size:
            region = self._resize(clean).reach(region).intersection(Box(0, 0, *self.size))
        inner = self.inner.for_attack(self._prepared(clean), region, rng, windowed)
        return Preprocessed(inner, self.size, self.normalisation)

    def _resize(self, x: Tensor) -> Resize:
        return Resize.stretch(size_of(x), self.size or size_of(x))

    def _prepared(self, x: Tensor) -> Tensor:
        x = self._resize(x).scale(x)
        if self.normalisation is None:
            return x
        mean, deviation = self.normalisation.to(x)
        return (x - mean) / deviation

    def _in_frame(self, found: Candidates, x: Tensor) -> Candidates:
        return found.transformed(self._resize(x).to_frame(x.new_ones(4)), x.new_zeros(4))
