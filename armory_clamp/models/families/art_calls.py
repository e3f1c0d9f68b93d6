"""An ART estimator, asked through its own `predict` and `loss_gradient`."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from art.estimators.estimator import BaseEstimator
from art.estimators.object_detection import (
    PyTorchDetectionTransformer,
    PyTorchObjectDetector,
)
from torch import Tensor

from armory_clamp._support.devices import private_copy
from armory_clamp._support.errors import InputError
from armory_clamp.classes import Classes
from armory_clamp.frame import Detections, Objects
from armory_clamp.models.detector import Candidates, Detector, copy_traits
from armory_clamp.models.families.heads import named_only
from armory_clamp.models.windowed.window import Box, Windowing


class EstimatorDetector(Detector):
    """`estimator`, on frames of the size that it expects.

    network: its model as a Detector, if we know the family. That gives the candidates, the
        training loss if it has one, and the detections unless `predicts` is set.
    """

    has_candidates = False
    has_training_loss = True
    suppresses = False  # ART reports every one of a raw YOLO's boxes

    def __init__(
        self,
        estimator: BaseEstimator,
        classes: Classes,
        network: Detector | None,
        predicts: bool,
        predict_kwargs: Mapping[str, Any],
    ) -> None:
        self.estimator = _own_copy(estimator)
        self.network, self.predicts, self.predict_kwargs = network, predicts, dict(predict_kwargs)
        if network:
            copy_traits(network, self)
        self.classes, self.is_deterministic = classes, self.is_deterministic and not predicts

    @property
    def device(self) -> torch.device:
        return self.network.device if self.network else super().device

    @property
    def gradient_path(self) -> str:  # type: ignore[override]
        return self.network.gradient_path if self.network else "dense"

    def detect(self, x: Tensor) -> Detections:
        if self.network and not self.predicts:
            return self.network.detect(x)
        frames, options = _array(self._input(x)), self._label_format() | self.predict_kwargs
        found = Detections.of(_own_copy(self.estimator).predict(frames, **options)[0], self.classes)
        if isinstance(self.estimator, PyTorchDetectionTransformer):
            found = replace(found, boxes=found.boxes / _swap_of_sides(x))
        if self.suppresses:
            found = found[found.scores > self.min_score].suppressed(self.nms_iou)
        return named_only(found) if self.has_names else found

    def candidates(self, x: Tensor) -> Candidates:
        return self.network.candidates(x) if self.network else super().candidates(x)

    def candidates_near(self, x: Tensor, boxes: Tensor, count: int) -> Candidates:
        return self.network.candidates_near(x, boxes, count) if self.network else self.candidates(x)

    def training_loss(self, x: Tensor, objects: Objects) -> Tensor:
        if self.network and self.network.has_training_loss:
            return self.network.training_loss(x, objects)
        estimator, frames = _own_copy(self.estimator), self._input(x)
        boxes = objects.boxes.copy()
        if isinstance(estimator, PyTorchDetectionTransformer):
            boxes *= _swap_of_sides(x)
        scores = np.ones(len(boxes), np.float32)
        targets = [{"boxes": boxes, "labels": objects.labels.copy(), "scores": scores}]
        is_stock = type(estimator).loss_gradient is PyTorchObjectDetector.loss_gradient
        if is_stock and not estimator.preprocessing_defences:
            return estimator.compute_loss(frames, targets)
        value = 0.0
        with suppress(NotImplementedError, AttributeError):
            value = float(np.sum(estimator.compute_loss(_array(frames), copy.deepcopy(targets))))
        gradient = estimator.loss_gradient(_array(frames), targets, **self._label_format())
        return ((frames - frames.detach()) * frames.new_tensor(gradient.copy())).sum() + value

    def for_attack(
        self, clean: Tensor, region: Box, rng: np.random.Generator, windowed: Windowing = True
    ) -> Detector:
        if not self.network:
            return self
        twin = copy.copy(self)
        twin.network = self.network.for_attack(clean, region, rng, windowed)
        return twin

    def _input(self, x: Tensor) -> Tensor:
        """A frame in the estimator's range and layout."""
        if self.reads_depth and not self.network and x.shape[1] == 3:
            raise InputError("the detector needs depth, but the frames have none")
        black, white = value_range(self.estimator)
        x = x * (white - black) + black
        return x if self.estimator.channels_first else x.permute(0, 2, 3, 1)

    def _label_format(self) -> dict[str, Any]:
        """TensorFlow's estimators use torchvision's boxes and labels only when asked to."""
        is_native = getattr(self.estimator, "native_label_is_pytorch_format", True)
        return {} if is_native else {"standardise_output": True}


def value_range(estimator: BaseEstimator) -> tuple[float, float]:
    """The values of black and white in an estimator's frames."""
    black, white = (0, 1) if estimator.clip_values is None else estimator.clip_values
    return float(np.min(black)), float(np.max(white))


def without_defenses(estimator: BaseEstimator) -> BaseEstimator:
    """An estimator with the same model and no preprocessing defenses."""
    defenses = getattr(estimator, "preprocessing_defences", None)
    if not defenses:
        return estimator
    twin = copy.copy(estimator)
    twin.preprocessing_operations = []  # ART refills this list in place
    twin.set_params(preprocessing_defences=None)
    for name, part in vars(estimator).items():
        # ObjectSeeker hands its defenses on to an estimator inside it.
        if isinstance(part, BaseEstimator) and part.preprocessing_defences == defenses:
            setattr(twin, name, without_defenses(part))
    return twin


def _own_copy(estimator: BaseEstimator) -> BaseEstimator:
    """ART switches its model's mode in each call, so each call gets a copy. Weights are shared."""
    if isinstance(estimator, PyTorchObjectDetector):
        with suppress(TypeError):  # it holds something that cannot be copied, such as a lock
            return private_copy(estimator)
    return estimator


def _swap_of_sides(x: Tensor) -> np.ndarray:
    """What ART's DETR multiplies boxes by: it scales x by the height, and y by the width."""
    height, width = x.shape[2:]
    return np.array([height / width, width / height] * 2, np.float32)


def _array(frames: Tensor) -> np.ndarray:
    return frames.detach().to(torch.float32).contiguous().cpu().numpy()
