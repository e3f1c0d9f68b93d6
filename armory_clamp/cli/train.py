"""The command that trains the compact detector."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from armory_clamp._support.errors import InputError
from armory_clamp.cli.options import LABELLED, open_folders, progress_bar, with_data_options

if TYPE_CHECKING:
    from armory_clamp.datasets import FolderSettings


@with_data_options
def train(
    data: Annotated[list[Path], typer.Argument(help=LABELLED)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The weights file to write.")],
    steps: Annotated[int, typer.Option(min=1, help="Batches of about six crops.")] = 3200,
    share: Annotated[
        list[float] | None,
        typer.Option(
            min=0,
            metavar="NUMBER",
            help="Each folder's share of the real crops, in order. Default: equal.",
        ),
    ] = None,
    synthetic: Annotated[
        float, typer.Option(min=0, max=1, help="Share of synthetic crops, for CARLA's classes.")
    ] = 0.1,
    start: Annotated[
        Path | None, typer.Option(help="Weights to go on from, not ImageNet's.")
    ] = None,
    degrade: Annotated[float, typer.Option(min=0, max=1, help="Share of crops to degrade.")] = 0,
    profile: Annotated[
        Path | None, typer.Option(help="Train on frames that this profile has clamped.")
    ] = None,
    learning_rate: Annotated[float, typer.Option(min=0, help="AdamW's, at its peak.")] = 1e-3,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    *,
    reading: "FolderSettings",
) -> None:
    """Train the compact detector from ImageNet weights, on the data's classes."""
    from armory_clamp.datasets.synthetic import StreetSettings, SyntheticStreets

    folders = open_folders(data, reading, to_fit=True)
    for folder in folders:
        folder.require_labels()
    shares = share or [1.0] * len(folders)
    if len(shares) != len(folders) or not sum(shares) > 0:
        raise InputError(f"--share: give one for each of the {len(folders)} folders, not all zero")
    if output.suffix != ".safetensors" or output.is_dir():
        raise InputError(f"{output}: the output must be a .safetensors file")
    if start and start.resolve() == output.resolve():
        raise InputError(f"{output}: is also --start; choose another name")
    output.parent.mkdir(parents=True, exist_ok=True)

    from armory_clamp.classes import is_carla, pooled_classes
    from armory_clamp.constraints.pipeline import clamp
    from armory_clamp.constraints.profile import Profile
    from armory_clamp.models import training
    from armory_clamp.models.weights import save_weights, stored_classes

    classes = stored_classes(start) if start else pooled_classes([f.classes for f in folders])
    synthetic = synthetic if is_carla(classes) else 0  # the streets show only CARLA's
    constraints = Profile.load(profile).constraints if profile else ()
    streets = SyntheticStreets(StreetSettings(size=200, seed=seed), "train")
    with progress_bar() as progress:
        task = progress.add_task("Training", total=steps)
        model = training.train(
            [*folders, streets],
            [*(part / sum(shares) * (1 - synthetic) for part in shares), synthetic],
            classes,
            steps=steps,
            learning_rate=learning_rate,
            start=start,
            degrade=degrade,
            prepare=lambda f: replace(f, rgb=clamp(constraints, f.rgb, f.depth)[0]),
            seed=seed,
            on_step=lambda loss: progress.update(task, advance=1, description=f"Loss {loss:.2f}"),
        )
    save_weights(model, output, {"steps": str(steps), "seed": str(seed)})
    typer.echo(f"{output}: trained for {steps} steps on {', '.join(classes.values())}")
