"""What the families share whose convolutions an attack computes on windows."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from armory_clamp.models.detector import Candidates, Detector
from armory_clamp.models.families.resizing import Resize
from armory_clamp.models.windowed.network import WindowedNetwork
from armory_clamp.models.windowed.window import Box, Windowing


class Windowable(Detector):
    """A detector whose `candidates` fit a frame to a canvas, and pass that to `network`."""

    _windows: WindowedNetwork | None = None

    def resize_for(self, x: Tensor) -> Resize:
        """How it fits this frame to the canvas."""
        raise NotImplementedError

    def dense_network(self) -> Callable[..., Any] | None:
        """From the canvas to tensors in any containers. None if it has no such part."""
        raise NotImplementedError

    @property
    def network(self) -> Any:
        """`dense_network`, or in an attack what stands in for it."""
        return self._windows or self.dense_network()

    @property
    def gradient_path(self) -> str:  # type: ignore[override]
        return self._windows.path if self._windows else "dense"

    def candidates_near(self, x: Tensor, boxes: Tensor, count: int) -> Candidates:
        if self._windows and (around := Box.around_boxes(boxes)):
            self._windows.also = self.resize_for(x).reach(around)
        return self.candidates(x)

    @torch.no_grad()
    def for_attack(
        self, clean: Tensor, region: Box, rng: np.random.Generator, windowed: Windowing = True
    ) -> Detector:
        if not (windowed and (network := self.dense_network())):
            return self
        twin, reach = copy.copy(self), self.resize_for(clean).reach(region)
        twin._windows = WindowedNetwork(network, reach, cuts=windowed == "cut")
        twin.candidates(clean)  # records it
        return twin

    def moved_to(self, clean: Tensor, region: Box, rng: np.random.Generator) -> Detector | None:
        if not (self._windows and self._windows.path == "windowed"):
            return None
        twin = copy.copy(self)
        twin._windows = self._windows.moved_to(self.resize_for(clean).reach(region))
        return twin


def with_part[Model: nn.Module](model: Model, path: str, part: nn.Module) -> Model:
    """A shallow copy of `model` with another submodule at the dotted `path`."""
    name, _, rest = path.partition(".")
    twin = copy.copy(model)
    twin._modules = model._modules | {
        name: with_part(model.get_submodule(name), rest, part) if rest else part
    }
    return twin
