"""A shipped study, pointed at the user's frames."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import read_json
from armory_clamp._support.sampling import spread
from armory_clamp.classes import entries_for
from armory_clamp.datasets import FrameFolder
from armory_clamp.depth import Depth

STUDIES = Path(__file__).parents[1] / "scenarios"
_HOLD_OUT_EVERY = 4

Config = dict[str, Any]


def starter_config(
    study: str,
    folder: FrameFolder,
    fit_on: Sequence[Path],
    most_frames: int | None,
    model: Config,
    defenses: dict[str, Config],
) -> Config:
    """`defenses` face all of the study's attacks. Its own never fit on frames that are scored."""
    names = sorted(path.stem for path in STUDIES.glob("*.json"))
    if study not in names:
        raise InputError(f"--study: no study is named {study!r}; choose from {', '.join(names)}")
    config = read_json(STUDIES / f"{study}.json")
    plan = config["scenario"]["kwargs"]
    config["_description"] = f"{plan['title']}, on {folder.name}."
    config["model"] |= {"module": "armory_clamp.plugin"} | model
    if clashes := plan["defenses"].keys() & defenses:
        raise InputError(f"--defense: the study already has one named {min(clashes)!r}")
    plan["defenses"] |= {name: entry | {"kwargs": {}} for name, entry in defenses.items()}
    for attack in plan["attacks"].values() if isinstance(plan["attacks"], dict) else ():
        if isinstance(attack, dict) and "against" in attack:
            attack["against"] += defenses
    class_map = entries_for(folder.categories, folder.settings.class_map)
    settings = folder.settings.model_copy(update={"class_map": class_map})
    config["dataset"] = {
        "module": "armory_clamp.plugin",
        "name": "coco_folder",
        "batch_size": 1,
        "path": str(folder.path),
        "patch_size": min(100, min(folder[0].rgb.shape[:2]) // 3),
    } | settings.model_dump(mode="json", exclude_defaults=True)
    plan.pop("fit_split", None)
    if fit_on:
        for path in fit_on:
            if FrameFolder(path).path.resolve() == folder.path.resolve():
                raise InputError(f"--fit-on: {path} is the data being scored")
        plan["fit_on"] = list(map(str, fit_on))
    else:
        plan["fit_split"], config["dataset"]["hold_out_every"] = "train", _HOLD_OUT_EVERY
    if most_frames and most_frames < (count := len(_scorable(folder, config))):
        config["dataset"]["index"] = spread(count, most_frames)
    return config


def describe(folder: FrameFolder, config: Config) -> str:
    """What was found in the folder, and how the config uses it."""
    first, scenes = folder[0], set(map(folder.scene, range(len(folder))))
    height, width = first.rgb.shape[:2]
    counts = ", ".join(f"{count} {name}" for name, count in folder.class_counts().items())
    plan, model, scorable = config["scenario"]["kwargs"], config["model"], _scorable(folder, config)
    fitted_on = ", ".join(plan.get("fit_on", [f"{len(folder) - len(scorable)} frames held out"]))
    detector = [model["name"], *(v for v in model["model_kwargs"].values() if isinstance(v, str))]
    return (
        f"Frames:   {len(folder)} in {len(scenes)} scenes; the first is {width}x{height}\n"
        f"Objects:  {counts}\n"
        f"Depth:    {_distances(first.depth) if first.depth else 'none'}\n"
        f"Detector: {', '.join(detector)}\n"
        f"Defenses: {', '.join(plan['defenses'])}; ours are fitted on {fitted_on}\n"
        f"Scored:   {len(config['dataset'].get('index', scorable))} frames"
    )


def _distances(depth: Depth) -> str:
    """So that a wrong unit shows at a glance."""
    metres = depth.metres()
    if not (measured := metres[(metres > 0) & np.isfinite(metres)]).size:
        return f"{depth.encoding}; the first frame's is all holes"
    near, middle = np.quantile(measured, [0.01, 0.5])
    return f"{depth.encoding}; in the first frame from {near:.4g} m, and half within {middle:.4g} m"


def _scorable(folder: FrameFolder, config: Config) -> FrameFolder:
    every = config["dataset"].get("hold_out_every")
    return folder.divided(every)[0] if every else folder
