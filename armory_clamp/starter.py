"""A shipped study, pointed at the user's frames."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from armory_clamp.datasets import FrameFolder
from armory_clamp.errors import InputError
from armory_clamp.files import read_json

STUDIES = Path(__file__).with_name("scenarios")
_HOLD_OUT_EVERY = 4


def starter_config(
    study: str, folder: FrameFolder, fit_on: Sequence[Path], two_stream: bool
) -> dict[str, Any]:
    """The study with the bundled detector. Its defenses never fit on frames that are scored."""
    names = sorted(path.stem for path in STUDIES.glob("*.json"))
    if study not in names:
        raise InputError(f"--study: no study is named {study!r}; choose from {', '.join(names)}")
    folder.require_labels()
    if two_stream and folder[0].depth is None:
        raise InputError(f"--two-stream: {folder.path} has no depth/")
    config = read_json(STUDIES / f"{study}.json")
    plan = config["scenario"]["kwargs"]
    config["_description"] = f"{plan['title']}, on {folder.name} with the bundled detector."
    config["model"] |= {
        "module": "armory_clamp.plugin",
        "name": "compact_detector",
        "model_kwargs": {"streams": "rgb+depth" if two_stream else "rgb"},
        "weights_file": None,
    }
    config["dataset"] = {
        "module": "armory_clamp.plugin",
        "name": "coco_folder",
        "batch_size": 1,
        "path": str(folder.path),
        "patch_size": min(100, min(folder[0].rgb.shape[:2]) // 3),
    } | folder.settings.model_dump(mode="json", exclude_defaults=True)
    plan.pop("fit_split", None)
    if fit_on:
        for path in fit_on:
            if FrameFolder(path).path.resolve() == folder.path.resolve():
                raise InputError(f"--fit-on: {path} is the data being scored")
        plan["fit_on"] = list(map(str, fit_on))
    else:
        plan["fit_split"], config["dataset"]["hold_out_every"] = "train", _HOLD_OUT_EVERY
    return config


def describe(folder: FrameFolder, config: dict[str, Any]) -> str:
    """What was found in the folder, and how the config uses it."""
    first, scenes = folder[0], set(map(folder.scene, range(len(folder))))
    height, width = first.rgb.shape[:2]
    counts = ", ".join(f"{count} {name}" for name, count in folder.class_counts().items())
    if fit_on := config["scenario"]["kwargs"].get("fit_on"):
        fitting = f"on {', '.join(fit_on)}"
    else:
        scored, held_out = folder.divided(_HOLD_OUT_EVERY)
        fitting = f"on {len(held_out)} frames held out, which leaves {len(scored)} to score"
    return (
        f"Frames:   {len(folder)} in {len(scenes)} scenes; the first is {width}x{height}\n"
        f"Objects:  {counts}\n"
        f"Depth:    {first.depth.encoding if first.depth else 'none'}\n"
        f"Defenses: fitted {fitting}"
    )
