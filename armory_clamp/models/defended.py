"""Estimators with other defenses, including what those do to detections."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from art.estimators.estimator import BaseEstimator

from armory_clamp.frame import PATCH_CLASS, Detections


def with_defenses(estimator: BaseEstimator, defenses: Sequence[Any]) -> BaseEstimator:
    """An estimator with the same model and exactly these preprocessing defenses."""
    twin = copy.copy(estimator)
    twin.preprocessing_operations = []  # ART refills this list in place
    twin.set_params(preprocessing_defences=list(defenses) or None)
    plain: Any = getattr(type(twin), "_plain", type(twin))
    twin.__class__ = _checking_boxes(plain) if _box_checkers(twin) else plain
    return twin


def plausible(estimator: BaseEstimator, frame: np.ndarray, found: Detections) -> Detections:
    """What the box constraints of `estimator` keep of its detections in an HxWxC frame in 0-1."""
    # Sizes are by class, so a detector with labels of its own must not be held to them.
    few_classes = (class_count(estimator.model) or np.inf) <= PATCH_CLASS + 1
    for defense in _box_checkers(estimator):
        found = defense.plausible(frame, found, few_classes or hasattr(estimator, "our_label"))
    return found


def class_count(model: Any) -> int | None:
    """How many labels an R-CNN has, background included."""
    predictor = getattr(getattr(model, "roi_heads", None), "box_predictor", None)
    return getattr(getattr(predictor, "cls_score", None), "out_features", None)


def value_range(estimator: BaseEstimator) -> float:
    return 1.0 if estimator.clip_values is None else float(np.max(estimator.clip_values[1]))


def _box_checkers(estimator: BaseEstimator) -> list[Any]:
    defenses = estimator.preprocessing_defences or ()
    return [d for d in defenses if d.apply_predict and getattr(d, "checks_boxes", False)]


@functools.cache
def _checking_boxes(plain: Any) -> type:
    """ART's detectors never call a postprocessor, so this goes into `predict` itself."""

    def predict(self: BaseEstimator, x: np.ndarray, *more: Any, **options: Any) -> list[Detections]:
        frames, white = x.transpose(0, 2, 3, 1) if self.channels_first else x, value_range(self)
        found = zip(frames, plain.predict(self, x, *more, **options), strict=True)
        return [plausible(self, each if white == 1 else each / white, own) for each, own in found]

    return type(plain)(plain.__name__, (plain,), {"predict": predict, "_plain": plain})
