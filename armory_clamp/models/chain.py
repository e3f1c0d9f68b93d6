"""An estimator's preprocessing as one differentiable, repeatable function."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from art.defences.preprocessor.preprocessor import Preprocessor, PreprocessorPyTorch
from art.estimators.estimator import BaseEstimator
from torch import Tensor

from armory_clamp._support.errors import InputError
from armory_clamp._support.seeds import seeded
from armory_clamp.defenses import DistributionClamp
from armory_clamp.frame import Detections
from armory_clamp.models.adapted import AdaptedDetector, relabelled
from armory_clamp.models.defended import plausible, value_range


@dataclass(frozen=True)
class Layout:
    """How NumPy code wants its frames: where the channels are, and the value of white."""

    channels_first: bool = False
    white: float = 1.0

    @classmethod
    def of(cls, estimator: BaseEstimator) -> "Layout":
        return cls(estimator.channels_first, value_range(estimator))

    def array(self, x: Tensor) -> np.ndarray:
        """An NxCxHxW tensor in 0-1, in this layout."""
        x = x.detach() if self.channels_first else x.detach().permute(0, 2, 3, 1)
        return (x * self.white).cpu().numpy()

    def tensor(self, x: np.ndarray, like: Tensor) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(x)).to(like) / self.white
        return tensor if self.channels_first else tensor.permute(0, 3, 1, 2)


@dataclass(frozen=True, eq=False)
class Moved:
    """Where a defense put the picture: box coordinates times `scale`, plus `shift`."""

    scale: np.ndarray = field(default_factory=lambda: np.ones(4, np.float32))
    shift: np.ndarray = field(default_factory=lambda: np.zeros(4, np.float32))

    def forward(self, boxes: np.ndarray) -> np.ndarray:
        return boxes * self.scale + self.shift

    def back(self, boxes: np.ndarray) -> np.ndarray:
        return (boxes - self.shift) / self.scale


class DefenseChain:
    """Everything between a 1xCxHxW frame in 0-1 and the model of `detector`.

    With `identity` set, the backward pass skips each defense that keeps the picture in place.
    """

    def __init__(self, estimator: BaseEstimator) -> None:
        self._estimator = estimator
        self.adapted = estimator if isinstance(estimator, AdaptedDetector) else None
        self.detector = self.adapted.inner if self.adapted else estimator
        self._outer = _steps(estimator)
        self._inner = _steps(self.detector) if self.adapted else []
        self._defenses = estimator.preprocessing_defences or []
        self.identity, self.is_empty = False, not self._defenses
        self.is_ours = all(
            isinstance(defense, DistributionClamp) for defense, _ in self._outer + self._inner
        )

    def __call__(self, x: Tensor, seed: int) -> tuple[Tensor, Moved]:
        """Random defenses draw from `seed`."""
        if self.is_ours:
            return self._run(x)
        with seeded(seed):
            return self._run(x)

    def passes_gradient(self, x: Tensor) -> bool:
        return self(x.detach().requires_grad_(), 0)[0].requires_grad

    def reported(self, x: Tensor, found: Detections, moved: Moved) -> Detections:
        """The model's detections in `x`: in its coordinates, under our labels, and filtered."""
        found = found | {"boxes": moved.back(found["boxes"])}
        return self.believed(
            x, relabelled(found, self.adapted.our_label) if self.adapted else found
        )

    def believed(self, x: Tensor, found: Detections) -> Detections:
        return plausible(self._estimator, x[0].permute(1, 2, 0).cpu().numpy(), found)

    def _run(self, x: Tensor) -> tuple[Tensor, Moved]:
        # ART's preprocessors move the boxes in `y` as they move the picture, so this one tells.
        height, width = x.shape[2:]
        start = np.array([width, height, 3 * width, 3 * height], np.float32) / 4
        y = [{"boxes": x.new_tensor(start[None]), "labels": x.new_ones(1, dtype=torch.int64)}]
        for defense, layout in self._outer:
            before, was = x, y[0]["boxes"].clone()
            x, y = apply_defense(defense, x, y, layout)
            in_place = x.shape == before.shape and torch.equal(was, y[0]["boxes"].to(was))
            if self.identity and in_place and defense in self._defenses:
                x = x.detach() + (before - before.detach())
        if self.adapted:
            self.adapted.check_channels(x.shape[1])
            x = x[:, : self.adapted.channels]
        for defense, layout in self._inner:
            x, y = apply_defense(defense, x, y, layout)
        box = y[0]["boxes"][0].float().cpu().numpy()
        if np.array_equal(box, start) and x.shape[2:] != (height, width):
            raise InputError("the defense resizes frames, so it must also move the boxes in `y`")
        scale = np.tile((box[2:] - box[:2]) / (start[2:] - start[:2]), 2)
        return x, Moved(scale, box - start * scale)


def apply_defense(defense: Preprocessor, x: Tensor, y: Any, layout: Layout) -> tuple[Tensor, Any]:
    """Any ART preprocessor on an NxCxHxW tensor, and on targets that are tensors."""
    if isinstance(defense, PreprocessorPyTorch):
        x, moved = defense.forward(x, y)
        return x, y if moved is None else moved
    given = layout.array(x)
    arrays = y and [{k: torch.as_tensor(v).cpu().numpy() for k, v in each.items()} for each in y]
    defended, moved = defense(given.copy(), arrays)
    x = _WithItsOwnGradient.apply(x, layout.tensor(defended, x), defense, given, layout)
    if moved is None:
        return x, y
    return x, [{k: torch.as_tensor(v).to(x.device) for k, v in each.items()} for each in moved]


class _WithItsOwnGradient(torch.autograd.Function):
    """A NumPy preprocessor's result, with its `estimate_gradient` as the backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, defended: Tensor, *hook: Any) -> Tensor:
        context.hook = hook
        return defended.view_as(defended)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        defense, given, layout = context.hook
        gradient = defense.estimate_gradient(given, layout.array(gradients[0]))
        return layout.tensor(gradient, gradients[0]), None, None, None, None


def _steps(estimator: BaseEstimator) -> list[tuple[Preprocessor, Layout]]:
    operations = estimator.preprocessing_operations
    return [(each, Layout.of(estimator)) for each in operations if each.apply_predict]
