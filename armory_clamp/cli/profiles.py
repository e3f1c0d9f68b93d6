"""The commands that fit a profile and apply it."""

import logging
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from armory_clamp._support.errors import InputError
from armory_clamp.cli.options import (
    ANY_DATA,
    named_detector,
    open_folders,
    progress_bar,
    with_data_options,
)

if TYPE_CHECKING:
    from armory_clamp.datasets import FolderSettings


class Preset(StrEnum):
    default = "default"
    surface = "surface"
    strict = "strict"
    paper = "paper"


@with_data_options
def calibrate(
    data: Annotated[list[Path], typer.Argument(help=ANY_DATA)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The profile to write.")],
    preset: Annotated[Preset, typer.Option(help="The constraints to fit.")] = Preset.default,
    false_alarms: Annotated[
        float,
        typer.Option(help="The share of clean pixels that `texture` may flag; it scales `mask`'s."),
    ] = 0.001,
    object_alarms: Annotated[
        float, typer.Option(help="The share of objects that a constraint may erase or drop.")
    ] = 0.02,
    clean_cost: Annotated[
        float, typer.Option(help="The AP, in 0-1, that the default may cost --detector.")
    ] = 0.02,
    detector: Annotated[
        str | None,
        typer.Option(help="The detector to defend, as for `audit`. Without, the labels stand in."),
    ] = None,
    weights: Annotated[Path | None, typer.Option(help="The detector's weights file.")] = None,
    classes: Annotated[
        str | None, typer.Option(help="The detector's classes by label, as for `audit`.")
    ] = None,
    depth_model: Annotated[
        Path | None, typer.Option(help="Weights from `train --depth`. Default: the bundled ones.")
    ] = None,
    mask_model: Annotated[
        Path | None, typer.Option(help="From `train --defense mask`. Default: the bundled weights.")
    ] = None,
    *,
    reading: FolderSettings,
) -> None:
    """Fit a profile to clean frames."""
    from armory_clamp._support.settings import parse
    from armory_clamp.constraints.calibration.calibrate import calibrate
    from armory_clamp.constraints.calibration.fitting import Budget
    from armory_clamp.constraints.calibration.suitability import profile_warnings
    from armory_clamp.constraints.profile import refuse_to_replace_other_file

    refuse_to_replace_other_file(output)
    shares = {"pixels": false_alarms, "objects": object_alarms, "accuracy": clean_cost}
    budget = parse(Budget, shares, "alarms")
    if preset != Preset.default and (detector or depth_model or mask_model):
        raise InputError(
            "--detector, --depth-model and --mask-model apply only to the preset 'default'"
        )
    if (weights or classes) and not detector:
        raise InputError("--weights and --classes describe a --detector")
    folders = open_folders(data, reading, to_fit=True)
    fusing: dict[str, Any] = {"depth_weights": depth_model, "mask_weights": mask_model}
    if detector:
        fusing["detector"] = named_detector(detector, weights, classes, reading.class_map)
    with progress_bar() as progress:
        task = progress.add_task("Fitting", total=sum(map(len, folders)))
        profile = calibrate(
            folders, preset.value, budget, on_frame=lambda: progress.advance(task), **fusing
        )
    profile.save(output)
    for warning in profile_warnings(profile):
        logging.warning("%s", warning)
    typer.echo(f"{output}: {profile.summary()}")


@with_data_options
def apply(
    data: Annotated[Path, typer.Argument(help=ANY_DATA)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")],
    profile: Annotated[Path, typer.Option(help="A profile from `calibrate`.")],
    masks: Annotated[
        bool, typer.Option("--masks", help="Also draw each constraint's mask, in OUTPUT/masks/.")
    ] = False,
    *,
    reading: FolderSettings,
) -> None:
    """Write a defended copy of every frame, as OUTPUT/<name>.png."""
    from armory_clamp._support.sampling import spread
    from armory_clamp.cli.export import write_defended
    from armory_clamp.constraints.calibration.suitability import SAMPLE, suitability_warnings
    from armory_clamp.constraints.profile import Profile

    (folder,) = open_folders([data], reading)
    loaded = Profile.load(profile)
    if loaded.fusion:
        logging.warning(
            "`fusion` works on boxes, so these pictures get only the pixel constraints."
        )
    loaded = loaded.falling_back()
    with progress_bar() as progress:
        shares = write_defended(folder, loaded.constraints, output, masks=masks)
        changed = sum(progress.track(shares, len(folder), description="Defending")) / len(folder)
    for warning in suitability_warnings(loaded, [folder[i] for i in spread(len(folder), SAMPLE)]):
        logging.warning("%s", warning)
    typer.echo(f"{output}: {len(folder)} frames, {changed:.3%} of pixels changed")
