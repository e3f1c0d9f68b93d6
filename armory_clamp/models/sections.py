"""From a detector as people name it, to its section of a config. This does not import torch."""

import re
from pathlib import Path
from typing import Any

from armory_clamp._support.errors import InputError
from armory_clamp._support.imports import find
from armory_clamp.classes import ClassMap, entries_for
from armory_clamp.models.names_file import read_names

# By a file's suffix: the detector's name in a config, and its setting for an architecture's file.
_FILES = {
    ".safetensors": ("compact_detector", None),
    ".weights": ("darknet_detector", None),
    ".cfg": ("darknet_detector", "cfg"),
    ".pt": ("ultralytics_detector", None),
    ".yaml": ("ultralytics_detector", "model"),
}


def named_detector(
    text: str, weights: Path | None, option: str
) -> tuple[str, dict[str, Any], Path | None]:
    """What a name, file or dotted path stands for: a config's name, settings and weights file.

    `option` is what an error calls the text.
    """
    path = Path(text).expanduser()
    if text in ("compact", "depth"):
        return f"{text}_detector", {}, weights
    if path.suffix in _FILES and not path.is_dir():
        name, setting = _FILES[path.suffix]
        if setting:
            return name, {setting: text}, weights
        if weights:
            raise InputError(f"{option}: {text} holds the weights, so give no others")
        return name, {}, path
    if path.is_file():
        raise InputError(
            f"{option}: {text} is a file, but not one of {', '.join(_FILES)}; name an "
            "architecture or MODULE.FUNCTION here, and give any weights separately"
        )
    if path.is_dir() or ("/" in text and ":" not in text):
        return "huggingface_detector", {"model": str(path) if "~" in text else text}, weights
    if text.isidentifier():
        return "torchvision_detector", {"architecture": text}, weights
    return "custom_detector", _module_and_name(text, option), weights


def model_section(
    detector: str | None, weights: Path | None, names: str | None, class_map: ClassMap, depth: bool
) -> dict[str, Any]:
    """The `name`, `model_kwargs` and `weights_file` for the command line's options.

    `class_map` is for the data too, so only its entries about the detector's classes are kept.
    """
    if weights and not weights.expanduser().is_file():
        raise InputError(f"--weights: {weights}: no such file")
    classes = [name.strip() for name in names.split(",")] if names else []
    if len(classes) == 1 and Path(classes[0]).suffix in (".names", ".txt"):
        classes = read_names(Path(classes[0]).expanduser())
    name, kwargs, weights = named_detector(detector or "compact", weights, "--detector")
    given = {"--classes": classes, "--weights": weights, "--two-stream": depth}
    _check_options(name, detector or "the bundled detector", given)
    if weights and not weights.expanduser().is_file():
        raise InputError(f"--detector: {weights}: no such file")
    if name == "custom_detector":
        find(kwargs["module"], kwargs["name"], "--detector")
    if name == "compact_detector":
        kwargs["streams"] = "rgb+depth" if depth else "rgb"
    if classes:
        kwargs["classes"] = "coco" if classes == ["coco"] else classes
    if (classes or class_map) and name != "compact_detector":
        known = _class_names(name, kwargs, weights) if class_map else []
        kwargs["class_map"] = entries_for(known, class_map)
    if name == "custom_detector" and (classes or depth):
        kwargs["depth"] = depth
    if name == "custom_detector" and classes:
        name = "art_detector"
    return {"name": name, "model_kwargs": kwargs, "weights_file": weights and str(weights)}


def dotted_path(text: str, option: str) -> dict[str, Any]:
    """The `module` and `name` in `module.name`, `module:name` or `folder/module.py:name`.

    The module is imported, to see that it has the name. `option` is what an error calls the text.
    """
    path = _module_and_name(text, option)
    find(path["module"], path["name"], option)
    return path


def _module_and_name(text: str, option: str) -> dict[str, Any]:
    dotted = re.sub(r"(\.py)?:|/", ".", text.removeprefix("./"))
    module, _, name = dotted.rpartition(".")
    if not module or name == "py" or not all(map(str.isidentifier, dotted.split("."))):
        raise InputError(
            f"{option}: expected MODULE.NAME, with the module installed or below this folder, "
            f"not {text!r}"
        )
    return {"module": module, "name": name}


def _check_options(name: str, detector: str, given: dict[str, Any]) -> None:
    refused = {
        "compact_detector": ["--classes"],
        "depth_detector": ["--classes", "--two-stream"],
        "huggingface_detector": list(given),
        "custom_detector": [],
    }
    for option in refused.get(name, ["--two-stream"]):
        if given[option]:
            raise InputError(f"{option}: does not apply to {detector}")
    if name == "torchvision_detector" and not given["--classes"]:
        raise InputError(f"--classes: name those of {detector} by label, as background,car,person")
    if name == "torchvision_detector" and not given["--weights"]:
        raise InputError(f"--weights: torchvision's {detector} needs a file")
    if name == "custom_detector" and given["--classes"] == ["coco"]:
        raise InputError(f"--classes: COCO is numbered in several ways; list those of {detector}")


def _class_names(name: str, kwargs: dict[str, Any], weights: Path | None) -> list[str]:
    """Found with as little loading as the detector allows."""
    if isinstance(kwargs.get("classes"), list):
        return kwargs["classes"]
    if name == "huggingface_detector":
        from armory_clamp.models.families.huggingface import hub_classes

        return hub_classes(kwargs["model"])
    if "classes" in kwargs:
        from armory_clamp.models.families.heads import COCO_80

        return COCO_80
    from armory_clamp.models.loading import DETECTORS

    return list(DETECTORS[name](weights, **kwargs, device_type="cpu").classes.values())
