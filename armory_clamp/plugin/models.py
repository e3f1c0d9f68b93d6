"""Model functions, as Armory calls them."""

from typing import Any

from art.estimators.object_detection import PyTorchFasterRCNN

from armory_clamp.models.bundled import bundled_detector


def compact_detector(
    model_kwargs: dict[str, Any], wrapper_kwargs: dict[str, Any], weights_path: str | None = None
) -> PyTorchFasterRCNN:
    """The bundled detector. `bundled_detector` lists the settings."""
    return bundled_detector(weights_path, **model_kwargs | wrapper_kwargs)
