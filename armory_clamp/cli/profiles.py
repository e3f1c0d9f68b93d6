"""The commands that fit a profile and apply it."""

import logging
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from armory_clamp.cli.options import ANY_DATA, open_folders, progress_bar, with_data_options

if TYPE_CHECKING:
    from armory_clamp.datasets import FolderSettings


class Preset(StrEnum):
    default = "default"
    strict = "strict"
    paper = "paper"


@with_data_options
def calibrate(
    data: Annotated[list[Path], typer.Argument(help=ANY_DATA)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The profile to write.")],
    preset: Annotated[Preset, typer.Option(help="The constraints to fit.")] = Preset.default,
    false_alarms: Annotated[
        float, typer.Option(help="The share of clean pixels that `texture` may flag.")
    ] = 0.001,
    object_alarms: Annotated[
        float, typer.Option(help="The share of objects that `surface` and `boxes` may wrong.")
    ] = 0.02,
    *,
    reading: "FolderSettings",
) -> None:
    """Fit a profile to clean frames."""
    from armory_clamp._support.settings import parse
    from armory_clamp.constraints.calibration.calibrate import calibrate
    from armory_clamp.constraints.calibration.fitting import Budget
    from armory_clamp.constraints.calibration.suitability import profile_warnings
    from armory_clamp.constraints.profile import refuse_to_replace_other_file

    refuse_to_replace_other_file(output)
    budget = parse(Budget, {"pixels": false_alarms, "objects": object_alarms}, "alarms")
    folders = open_folders(data, reading, to_fit=True)
    with progress_bar() as progress:
        task = progress.add_task("Fitting", total=sum(map(len, folders)))
        profile = calibrate(folders, preset.value, budget, on_frame=lambda: progress.advance(task))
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
    reading: "FolderSettings",
) -> None:
    """Write a defended copy of every frame, as OUTPUT/<name>.png."""
    from armory_clamp._support.sampling import spread
    from armory_clamp.cli.export import write_defended
    from armory_clamp.constraints.calibration.suitability import SAMPLE, suitability_warnings
    from armory_clamp.constraints.profile import Profile

    (folder,) = open_folders([data], reading)
    loaded = Profile.load(profile)
    with progress_bar() as progress:
        shares = write_defended(folder, loaded.constraints, output, masks=masks)
        changed = sum(progress.track(shares, len(folder), description="Defending")) / len(folder)
    for warning in suitability_warnings(loaded, [folder[i] for i in spread(len(folder), SAMPLE)]):
        logging.warning("%s", warning)
    typer.echo(f"{output}: {len(folder)} frames, {changed:.3%} of pixels changed")
