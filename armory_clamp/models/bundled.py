"""The compact detector as an ART estimator."""

from pathlib import Path
from typing import Any, Literal

from art.estimators.object_detection import PyTorchFasterRCNN

from armory_clamp._support.settings import Settings, parse
from armory_clamp.models.compact import compact_faster_rcnn
from armory_clamp.models.weights import BUNDLED, load_weights, stored_classes, stored_pictures

Loss = Literal["loss_classifier", "loss_box_reg", "loss_objectness", "loss_rpn_box_reg"]


class _DetectorSettings(Settings):
    streams: Literal["rgb", "rgb+depth"] = "rgb"
    attack_losses: tuple[Loss, ...] | None = None
    device_type: Literal["cpu", "gpu"] = "gpu"


def bundled_detector(weights: str | Path | None = None, **settings: Any) -> PyTorchFasterRCNN:
    """Takes NxHxWx3 or NxHxWx6 frames in 0-1, and finds pedestrians, vehicles and lights.

    weights: a file from `armory-clamp train`, in place of the bundled one.
    streams: "rgb" (the default) ignores depth; "rgb+depth" uses it.
    attack_losses, device_type: as for ART's `PyTorchFasterRCNN`.
    """
    chosen = parse(_DetectorSettings, settings, "detector")
    path = Path(weights or BUNDLED)
    model = compact_faster_rcnn(chosen.streams == "rgb+depth", stored_classes(path))
    load_weights(model, path)
    model.trained_on = stored_pictures(path)
    wrapper = chosen.model_dump(exclude={"streams"}, exclude_none=True)
    return PyTorchFasterRCNN(model, clip_values=(0.0, 1.0), channels_first=False, **wrapper)
