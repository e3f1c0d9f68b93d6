"""Any ART object detector, as the scenarios expect one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from art.estimators.estimator import BaseEstimator, LossGradientsMixin
from art.estimators.object_detection.object_detector import ObjectDetectorMixin
from pydantic import Field

from armory_clamp._support.errors import InputError
from armory_clamp._support.settings import Settings
from armory_clamp.classes import ClassMap, check_class_map, our_labels
from armory_clamp.frame import Detections
from armory_clamp.models.defended import value_range


class Adaptation(Settings):
    """classes: the detector's class names, by label. depth: whether it takes six channels."""

    classes: list[str] | dict[int, str]
    class_map: ClassMap = Field(default={})
    depth: bool = False


class AdaptedDetector(ObjectDetectorMixin, LossGradientsMixin, BaseEstimator):
    """`inner`, taking NxHxWx3 or NxHxWx6 frames in 0-1, and speaking our three labels.

    Defenses attached to this estimator see depth even if `inner` does not.
    """

    channels_first = False
    native_label_is_pytorch_format = True
    input_shape = (-1, -1, -1)

    def __init__(self, inner: BaseEstimator, adaptation: Adaptation) -> None:
        super().__init__(model=inner.model, clip_values=(0.0, 1.0), preprocessing=None)
        self.inner, self.channels = inner, 6 if adaptation.depth else 3
        classes = adaptation.classes
        names = dict(enumerate(classes)) if isinstance(classes, list) else classes
        check_class_map(names.values(), adaptation.class_map, "the detector")
        known = our_labels(names.values(), adaptation.class_map)
        self.our_label = {
            own: label
            for wanted, label in known.items()
            for own, name in names.items()
            if label and name == wanted
        }
        if not self.our_label:
            raise InputError("classes: none is a pedestrian, vehicle or light; use `class_map`")
        self.own_label = {label: own for own, label in reversed(self.our_label.items())}

    @property
    def device(self) -> Any:
        return self.inner.device

    def predict(self, x: np.ndarray, **kwargs: Any) -> list[Detections]:
        defended, _ = self._apply_preprocessing(x, None, fit=False)
        found = self.inner.predict(self._for_inner(defended), **kwargs)
        return [relabelled(detections, self.our_label) for detections in found]

    def loss_gradient(self, x: np.ndarray, y: Sequence[Detections], **kwargs: Any) -> np.ndarray:
        defended, _ = self._apply_preprocessing(x, None, fit=False)
        own = [relabelled(target, self.own_label) for target in y]
        inner = self.inner.loss_gradient(self._for_inner(defended), own, **kwargs)
        gradient = np.zeros_like(defended)
        gradient[..., : self.channels] = (
            inner.transpose(0, 2, 3, 1) if self.inner.channels_first else inner
        )
        return self._apply_preprocessing_gradient(x, gradient * value_range(self.inner))

    def fit(self, x: np.ndarray, y: Any, **kwargs: Any) -> None:
        raise NotImplementedError("train the inner detector")

    def check_channels(self, count: int) -> None:
        if count < self.channels:
            raise InputError("the detector needs depth, but the frames have none")

    def _for_inner(self, x: np.ndarray) -> np.ndarray:
        self.check_channels(x.shape[3])
        x = x[..., : self.channels] * np.float32(value_range(self.inner))
        return x.transpose(0, 3, 1, 2) if self.inner.channels_first else x


def relabelled(detections: Mapping[str, Any], labels: Mapping[int, int]) -> Detections:
    """The boxes whose label is in `labels`, under their new one."""
    old = np.asarray(detections["labels"], np.int64).ravel()
    kept = np.isin(old, list(labels))
    new: Detections = {
        "boxes": np.asarray(detections["boxes"], np.float32).reshape(-1, 4)[kept],
        "labels": np.array([labels[label] for label in old[kept]], np.int64),
    }
    scores = np.asarray(detections.get("scores", np.ones(len(old), np.float32)))
    return new | {"scores": scores[kept]}
