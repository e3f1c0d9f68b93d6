"""The gradient of a defended detector's loss on variations of one frame."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from art.defences.preprocessor.preprocessor import Preprocessor, PreprocessorPyTorch
from art.estimators.estimator import BaseEstimator
from art.estimators.object_detection import PyTorchFasterRCNN, PyTorchObjectDetector
from torch import Tensor
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

from armory_clamp.defenses import DistributionClamp
from armory_clamp.errors import InputError
from armory_clamp.frame import PATCH_CLASS
from armory_clamp.models.private import bare_private_copy
from armory_clamp.models.windowed.rcnn import LOSSES, WindowedRCNN
from armory_clamp.models.windowed.rules import NotWindowable
from armory_clamp.models.windowed.window import Box

_GLOBAL_RANDOMNESS = threading.RLock()


class Victim:
    """`estimator` around the frame `clean`. Frames here are 1xCxHxW tensors in 0-1.

    The loss is taken against `target` or, without one, against the detections in `clean`.
    `paths` counts how the gradients were computed.
    """

    def __init__(
        self,
        estimator: BaseEstimator,
        clean: Tensor,
        target: Mapping[str, Any] | None,
        rng: np.random.Generator,
        windowed: bool = True,
    ) -> None:
        self.estimator, self.rng = bare_private_copy(estimator, rng), rng
        self.defenses = [op for op in estimator.preprocessing_operations if op.apply_predict]
        self.paths: Counter[str] = Counter()
        with torch.no_grad():
            defended = self._defend(clean)
        self._windows: WindowedRCNN | None = None
        self._why_dense = "windows are switched off"
        if windowed:
            try:
                self._windows = self._prepare_windows(defended)
            except NotWindowable as reason:
                self._why_dense = f"the model cannot be windowed: {reason}"
        if target is None and self._windows:
            target = {key: value.cpu().numpy() for key, value in self._windows.detect().items()}
        elif target is None:
            with self._seeded():
                target = self.estimator.predict(to_estimator(self.estimator, defended))[0]
        self.target = _usable(target, self.estimator.model)
        if self._windows:
            self._windows.aim(
                {k: torch.from_numpy(v).to(clean.device) for k, v in self.target.items()}
            )

    def gradient(self, x: Tensor, wanted: Box) -> Tensor:
        """The loss's gradient at `x`, through the defenses. Only `wanted` is sure to be filled."""
        x = x.detach().requires_grad_()
        defended = self._defend(x)
        if not defended.requires_grad:
            raise InputError("the defense passes no gradient; give its `forward` a BPDA backward")
        gradient, why_dense = None, self._why_dense
        if self._windows and defended.shape == self._windows.clean.shape:
            why_dense = "most of the frame changed"
            try:
                gradient = self._windows.gradient(defended, self._reach(x, defended, wanted))
            except NotWindowable as reason:
                self._windows = None
                why_dense = self._why_dense = f"the model cannot be windowed: {reason}"
        self.paths["windowed" if gradient is not None else f"dense ({why_dense})"] += 1
        if gradient is None:
            gradient = self._dense_gradient(defended)
        return torch.autograd.grad(defended, x, gradient)[0]

    def _prepare_windows(self, defended: Tensor) -> WindowedRCNN:
        estimator = self.estimator
        if type(estimator) not in (PyTorchFasterRCNN, PyTorchObjectDetector) or estimator.criterion:
            raise NotWindowable(f"its estimator is a {type(estimator).__name__}")
        estimator.model.train()
        estimator.set_dropout(False)
        estimator.set_batchnorm(False)
        return WindowedRCNN(estimator.model, defended, estimator.attack_losses)

    def _reach(self, x: Tensor, defended: Tensor, wanted: Box) -> Box:
        """The defended pixels whose gradient flows back into `wanted`."""
        if all(isinstance(defense, DistributionClamp) for defense in self.defenses):
            return wanted
        # Another defense may mix pixels. Noise sent back from outside a box shows if it does.
        noise = torch.rand(defended.shape, generator=torch.Generator().manual_seed(0)).to(defended)
        for margin in (0, 16):
            box = wanted.grown(margin).intersection(Box.whole(defended))
            box.crop(noise).zero_()
            if not wanted.crop(torch.autograd.grad(defended, x, noise, retain_graph=True)[0]).any():
                return box
        return Box.whole(defended)

    def _dense_gradient(self, defended: Tensor) -> Tensor:
        x = to_estimator(self.estimator, defended)
        with self._seeded():
            gradient = self.estimator.loss_gradient(x, [self.target])
        return _from_layout(self.estimator, gradient, defended) * value_range(self.estimator)

    def _defend(self, x: Tensor) -> Tensor:
        for defense in self.defenses:
            if isinstance(defense, DistributionClamp):
                x = defense.forward(x)[0]
                continue
            with self._seeded():
                if isinstance(defense, PreprocessorPyTorch):
                    x = defense.forward(x)[0]
                else:
                    x = _NumpyDefense.apply(x, defense, self.estimator)
        return x

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """Make other people's code repeatable, though it draws from the global generators."""
        # A child generator, so that the dense path draws the same samples as the windowed one.
        seed = int(self.rng.spawn(1)[0].integers(2**32))
        with _GLOBAL_RANDOMNESS, torch.random.fork_rng(range(torch.cuda.device_count())):
            state = np.random.get_state()  # noqa: NPY002
            np.random.seed(seed)  # noqa: NPY002
            torch.manual_seed(seed)
            try:
                yield
            finally:
                np.random.set_state(state)  # noqa: NPY002


