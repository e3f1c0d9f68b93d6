"""From a detector or a defense as it is named on the command line, to its entry in a config."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from armory_clamp._support.errors import InputError
from armory_clamp._support.imports import find
from armory_clamp.classes import ClassMap, entries_for


def model_section(
    detector: str | None, weights: Path | None, classes: list[str], class_map: ClassMap, depth: bool
) -> dict[str, Any]:
    if weights and not weights.expanduser().is_file():
        raise InputError(f"--weights: {weights}: no such file")
    coco = classes == ["coco"]
    labels = {"classes": "coco" if coco else classes, "class_map": entries_for(classes, class_map)}
    kwargs: dict[str, Any]
    if detector is None:
        _refuse("the bundled detector", {"--classes": classes})
        name, kwargs = "compact_detector", {"streams": "rgb+depth" if depth else "rgb"}
    elif Path(detector).is_file():
        raise InputError(
            f"--detector: {detector} is a file; name an architecture or MODULE.FUNCTION here, "
            "and any weights with --weights"
        )
    elif _is_hugging_faces(detector):
        _refuse(detector, {"--classes": classes, "--weights": weights, "--two-stream": depth})
        name, kwargs = "huggingface_detector", {"model": detector}
        if class_map:
            from armory_clamp.models.huggingface import hub_classes

            kwargs["class_map"] = entries_for(hub_classes(detector), class_map)
    elif not classes:
        raise InputError(f"--classes: name those of {detector} by label, as background,car,person")
    elif detector.isidentifier():
        _refuse(detector, {"--two-stream": depth})
        if not weights:
            raise InputError(f"--weights: torchvision's {detector} needs a file")
        if coco and class_map:
            from armory_clamp.models.torchvision_zoo import COCO_CLASSES

            labels["class_map"] = entries_for(COCO_CLASSES, class_map)
        name, kwargs = "torchvision_detector", {"architecture": detector} | labels
    elif coco:
        raise InputError(f"--classes: COCO is numbered in several ways; list those of {detector}")
    else:
        builder = _component(detector, "--detector")
        name, kwargs = "art_detector", builder | labels | {"depth": depth}
    return {"name": name, "model_kwargs": kwargs, "weights_file": weights and str(weights)}


def defense_entries(defenses: Sequence[str]) -> dict[str, dict[str, Any]]:
    """By their classes' names."""
    entries = [_component(defense, "--defense") for defense in defenses]
    named = {entry["name"]: entry for entry in entries}
    return named if len(named) == len(entries) else dict(zip(defenses, entries, strict=True))


def _is_hugging_faces(detector: str) -> bool:
    return Path(detector).is_dir() or ("/" in detector and ":" not in detector)


def _component(text: str, option: str) -> dict[str, Any]:
    """`module.name`, or as people also type it, `module:name` or `folder/module.py:name`."""
    dotted = re.sub(r"(\.py)?:|/", ".", text.removeprefix("./"))
    module, _, name = dotted.rpartition(".")
    if not module or name == "py" or not all(map(str.isidentifier, dotted.split("."))):
        raise InputError(
            f"{option}: expected MODULE.NAME, with the module installed or below this folder, "
            f"not {text!r}"
        )
    find(module, name, option)
    return {"module": module, "name": name}


def _refuse(detector: str, options: dict[str, object]) -> None:
    for option, given in options.items():
        if given:
            raise InputError(f"{option}: does not apply to {detector}")
