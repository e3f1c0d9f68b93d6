"""Any ART object detector as a Detector."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from art.estimators.certification.object_seeker import PyTorchObjectSeeker
from art.estimators.estimator import BaseEstimator
from art.estimators.object_detection import (
    PyTorchDetectionTransformer,
    PyTorchObjectDetector,
    PyTorchYolo,
)
from art.estimators.object_detection.pytorch_yolo_loss_wrapper import PyTorchYoloLossWrapper
from art.preprocessing.standardisation_mean_std import (
    StandardisationMeanStd,
    StandardisationMeanStdPyTorch,
)
from torch import Tensor

from armory_clamp._support.devices import private_copy
from armory_clamp._support.errors import InputError
from armory_clamp._support.imports import parameters_of
from armory_clamp.classes import CARLA, by_label
from armory_clamp.models.detector import Detector
from armory_clamp.models.estimator import DetectorModule
from armory_clamp.models.families import torchvision_models
from armory_clamp.models.families.art_calls import EstimatorDetector, value_range, without_defenses
from armory_clamp.models.families.art_heads import RawDetr, RawYolo
from armory_clamp.models.families.heads import Names, head_classes
from armory_clamp.models.families.preprocessed import Preprocessed
from armory_clamp.models.families.resizing import Size
from armory_clamp.models.families.ultralytics import adapt_ultralytics

_NORMALISERS = StandardisationMeanStd | StandardisationMeanStdPyTorch
_DEFAULT_LOSSES = parameters_of(PyTorchObjectDetector)["attack_losses"].default


def adapt_estimator(
    estimator: BaseEstimator,
    classes: Names | None = None,
    depth: bool | None = None,
    predict_kwargs: Mapping[str, Any] | None = None,
    keep_defenses: bool = False,
) -> Detector:
    """`estimator` as a Detector, without its `preprocessing_defences`. It is left unchanged.

    If we know its model's family, attacks go through that model's candidates. Otherwise they have
    only the estimator's `loss_gradient`.

    classes: names by label. By default `estimator.model.classes`, or else "class 1" and so on.
    depth: whether it takes six channels. By default, what its model or `input_shape` says.
    predict_kwargs: for its `predict`, if that is its own and not ART's.
    keep_defenses: let ART run any `preprocessing_defences`. There are then no candidates.
    """
    if not is_estimator(estimator):
        raise InputError(f"detector: a {type(estimator).__name__} is not an ART object detector")
    model = getattr(estimator, "model", None)
    names = getattr(model, "classes", None) if classes is None else classes
    plain, family, raw = _plain(estimator), None, None
    if _has_known_preprocessing(plain):
        family = _normalised(_family(plain, names, depth), plain)
        raw = None if family else _normalised(_raw_network(plain, names), plain)
    network = family or raw
    defended = keep_defenses and bool(getattr(estimator, "preprocessing_defences", None))
    has_own_predict = _overrides(estimator, "predict", "_translate_predictions")
    if family and not (defended or has_own_predict):
        return family  # such models take any size, and ART leaves their boxes alone

    detector = EstimatorDetector(
        estimator if defended else without_defenses(estimator),
        network.classes if network else _unchecked_classes(names),
        None if defended else network,
        predicts=defended or has_own_predict or not network,
        predict_kwargs=predict_kwargs or {},
    )
    channels, size = _input_shape(estimator)
    detector.suppresses = bool(raw) and isinstance(estimator, PyTorchYolo)
    detector.has_names = family.has_names if family else names is not None
    if family:
        detector.reads_depth = family.reads_depth
    else:
        detector.reads_depth = channels == 6 if depth is None else depth
        detector.has_training_loss = not raw or _has_loss(plain)
    return Preprocessed(detector, size) if size else detector


def is_estimator(value: object) -> bool:
    """Whether `value` can be asked as ART's object detectors are."""
    return all(hasattr(value, name) for name in ("predict", "loss_gradient", "channels_first"))