class _NumpyDefense(torch.autograd.Function):
    """A NumPy preprocessor, with its own `estimate_gradient` as the backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, defense: Preprocessor, estimator: BaseEstimator) -> Tensor:
        context.x, context.defense, context.estimator = (
            to_estimator(estimator, x),
            defense,
            estimator,
        )
        defended, _ = defense(context.x.copy())
        return _from_layout(estimator, defended, x) / value_range(estimator)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        estimator = context.estimator
        gradient = context.defense.estimate_gradient(
            context.x, to_estimator(estimator, gradients[0])
        )
        return _from_layout(estimator, gradient, gradients[0]) / value_range(estimator), None, None


def value_range(estimator: BaseEstimator) -> float:
    return 1.0 if estimator.clip_values is None else float(np.max(estimator.clip_values[1]))


def to_estimator(estimator: BaseEstimator, x: Tensor) -> np.ndarray:
    """An NxCxHxW tensor in 0-1, in the layout and range that `estimator` takes."""
    x = x.detach() if estimator.channels_first else x.detach().permute(0, 2, 3, 1)
    return (x * value_range(estimator)).cpu().numpy()


def _from_layout(estimator: BaseEstimator, x: np.ndarray, like: Tensor) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(x)).to(like)
    return tensor if estimator.channels_first else tensor.permute(0, 3, 1, 2)


def _usable(target: Mapping[str, Any], model: Any) -> dict[str, np.ndarray]:
    """The target as torchvision takes it: no empty box, and no label for the green screen."""
    if "boxes" not in target or "labels" not in target:
        raise InputError("y: each frame's entry needs 'boxes' and 'labels'")
    boxes = np.array(target["boxes"], np.float32).reshape(-1, 4)
    labels = np.array(target["labels"], np.int64).ravel()
    if len(boxes) != len(labels):
        raise InputError(f"y: {len(boxes)} boxes, but {len(labels)} labels")
    kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    predictor = getattr(getattr(model, "roi_heads", None), "box_predictor", None)
    if predictor and hasattr(predictor, "cls_score"):
        unknown = (labels < 0) | (labels >= predictor.cls_score.out_features)
        if (unknown & (labels != PATCH_CLASS)).any():
            raise InputError(f"y: the detector has no class {labels[unknown].max()}")
        kept &= ~unknown
    return {"boxes": boxes[kept], "labels": labels[kept], "scores": np.ones(kept.sum(), np.float32)}


def check_losses(estimator: BaseEstimator) -> None:
    """ART drops a misspelt loss silently, which would weaken the attack."""
    if isinstance(estimator.model, GeneralizedRCNN):
        known = (*LOSSES, "loss_mask", "loss_keypoint")
        if unknown := [name for name in estimator.attack_losses if name not in known]:
            raise InputError(f"attack_losses: unknown loss {unknown[0]!r}; choose from {LOSSES}")
