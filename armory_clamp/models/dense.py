"""A detector's detections and loss gradient on whole frames, through ART."""

import numpy as np
import torch
from art.estimators.estimator import BaseEstimator
from art.estimators.object_detection import PyTorchObjectDetector
from torch import Tensor

from armory_clamp._support.seeds import seeded
from armory_clamp.frame import Detections
from armory_clamp.models.chain import Layout
from armory_clamp.models.defended import with_defenses


def without_preprocessing(estimator: BaseEstimator) -> BaseEstimator:
    bare = with_defenses(estimator, [])
    bare.set_params(preprocessing=None)
    return bare


def detect(bare: BaseEstimator, x: Tensor, seed: int) -> Detections:
    with seeded(seed):
        (found,) = bare.predict(Layout.of(bare).array(x))
    return {key: found[key] for key in ("boxes", "labels", "scores")}


def gradient(bare: BaseEstimator, x: Tensor, target: Detections, seed: int) -> tuple[Tensor, float]:
    """The training loss's gradient, and its value where ART gives that at no extra cost."""
    layout = Layout.of(bare)
    with seeded(seed):
        if type(bare).loss_gradient is not PyTorchObjectDetector.loss_gradient:
            per_level = bare.loss_gradient(layout.array(x), [target])
            return layout.tensor(per_level, x) * layout.white**2, np.nan
        x = x.detach().requires_grad_()
        laid_out = x if layout.channels_first else x.permute(0, 2, 3, 1)
        loss = bare.compute_loss(laid_out * layout.white, [target])
        return torch.autograd.grad(loss, x)[0], loss.item()
