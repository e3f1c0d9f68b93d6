"""The commands that start a study."""

import json
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from armory_clamp._support.errors import InputError
from armory_clamp.cli.options import (
    LABELLED,
    ClassMapOption,
    DepthEncoding,
    EncodingOption,
    ScaleOption,
    folder_settings,
)


def demo(context: typer.Context) -> None:
    """Audit a defense on synthetic street scenes. Other options go to `armory run`."""
    # Armory needs both; imported here, a missing system library gets a line and not a traceback.
    import cv2  # noqa: F401

    try:
        import cairosvg  # noqa: F401
    except OSError:
        raise InputError("Armory needs libcairo. On Debian, run: apt install libcairo2") from None

    from armory_clamp.cli.starter import STUDIES

    config = STUDIES / "demo.json"
    command = [sys.executable, "-m", "armory", "run", str(config), *context.args]
    last_line = ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, errors="replace") as run:
        for line in run.stdout or ():
            if line.startswith("Report: "):
                last_line = line  # Armory's own last words would bury it
            else:
                typer.echo(line, nl=False)
    typer.echo(last_line, nl=False)
    raise typer.Exit(run.returncode)


def init(
    data: Annotated[Path, typer.Argument(help=LABELLED)],
    study: Annotated[str, typer.Option(help="A shipped study, such as table2.")] = "audit",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The config to write. Default: print it.")
    ] = None,
    fit_on: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH",
            help="Clean frames to fit defenses on. Default: every 4th scene, held out.",
        ),
    ] = None,
    frames: Annotated[
        int | None, typer.Option(min=1, help="Score only so many, spread over the recording.")
    ] = None,
    defense: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODULE.CLASS",
            help="Add your ART preprocessor, such as my_defense.Blur. Repeatable.",
        ),
    ] = None,
    detector: Annotated[
        str | None,
        typer.Option(
            help="A torchvision architecture, a Hugging Face model, or your function that returns "
            "an ART detector, such as my_detector.build. Default: the bundled one."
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
    class_map: ClassMapOption = None,
    depth_encoding: EncodingOption = DepthEncoding.auto,
    depth_scale: ScaleOption = 1.0,
) -> None:
    """Point a shipped study at your frames, detector and defense."""
    from armory_clamp._support.files import write_atomically
    from armory_clamp.classes import check_class_map
    from armory_clamp.cli.parts import defense_entries, model_section
    from armory_clamp.cli.starter import describe, starter_config
    from armory_clamp.datasets import FrameFolder

    if output and output.exists():
        raise InputError(f"{output}: exists; choose another name")
    settings = folder_settings(depth_encoding, depth_scale, class_map)
    folder = FrameFolder(data, settings)
    names = [name.strip() for name in classes.split(",")] if classes else []
    folder.require_labels()
    if two_stream and folder[0].depth is None:
        raise InputError(f"--two-stream: {data} has no depth/")
    model = model_section(detector, weights, names, settings.class_map, two_stream)
    mapped = [*folder.categories, *model["model_kwargs"].get("class_map", ())]
    check_class_map(mapped, settings.class_map, "the data or detector")
    defenses = defense_entries(defense or [])
    config = starter_config(study, folder, fit_on or [], frames, model, defenses)
    typer.echo(describe(folder, config), err=True)
    text = json.dumps(config, indent=2)
    if output:
        write_atomically(output, f"{text}\n".encode())
        typer.echo(f"Next: armory run {shlex.quote(str(output))}", err=True)
        typer.echo("      (with --check, it first tries one step on one frame)", err=True)
    else:
        typer.echo(text)
