"""`train --defense`: the networks of our mask and of the published baselines."""

from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from armory_clamp._support.errors import InputError
from armory_clamp.cli.options import named_detector

if TYPE_CHECKING:
    from armory_clamp.datasets import FrameFolder

Trained = StrEnum("Trained", "mask sac nutnet")


def defense_options(
    defense: Annotated[
        Trained | None, typer.Option(help="Train a defense's network, on clean DATA.")
    ] = None,
    detector: Annotated[
        list[str] | None,
        typer.Option(help="For `mask` and `sac`: the one to attack, or one for each folder."),
    ] = None,
    rounds: Annotated[
        int | None, typer.Option(min=1, help="For those: rounds of attacks. Default: 8.")
    ] = None,
    attacks: Annotated[
        int | None, typer.Option(min=0, help="For those: attacks in each round. Default: 30.")
    ] = None,
    population: Annotated[
        int | None,
        typer.Option(min=0, help="For those: universal patches fitted beside it. Default: 2."),
    ] = None,
    crops: Annotated[
        int | None, typer.Option(min=1, help="For those: new crops in each step. Default: 3.")
    ] = None,
    patches: Annotated[
        Path | None,
        typer.Option(help="For those: a folder of patches to learn from, which gets the new ones."),
    ] = None,
) -> None:
    """Declares the options."""


def trained_defense(
    options: dict[str, Any],
    folders: list[FrameFolder],
    shares: list[float],
    output: Path,
    *,
    start: Path | None,
    **schedule: Any,
) -> Iterator[float]:
    """Train the network that `options` name, and yield the loss of each step."""
    from armory_clamp import baselines
    from armory_clamp.api.training import Schedule, train_mask
    from armory_clamp.constraints import PatchMask
    from armory_clamp.datasets.pasting import PastedCrops
    from armory_clamp.defenses import DistributionClamp
    from armory_clamp.defenses.adapt import as_defended
    from armory_clamp.models.mask.autoencoder import train_autoencoder
    from armory_clamp.models.mask.network import MaskNetwork, UNet

    is_sac, named = options["defense"] == Trained.sac, options["detector"] or []
    crops = PastedCrops(folders, shares, plain=is_sac)
    if options["defense"] == Trained.nutnet:
        return train_autoencoder(crops, output, start, **schedule)
    counts = {name: options[name] for name in ("rounds", "attacks", "population", "crops")}
    if counts["attacks"] == 0 and not named:
        counts["population"] = counts["population"] or 0
    planned = Schedule(**schedule, **{name: n for name, n in counts.items() if n is not None})
    is_attacked = planned.attacks or planned.population
    if is_attacked and len(named) not in (1, len(folders)):
        raise InputError(
            f"--detector: give one to attack, or one for each of {len(folders)} folders"
        )
    for folder in folders if is_attacked else ():
        folder.require_labels()
    loaded = {name: as_defended(named_detector(name)) for name in named}
    detectors = [loaded[name] for name in (named * len(folders))[: len(folders)]]

    def defense(weights: Path, threshold: float) -> Any:
        if is_sac:
            return baselines.SAC(weights=weights, threshold=threshold)
        return DistributionClamp(constraints=[PatchMask(weights=weights, threshold=threshold)])

    network = UNet if is_sac else MaskNetwork
    return train_mask(
        network, defense, crops, detectors, planned, output, options["patches"], start
    )
