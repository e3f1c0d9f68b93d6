"""ART's preprocessors as defenses, and our defenses as ART's preprocessors."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from art.defences.preprocessor.preprocessor import Preprocessor, PreprocessorPyTorch
from art.estimators.estimator import BaseEstimator
from torch import Tensor

from armory_clamp._support.errors import InputError
from armory_clamp.defenses.base import Defense
from armory_clamp.defenses.view import BoxTransform, View

Targets = list[dict[str, Any]]


@dataclass(frozen=True)
class Layout:
    """How ART's code wants its frames: where the channels are, and the value of white."""

    channels_first: bool = False
    white: float = 1.0

    @classmethod
    def of(cls, owner: BaseEstimator | Preprocessor, default: Layout | None = None) -> Layout:
        """What an estimator or preprocessor declares, and `default` for the rest."""
        default, limits = default or cls(), getattr(owner, "clip_values", None)
        white = default.white if limits is None else float(np.max(limits[1]))
        return cls(bool(getattr(owner, "channels_first", default.channels_first)), white)

    def array(self, x: Tensor) -> np.ndarray:
        """An NxCxHxW tensor in 0-1, in this layout."""
        x = x.detach() if self.channels_first else x.detach().permute(0, 2, 3, 1)
        return (x * self.white).cpu().numpy()

    def tensor(self, x: np.ndarray, like: Tensor) -> Tensor:
        """An array in this layout, as an NxCxHxW tensor in 0-1."""
        tensor = torch.from_numpy(np.ascontiguousarray(x)).to(like) / self.white
        return tensor if self.channels_first else tensor.permute(0, 3, 1, 2)


class ArtDefense(Defense):
    """Any ART preprocessor. One in NumPy has its `estimate_gradient` as the backward pass.

    It gets the layout that it declares. Otherwise one in torch gets NxCxHxW in 0-1, and one in
    NumPy gets `layout`.
    """

    def __init__(
        self, preprocessor: Preprocessor, reads_depth: bool = False, layout: Layout | None = None
    ) -> None:
        self.preprocessor, self.reads_depth = preprocessor, reads_depth
        self.layout = Layout.of(preprocessor, layout)

    def pixels(self, view: View) -> View:
        # ART's preprocessors move the boxes in `y` as they move the picture, so this one tells.
        height, width = view.rgb.shape[2:]
        start = np.array([width, height, 3 * width, 3 * height], np.float32) / 4
        y = [{"boxes": start[None].copy(), "labels": np.ones(1, np.int64)}]
        in_torch = isinstance(self.preprocessor, PreprocessorPyTorch)
        x, moved = (self._in_torch if in_torch else self._in_numpy)(view.x, y)
        box = np.array((moved or y)[0]["boxes"][0].tolist(), np.float32)
        if np.array_equal(box, start) and x.shape[2:] != (height, width):
            raise InputError("the defense resizes frames, so it must also move the boxes in `y`")
        scale = (box[2:] - box[:2]) / (start[2:] - start[:2])
        return replace(View.of(x), transform=BoxTransform.of(scale, box[:2] - start[:2] * scale))

    def _in_torch(self, x: Tensor, y: Targets) -> tuple[Tensor, Targets | None]:
        y = [{key: torch.from_numpy(values).to(x.device) for key, values in y[0].items()}]
        if getattr(self.preprocessor, "channels_first", True):
            x, moved = self.preprocessor.forward(x.clone(), y)
            return x, moved or y
        x, moved = self.preprocessor.forward(x.permute(0, 2, 3, 1).clone(), y)
        return x.permute(0, 3, 1, 2), moved or y

    def _in_numpy(self, x: Tensor, y: Targets) -> tuple[Tensor, Targets | None]:
        given = self.layout.array(x)
        defended, moved = self.preprocessor(given.copy(), y)
        return _WithItsOwnGradient.apply(x, self.layout.tensor(defended, x), self, given), moved


class _WithItsOwnGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, defended: Tensor, *hook: Any) -> Tensor:
        context.hook = hook
        return defended.view_as(defended)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        defense, given = context.hook
        gradient = defense.preprocessor.estimate_gradient(given, defense.layout.array(gradients[0]))
        return defense.layout.tensor(gradient, gradients[0]), None, None, None


class PreprocessorDefense(Defense, PreprocessorPyTorch):
    """A defense whose pixel step also works as an ART preprocessor, on batches in 0-1."""

    def __init__(self) -> None:
        PreprocessorPyTorch.__init__(self, is_fitted=True, apply_fit=False, apply_predict=True)

    def __call__(self, x: np.ndarray, y: Any = None) -> tuple[np.ndarray, Any]:
        """Defend an NxHxWxC array."""
        defended, y = self.forward(Layout().tensor(x, torch.empty(0)), y)
        return Layout().array(defended), y

    def forward(self, x: Tensor, y: Any = None) -> tuple[Tensor, Any]:
        """Defend an NxCxHxW tensor, as estimators pass it. Boxes in `y` move with the picture."""
        views = [View.of(frame[None]) for frame in x]
        shown = [
            view.showing(self.preprocess(view if self.reads_depth else view.without_depth()))
            for view in views
        ]
        if y and not all(view.transform.is_identity for view in shown):
            y = [_moved(each, view.transform, x) for each, view in zip(y, shown, strict=True)]
        frames = [view.x for view in shown]
        return frames[0] if len(frames) == 1 else torch.cat(frames or [x]), y


def _moved(target: dict[str, Any], transform: BoxTransform, like: Tensor) -> dict[str, Any]:
    boxes = np.array(target["boxes"].tolist(), np.float32).reshape(-1, 4)
    return target | {"boxes": like.new_tensor(transform.forward(boxes))}
