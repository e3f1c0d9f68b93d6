"""The command that trains the compact detector, the depth model or a defense's network."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from armory_clamp._support.errors import InputError
from armory_clamp.cli.options import (
    LABELLED,
    open_folders,
    progress_bar,
    with_data_options,
    with_options,
)
from armory_clamp.cli.train_defense import Trained, defense_options, trained_defense

if TYPE_CHECKING:
    from armory_clamp.datasets import FolderSettings, FrameFolder


@with_data_options
@partial(with_options, declared=defense_options, parameter="defending", gather=dict)
def train(
    output: Annotated[Path, typer.Option("--output", "-o", help="The weights file to write.")],
    data: Annotated[list[Path] | None, typer.Argument(help=LABELLED)] = None,
    steps: Annotated[int, typer.Option(min=1, help="Batches of crops.")] = 3200,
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
    defending: dict[str, Any],
    reading: FolderSettings,
) -> None:
    """Train the compact detector, or else the depth model (--depth) or a --defense."""
    from armory_clamp._support.memory import keep_freed_memory

    defense = defending["defense"]
    attacking = {f"--{name}": given for name, given in defending.items() if name != "defense"}
    for applies, when, options in (
        (depth, "with --depth", {"--meshes": meshes, "--backdrops": backdrops, "--harden": harden}),
        (
            not depth,
            "without --depth",
            {"--degrade": degrade, "--profile": profile, "--defense": defense},
        ),
        (
            not defense,
            "without --defense",
            {"--degrade": degrade, "--profile": profile, "--synthetic": synthetic},
        ),
        (defense in (Trained.mask, Trained.sac), "with --defense mask or sac", attacking),
    ):
        if not applies and (given := [option for option, value in options.items() if value]):
            raise InputError(f"{given[0]}: applies only {when}")
    if not (data or depth):
        raise InputError("give labelled DATA to train on")
    folders = open_folders(data, reading, to_fit=True) if data else []
    for folder in () if defense else folders:
        folder.require_labels()
    shares = share or [1.0] * len(folders)
    if len(shares) != len(folders) or (folders and not sum(shares) > 0):
        raise InputError(f"--share: give one for each of the {len(folders)} folders, not all zero")
    if output.suffix != ".safetensors" or output.is_dir():
        raise InputError(f"{output}: the output must be a .safetensors file")
    if start and start.resolve() == output.resolve():
        raise InputError(f"{output}: is also --start; choose another name")
    output.parent.mkdir(parents=True, exist_ok=True)
    keep_freed_memory()
    if defense:
        settings = {"steps": steps, "learning_rate": learning_rate, "seed": seed}
        losses = trained_defense(defending, folders, shares, output, start=start, **settings)
        with progress_bar() as progress:
            *_, loss = progress.track(losses, steps, description="Training")
        typer.echo(f"{output}: trained for {steps} steps; the last loss was {loss:.3g}")
        return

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
    folders: list[FrameFolder],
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
    folders: list[FrameFolder],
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
