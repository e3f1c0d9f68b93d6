"""Any detector as an ART estimator."""

from typing import Any

import torch
from art.estimators.object_detection import PyTorchObjectDetector
from torch import Tensor, nn

from armory_clamp.frame import Objects
from armory_clamp.models.detector import Detector
from armory_clamp.models.losses import detector_loss


class DetectorModule(nn.Module):
    """`detector`, called as torchvision's models are: for detections or, with targets, a loss."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector  # no submodule, so ART's switches between modes do not reach it

    def forward(self, images: Tensor, targets: list[dict[str, Tensor]] | None = None) -> Any:
        frames = [self.detector.input_of(image[None]) for image in images.to(self.detector.device)]
        if targets is None:
            found = (self.detector.detect(x).as_dict() for x in frames)
            return [{key: torch.from_numpy(value) for key, value in each.items()} for each in found]
        truths = (Objects.of(each["boxes"].tolist(), each["labels"].tolist()) for each in targets)
        losses = [detector_loss(self.detector, *pair) for pair in zip(frames, truths, strict=True)]
        return {"loss": torch.stack(losses).mean()}


def as_estimator(
    detector: Detector, channels_first: bool = False, white: float = 1.0
) -> PyTorchObjectDetector:
    """An ART estimator with `predict`, `loss_gradient` and `compute_loss`, for any ART attack.

    It takes NxHxWx3 or NxHxWx6 frames in 0-1, unless `channels_first` or `white` say otherwise.
    """
    return PyTorchObjectDetector(
        DetectorModule(detector),
        clip_values=(0.0, white),
        channels_first=channels_first,
        attack_losses=("loss",),
        device_type="gpu" if detector.device.type == "cuda" else "cpu",
    )
