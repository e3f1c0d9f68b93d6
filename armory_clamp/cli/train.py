"""The command that trains the compact detector, or the depth model."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from armory_clamp._support.errors import InputError
from armory_clamp.cli.options import LABELLED, open_folders, progress_bar, with_data_options

if TYPE_CHECKING:
    from armory_clamp.datasets import FolderSettings, FrameFolder


@with_data_options
def train(
    output: Annotated[Path, typer.Option("--output", "-o", help="The weights file to write.")],
    data: Annotated[list[Path] | None, typer.Argument(help=LABELLED)] = None,
    steps: Annotated[int, typer.Option(min=1, help="Batches of about six crops.")] = 3200,
    depth: Annotated[
        bool, typer.Option("--depth", help="Train the depth model. DATA is then optional.")
    ] = False,
    meshes: Annotated[
        Path | None, typer.Option(help="With --depth: PLY files to render, in a folder by kind.")
    ] = None,
    backdrops: Annotated[
        Path | None, typer.Option(help="With --depth: depth maps with masks, to render into.")
    ] = None,
    harden: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="With --depth: share of attacked batches. Default: 0.3."),
    ] = None,
    share: Annotated[
        list[float] | None,
        typer.Option(
            min=0,
            metavar="NUMBER",
            help="Each folder's share of the real crops, in order. Default: equal.",
        ),
    ] = None,
    synthetic: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=1,
            help="Share of synthetic crops, for CARLA's classes. Default: 0.1; with --depth, 0.5.",
        ),
    ] = None,
    start: Annotated[
        Path | None,
        typer.Option(help="Weights to go on from. With --depth and DATA: the bundled ones."),
    ] = None,
    degrade: Annotated[float, typer.Option(min=0, max=1, help="Share of crops to degrade.")] = 0,
    profile: Annotated[
        Path | None, typer.Option(help="Train on frames that this profile has clamped.")
    ] = None,
    learning_rate: Annotated[float, typer.Option(min=0, help="At its peak.")] = 1e-3,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    *,
    reading: "FolderSettings",
) -> None:
    """Train the compact detector, or with --depth the depth model, on the data's classes."""
    of_depth = {"--meshes": meshes, "--backdrops": backdrops, "--harden": harden}
    for option, given in (
        {"--degrade": degrade, "--profile": profile} if depth else of_depth
    ).items():
        if given:
            raise InputError(f"{option}: applies only {'without' if depth else 'with'} --depth")
    if not (data or depth):
        raise InputError("give labelled DATA to train on")
    folders = open_folders(data, reading, to_fit=True) if data else []
    for folder in folders:
        folder.require_labels()
    shares = share or [1.0] * len(folders)
    if len(shares) != len(folders) or (folders and not sum(shares) > 0):
        raise InputError(f"--share: give one for each of the {len(folders)} folders, not all zero")
    if output.suffix != ".safetensors" or output.is_dir():
        raise InputError(f"{output}: the output must be a .safetensors file")
    if start and start.resolve() == output.resolve():
        raise InputError(f"{output}: is also --start; choose another name")
    output.parent.mkdir(parents=True, exist_ok=True)

    from armory_clamp.classes import CARLA, is_carla, pooled_classes
    from armory_clamp.constraints.statistics import picture_id
    from armory_clamp.models import weights

    kind = weights.DEPTH if depth else weights.COMPACT
    start = start or (weights.BUNDLED_DEPTH if depth and folders else None)
    classes = pooled_classes([folder.classes for folder in folders]) if folders else dict(CARLA)
    if start and not depth:
        classes = weights.stored_classes(start)
    if synthetic is None:
        synthetic = 0.5 if depth else 0.1
    if not (folders and is_carla(classes)):  # the streets show only CARLA's
        synthetic = 0 if folders else 1
    shares = [*(part / sum(shares) * (1 - synthetic) for part in shares), synthetic]
    with progress_bar() as progress:
        task = progress.add_task("Training", total=steps)
        schedule = {
            "steps": steps,
            "learning_rate": learning_rate,
            "start": start,
            "seed": seed,
            "on_step": lambda loss: progress.update(
                task, advance=1, description=f"Loss {loss:.2f}"
            ),
        }
        if depth:
            rendered = {"meshes": meshes, "backdrops": backdrops}
            schedule["harden"] = 0.3 if harden is None else harden
            model = _depth_model(folders, shares, classes, rendered, schedule)
        else:
            model = _compact_detector(
                folders, shares, classes, profile, schedule | {"degrade": degrade}
            )
    notes = {"steps": str(steps), "seed": str(seed)}
    if not depth:  # so that `calibrate` does not judge it by these
        seen = [picture_id(f.rgb(at)) for f in folders if f[0].depth for at in range(len(f))]
        notes["pictures"] = " ".join([weights.stored_pictures(start) if start else "", *seen])
    weights.save_weights(model, classes, output, notes, kind)
    typer.echo(f"{output}: trained for {steps} steps on {', '.join(classes.values())}")


def _compact_detector(
    folders: list["FrameFolder"],
    shares: list[float],
    classes: dict[int, str],
    profile: Path | None,
    schedule: dict[str, Any],
) -> Any:
    from armory_clamp.constraints.pipeline import clamp
    from armory_clamp.constraints.profile import Profile
    from armory_clamp.datasets.synthetic import StreetSettings, SyntheticStreets
    from armory_clamp.models.training import train

    constraints = Profile.load(profile).falling_back().constraints if profile else ()
    streets = SyntheticStreets(StreetSettings(size=200, seed=schedule["seed"]), "train")
    return train(
        [*folders, streets],
        shares,
        classes,
        prepare=lambda frame: replace(frame, rgb=clamp(constraints, frame.rgb, frame.depth)[0]),
        **schedule,
    )


def _depth_model(
    folders: list["FrameFolder"],
    shares: list[float],
    classes: dict[int, str],
    rendered: dict[str, Any],
    schedule: dict[str, Any],
) -> Any:
    from armory_clamp.datasets.base import Relabelled
    from armory_clamp.datasets.rendered.crops import Crops, RecordedCrops, RenderedCrops
    from armory_clamp.models.depth.training import train

    if not shares[-1] and any(rendered.values()):
        raise InputError("--meshes and --backdrops need CARLA's classes, and --synthetic over 0")
    sources: list[Crops] = [RecordedCrops(Relabelled(folder, classes)) for folder in folders]
    if shares[-1]:
        sources.append(RenderedCrops.make(schedule["seed"], **rendered))
    return train(sources, shares[: len(sources)], classes, **schedule)
