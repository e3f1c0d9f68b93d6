"""The options with which `init` and `audit` describe a study."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from armory_clamp.cli.options import LABELLED, with_data_options, with_options

if TYPE_CHECKING:
    from armory_clamp.datasets import FolderSettings


def with_study_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command these options, and those about data, as its parameter `choices: Choices`."""
    return with_data_options(with_options(command, _study_options, "choices", _choices))


def _choices(options: dict[str, Any]) -> Any:
    from armory_clamp.cli.starter import Choices

    repeatable: dict[str, Any] = {
        name: options[name] or [] for name in ("fit_on", "defense", "attack", "threat")
    }
    return Choices(**options | repeatable)


def _study_options(
    data: Annotated[Path, typer.Argument(help=f"{LABELLED} Or synthetic_streets.")],
    detector: Annotated[
        str | None,
        typer.Option(
            help="A torchvision architecture, a Hugging Face model, an Ultralytics .pt, a Darknet "
            ".cfg, or the dotted path of your own, such as my_detector.build. "
            "Or depth, for the depth model alone. Default: the bundled one."
        ),
    ] = None,
    weights: Annotated[Path | None, typer.Option(help="The detector's weights file.")] = None,
    classes: Annotated[
        str | None,
        typer.Option(help="The detector's classes by label, such as background,car,person."),
    ] = None,
    two_stream: Annotated[
        bool, typer.Option("--two-stream", help="Give the detector depth too.")
    ] = False,
    defense: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Add a defense: a dotted path such as my_defense.Blur, a profile's file, or the "
            "preset paper, surface or strict. Repeatable.",
        ),
    ] = None,
    only: Annotated[
        bool,
        typer.Option("--only", help="Leave out the study's own defenses, such as our default."),
    ] = False,
    fit_on: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH",
            help="Clean frames to fit defenses on. Default: the train split, or else every fourth "
            "scene, held out.",
        ),
    ] = None,
    study: Annotated[str, typer.Option(help="A shipped study, such as table2.")] = "audit",
    attack: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Run these attacks in place of the study's. Repeatable."),
    ] = None,
    threat: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Where the patch is: anywhere, a fixed site (surface, object, backdrop, board or "
            "edge), or instances. Repeatable. Default: anywhere, and surface.",
        ),
    ] = None,
    patch_size: Annotated[
        int | None, typer.Option(min=8, help="The patch's side in pixels. Default: 100.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Each attack's steps.")] = None,
    frames: Annotated[
        int | None, typer.Option(min=1, help="Score only so many, spread over the recording.")
    ] = None,
    coco_ap: Annotated[bool, typer.Option("--coco-ap", help="Also give COCO's AP50:95.")] = False,
    *,
    reading: FolderSettings,
) -> None:
    """Declares the options. Each is named as its field of `Choices`."""