def _family(estimator: BaseEstimator, names: Names | None, depth: bool | None) -> Detector | None:
    """The estimator's model as a Detector, if we know its family."""
    model = estimator.model
    if isinstance(model, DetectorModule):
        return model.detector
    if isinstance(model, torchvision_models.MODELS):
        chosen = tuple(estimator.attack_losses)
        losses = None if chosen == _DEFAULT_LOSSES else chosen
        return torchvision_models.adapt_torchvision(model, names, losses, depth)
    if isinstance(model, PyTorchYoloLossWrapper):
        size = _input_shape(estimator)[1]
        return adapt_ultralytics(model.model, names, size=size and max(size))
    return None


def _raw_network(estimator: PyTorchObjectDetector, names: Names | None) -> Detector | None:
    """Only a call tells what such a model returns, and for how many classes."""
    channels, size = _input_shape(estimator)
    if not (size and isinstance(estimator, PyTorchYolo | PyTorchDetectionTransformer)):
        return None
    model = private_copy(estimator.model)
    with torch.no_grad():
        outputs = model(torch.zeros(1, channels, *size, device=estimator.device))
    if isinstance(estimator, PyTorchDetectionTransformer):
        return RawDetr(model, head_classes(names, outputs["pred_logits"].shape[2] - 1))
    if isinstance(outputs[0], Tensor) and outputs[0].ndim == 2:
        return RawYolo(model, head_classes(names, outputs[0].shape[1] - 5))
    return None


def _unchecked_classes(names: Names | None) -> dict[int, str]:
    """Nothing tells how many labels the model has. Unnamed, they are taken to be CARLA's three."""
    if isinstance(names, str):
        raise InputError("classes: COCO is numbered in several ways; list this detector's")
    return by_label(names) if names else head_classes(None, len(CARLA) + 1, background=True)


def _has_loss(estimator: PyTorchObjectDetector) -> bool:
    """Whether ART can compute a loss for a raw YOLO or DETR."""
    if isinstance(estimator, PyTorchDetectionTransformer):  # its criterion is built for COCO
        labels = estimator.model.class_embed.out_features - 1
        return bool(labels == estimator.criterion.num_classes)
    return len(parameters_of(estimator.model.forward)) > 1


def _plain(estimator: BaseEstimator) -> BaseEstimator:
    """ObjectSeeker keeps a plain estimator of its model, which does all the preprocessing."""
    return estimator.detector if isinstance(estimator, PyTorchObjectSeeker) else estimator


def _overrides(estimator: BaseEstimator, *methods: str) -> bool:
    modules = (getattr(getattr(estimator, name, None), "__module__", "") for name in methods)
    return not all(module.startswith("art.estimators.object_detection") for module in modules)


def _input_shape(estimator: BaseEstimator) -> tuple[int, Size | None]:
    """Its channels, and the size of frame that it wants, if it names one."""
    shape = tuple(getattr(estimator, "input_shape", None) or ())
    if len(shape) != 3:
        return 3, None
    channels, height, width = shape if estimator.channels_first else (shape[2], *shape[:2])
    return channels, (height, width) if min(height or 0, width or 0) > 0 else None


def _has_known_preprocessing(estimator: BaseEstimator) -> bool:
    """Whether all that it does to a frame is to scale it to 0-1, and perhaps to normalise it."""
    return (
        isinstance(estimator, PyTorchObjectDetector)
        and isinstance(estimator.preprocessing, _NORMALISERS | None)
        and not _overrides(estimator, "_preprocess_and_convert_inputs")
    )


def _normalised(network: Detector | None, estimator: BaseEstimator) -> Detector | None:
    """`network` behind the estimator's mean and deviation."""
    step = estimator.preprocessing
    if not (network and step) or (np.all(step.mean == 0) and np.all(step.std == 1)):
        return network
    # ART divides by white before a torch step, but after a NumPy one.
    white = value_range(estimator)[1] if isinstance(step, StandardisationMeanStd) else 1
    both = torch.tensor(np.stack(np.broadcast_arrays(step.mean / white, step.std)))
    return Preprocessed(network, normalisation=both.reshape(2, -1, 1, 1).to(network.device))
