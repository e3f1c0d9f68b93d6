"""From a name, file or object to a Detector."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import Field
from torch import nn

from armory_clamp._support.components import Component
from armory_clamp._support.devices import DeviceType, chosen_device, private_copy
from armory_clamp._support.errors import InputError
from armory_clamp._support.settings import Settings, parse
from armory_clamp.classes import ClassMap
from armory_clamp.models.bundled import bundled_detector
from armory_clamp.models.depth.detector import DepthDetector
from armory_clamp.models.detector import Detector
from armory_clamp.models.families import torchvision_models
from armory_clamp.models.families.art import adapt_estimator, is_estimator
from armory_clamp.models.families.custom import adapt_custom
from armory_clamp.models.families.darknet import load_darknet
from armory_clamp.models.families.heads import Names
from armory_clamp.models.families.huggingface import (
    adapt_huggingface,
    is_huggingface,
    load_huggingface,
)
from armory_clamp.models.families.torchvision_zoo import load_torchvision
from armory_clamp.models.families.ultralytics import (
    adapt_ultralytics,
    is_ultralytics,
    load_ultralytics,
)
from armory_clamp.models.names_file import read_names
from armory_clamp.models.relabelled import with_class_map
from armory_clamp.models.sections import named_detector


def load_detector(
    source: Any = "compact",
    *,
    weights: str | Path | None = None,
    classes: Names | Path | None = None,
    class_map: ClassMap | None = None,
    **settings: Any,
) -> Detector:
    """A Detector with its own frozen copy of a model.

    source: one of these.
        A name: "compact", "depth", a torchvision architecture, or a Hugging Face model or folder.
        A file: Ultralytics' `.pt` (a pickle, which runs code) or `.yaml`; Darknet's `.cfg` or
            `.weights`; a `.safetensors` from `armory-clamp train`.
        An object: a model of those libraries, an ART estimator or a Detector.
        The dotted path of such an object, or of a function or class that returns one.
    weights: a file, for a source that has none.
    classes: names by label, as a list, a mapping, a file with one to a line, or "coco".
    class_map: a new name for some classes, or None to drop one.
    settings: `device_type` ("cpu", or "gpu" for the GPU if there is one), and the family's own.

    >>> load_detector("compact").classes
    {1: 'pedestrian', 2: 'vehicle', 3: 'traffic_light'}
    """
    settings |= {"classes": classes, "class_map": class_map or {}}
    if isinstance(source, str | Path):
        name, own, path = named_detector(str(source), _path(weights), "detector")
        return DETECTORS[name](path, **own | settings)
    if weights:
        raise InputError(f"weights: a {type(source).__name__} has its own; load them into it first")
    return _from_object(source, **settings)


class _Shared(Settings):
    """What every detector takes."""

    classes: list[str] | dict[int, str] | str | Path | None = None
    class_map: ClassMap = Field(default={})
    device_type: DeviceType | None = None
    on_estimator: Callable[[Any], None] | None = None  # takes over an ART estimator's defenses

    @classmethod
    def taken_from(cls, settings: dict[str, Any]) -> _Shared:
        own = {key: settings.pop(key) for key in cls.model_fields if key in settings}
        return parse(cls, own, "detector")

    def names(self) -> Names | None:
        if isinstance(self.classes, Path):
            return read_names(self.classes.expanduser())
        if not isinstance(self.classes, str) or self.classes == "coco":
            return self.classes or None
        if not Path(self.classes).expanduser().is_file():
            raise InputError(f'classes: {self.classes!r} is no file; give one, a list or "coco"')
        return read_names(Path(self.classes).expanduser())

    def finish(self, detector: Detector, stays: bool = False) -> Detector:
        """On its device, and under its new class names. One that `stays` moves only if told to."""
        if self.device_type or not stays:
            device = chosen_device(self.device_type or "gpu")
            detector = detector if detector.device == device else private_copy(detector, device)
        return with_class_map(detector, self.class_map)


class _TorchvisionSettings(Settings):
    attack_losses: list[str] | None = None
    depth: bool | None = None


class _EstimatorSettings(Settings):
    depth: bool | None = None
    predict_kwargs: dict[str, Any] | None = None


def _from_object(source: Any, **settings: Any) -> Detector:
    shared = _Shared.taken_from(settings)
    names = shared.names()
    if is_estimator(source):  # ART has chosen its device
        own = dict(parse(_EstimatorSettings, settings, "detector"))
        if shared.on_estimator:
            shared.on_estimator(source)
        detector = adapt_estimator(source, names, **own, keep_defenses=not shared.on_estimator)
        return shared.finish(detector, stays=True)
    if isinstance(source, torchvision_models.MODELS):
        own = dict(parse(_TorchvisionSettings, settings, "detector"))
        return shared.finish(torchvision_models.adapt_torchvision(source, names, **own))
    # The command line always says whether there is depth, though only the kinds above ask.
    if settings.pop("depth", False) and not getattr(source, "reads_depth", False):
        raise InputError(f"depth: this {type(source).__name__} reads only RGB")
    if isinstance(source, Detector):
        parse(Settings, settings, "detector", _Shared.model_fields)
        if not type(source).__module__.startswith("armory_clamp."):
            return shared.finish(adapt_custom(source, names))
        if names:
            raise InputError("classes: this detector has them; rename them with `class_map`")
        return shared.finish(source, stays=True)
    for belongs, adapt in _LIBRARIES:
        if belongs(source):
            return shared.finish(adapt(source, names, **settings))
    advice = "wrap it in a subclass of Detector" if isinstance(source, nn.Module) else _SOURCES
    raise InputError(f"detector: cannot use a {type(source).__name__}; {advice}")


def _from_files(
    load: Callable[..., Detector], weights: str | Path | None = None, /, **settings: Any
) -> Detector:
    shared = _Shared.taken_from(settings)
    return shared.finish(load(_path(weights), shared.names(), **settings))


def _from_dotted_path(weights: str | Path | None = None, /, **settings: Any) -> Detector:
    """module, name: of an object, or of a function or class that is called with `kwargs`."""
    path = {key: settings.pop(key) for key in Component.model_fields if key in settings}
    component = parse(Component, path, "detector")
    found = component.find("detector")
    if callable(found) and not isinstance(found, Detector | nn.Module):
        more = {"weights_path": str(weights)} if weights else {}
        found = component.build("detector", **more)
    elif weights or component.args or component.kwargs:
        raise InputError(
            f"detector: {component.name} is an object, so takes no weights or arguments"
        )
    return _from_object(found, **settings)


def _load_compact(weights: Path | None, classes: Names | None, **settings: Any) -> Detector:
    if classes:
        raise InputError("classes: the compact detector's come with its weights")
    return adapt_estimator(bundled_detector(weights, **settings, device_type="cpu"))


def _load_depth(weights: Path | None, classes: Names | None, **settings: Any) -> Detector:
    if classes:
        raise InputError("classes: the depth model's come with its weights")
    parse(Settings, settings, "detector", _Shared.model_fields)
    return DepthDetector.load(weights)


def _path(file: str | Path | None) -> Path | None:
    return Path(file).expanduser() if file else None


_SOURCES = "give a name, a file, a detection model, an ART estimator or a Detector"
_LIBRARIES = ((is_huggingface, adapt_huggingface), (is_ultralytics, adapt_ultralytics))

DETECTORS: dict[str, Callable[..., Detector]] = {
    "compact_detector": partial(_from_files, _load_compact),
    "depth_detector": partial(_from_files, _load_depth),
    "torchvision_detector": partial(_from_files, load_torchvision),
    "huggingface_detector": partial(_from_files, load_huggingface),
    "ultralytics_detector": partial(_from_files, load_ultralytics),
    "darknet_detector": partial(_from_files, load_darknet),
    "art_detector": _from_dotted_path,
    "custom_detector": _from_dotted_path,
}
"""By their names in a config. Each is called with a weights file or None, and its settings."""
