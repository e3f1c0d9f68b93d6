"""The `armory-clamp` command. Commands import what they need, so that `--help` is instant."""

import json
import logging
import shlex
import subprocess
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from armory_clamp.errors import InputError

if TYPE_CHECKING:
    from rich.progress import Progress

    from armory_clamp.datasets import FrameFolder

app = typer.Typer(
    help="Defend object detectors against adversarial patches, and test whether it holds.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class DepthEncoding(StrEnum):
    auto = "auto"
    log = "log"
    packed = "packed"
    metres = "metres"


class Preset(StrEnum):
    default = "default"
    strict = "strict"
    paper = "paper"


_DATA = "A COCO folder, a folder with rgb/ and perhaps depth/, a folder of images, or one image."
EncodingOption = Annotated[DepthEncoding, typer.Option(help="How the depth files are encoded.")]
ScaleOption = Annotated[float, typer.Option(help="Metres per unit, for the encoding 'metres'.")]


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def demo(context: typer.Context) -> None:
    """Audit a defense on synthetic street scenes. Other options go to `armory run`."""
    # Armory needs both; imported here, a missing system library gets a line and not a traceback.
    import cv2  # noqa: F401

    try:
        import cairosvg  # noqa: F401
    except OSError:
        raise InputError("Armory needs libcairo. On Debian, run: apt install libcairo2") from None

    config = Path(__file__).with_name("scenarios") / "demo.json"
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


@app.command()
def init(
    data: Annotated[Path, typer.Argument(help="A COCO folder.")],
    study: Annotated[str, typer.Option(help="A shipped study, such as table2.")] = "audit",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The config to write. Default: print it.")
    ] = None,
    fit_on: Annotated[
        list[Path] | None,
        typer.Option(help="Clean frames to fit defenses on. Default: every 4th scene, held out."),
    ] = None,
    two_stream: Annotated[
        bool, typer.Option("--two-stream", help="Let the bundled detector use depth.")
    ] = False,
    depth_encoding: EncodingOption = DepthEncoding.auto,
    depth_scale: ScaleOption = 1.0,
) -> None:
    """Point a shipped study at your frames."""
    from armory_clamp.files import write_atomically
    from armory_clamp.starter import describe, starter_config

    if output and output.exists():
        raise InputError(f"{output}: exists; choose another name")
    folder = _folder(data, depth_encoding, depth_scale)
    config = starter_config(study, folder, fit_on or [], two_stream)
    typer.echo(describe(folder, config), err=True)
    text = json.dumps(config, indent=2)
    if output:
        write_atomically(output, f"{text}\n".encode())
        typer.echo(f"Next: armory run {shlex.quote(str(output))}", err=True)
    else:
        typer.echo(text)


@app.command()
def check(
    results: Annotated[Path, typer.Argument(help="A results file, or the folder of one run.")],
    baseline: Annotated[Path, typer.Argument(help="The figures to compare with.")],
    update: Annotated[bool, typer.Option("--update", help="Rewrite the baseline.")] = False,
    markdown: Annotated[
        Path | None, typer.Option(help="Also append the comparison to this file, as Markdown.")
    ] = None,
) -> None:
    """Fail if results have moved from a baseline, lack a cell, or are incomplete."""
    from armory_clamp.evaluation import gate
    from armory_clamp.evaluation.result_files import find_results, read_results
    from armory_clamp.report.gate_table import gate_table

    if markdown and markdown.suffix.lower() == ".json":
        raise InputError(f"--markdown: {markdown} would no longer be JSON")
    found = read_results(find_results(results))
    if update:
        gate.write_baseline(found, baseline)
        typer.echo(f"{baseline}: written")
        return
    expected = gate.Baseline.load(baseline)
    moves, faults = gate.compare(found, expected), gate.run_faults(found, expected)
    table = gate_table(moves, faults)
    table.print()
    if markdown:
        with markdown.open("a", encoding="utf-8") as file:
            print(table.markdown(), file=file)
    raise typer.Exit(1 if faults or any(move.fails for move in moves) else 0)


@app.command()
def report(
    results: Annotated[
        list[Path], typer.Argument(help="Results files or runs' folders. Several are compared.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Default: the run's report.html, or comparison.html."),
    ] = None,
) -> None:
    """Write a run's report again, or compare runs."""
    from armory_clamp.evaluation.result_files import find_results, read_results
    from armory_clamp.report.page import Run, write_report

    runs = [Run(read_results(path), path.parent) for path in map(find_results, results)]
    usual = runs[0].folder / "report.html" if len(runs) == 1 else Path("comparison.html")
    write_report(runs, output or usual)
    typer.echo(f"Report: {output or usual}")


@app.command()
def calibrate(
    data: Annotated[list[Path], typer.Argument(help=_DATA)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The profile to write.")],
    preset: Annotated[Preset, typer.Option(help="The constraints to fit.")] = Preset.default,
    false_alarms: Annotated[
        float, typer.Option(help="The share of clean pixels that `texture` may flag.")
    ] = 0.001,
    object_alarms: Annotated[
        float, typer.Option(help="The share of objects that `surface` and `boxes` may wrong.")
    ] = 0.02,
    depth_encoding: EncodingOption = DepthEncoding.auto,
    depth_scale: ScaleOption = 1.0,
) -> None:
    """Fit a profile to clean frames."""
    from armory_clamp.constraints.calibration import calibrate
    from armory_clamp.constraints.fitting import Budget
    from armory_clamp.constraints.profile import refuse_to_replace_other_file
    from armory_clamp.settings import parse

    refuse_to_replace_other_file(output)
    budget = parse(Budget, {"pixels": false_alarms, "objects": object_alarms}, "alarms")
    folders = [_folder(path, depth_encoding, depth_scale) for path in data]
    with _progress() as progress:
        task = progress.add_task("Fitting", total=sum(map(len, folders)))
        profile = calibrate(folders, preset.value, budget, on_frame=lambda: progress.advance(task))
    profile.save(output)
    typer.echo(f"{output}: {profile.summary()}")


@app.command()
def apply(
    data: Annotated[Path, typer.Argument(help=_DATA)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")],
    profile: Annotated[Path, typer.Option(help="A profile from `calibrate`.")],
    masks: Annotated[
        bool, typer.Option("--masks", help="Also draw each constraint's mask, in OUTPUT/masks/.")
    ] = False,
    depth_encoding: EncodingOption = DepthEncoding.auto,
    depth_scale: ScaleOption = 1.0,
) -> None:
    """Write a defended copy of every frame, as OUTPUT/<name>.png."""
    from armory_clamp.constraints.profile import Profile
    from armory_clamp.constraints.suitability import Suitability
    from armory_clamp.export import write_defended

    folder = _folder(data, depth_encoding, depth_scale)
    suitability = Suitability(Profile.load(profile), len(folder))
    with _progress() as progress:
        shares = write_defended(folder, suitability, output, masks=masks)
        changed = sum(progress.track(shares, len(folder), description="Defending")) / len(folder)
    for warning in suitability.warnings():
        logging.warning("%s", warning)
    typer.echo(f"{output}: {len(folder)} frames, {changed:.3%} of pixels changed")


@app.command()
def train(
    data: Annotated[list[Path], typer.Argument(help="COCO folders.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The weights file to write.")],
    steps: Annotated[int, typer.Option(min=1, help="Batches of about six crops.")] = 3200,
    share: Annotated[
        list[float] | None,
        typer.Option(
            min=0, help="Each folder's share of the real crops, in order. Default: equal."
        ),
    ] = None,
    synthetic: Annotated[float, typer.Option(min=0, max=1, help="Share of synthetic crops.")] = 0.1,
    start: Annotated[
        Path | None, typer.Option(help="Weights to go on from, not ImageNet's.")
    ] = None,
    degrade: Annotated[float, typer.Option(min=0, max=1, help="Share of crops to degrade.")] = 0,
    profile: Annotated[
        Path | None, typer.Option(help="Train on frames that this profile has clamped.")
    ] = None,
    learning_rate: Annotated[float, typer.Option(min=0, help="AdamW's, at its peak.")] = 1e-3,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    depth_encoding: EncodingOption = DepthEncoding.auto,
    depth_scale: ScaleOption = 1.0,
) -> None:
    """Train the compact detector from ImageNet weights."""
    from armory_clamp.datasets.synthetic import StreetSettings, SyntheticStreets

    folders = [_folder(path, depth_encoding, depth_scale) for path in data]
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

    from armory_clamp.constraints.profile import Profile
    from armory_clamp.models import training
    from armory_clamp.models.weights import save_weights

    streets = SyntheticStreets(StreetSettings(size=200, seed=seed), "train")
    with _progress() as progress:
        task = progress.add_task("Training", total=steps)
        model = training.train(
            [*folders, streets],
            [*(part / sum(shares) * (1 - synthetic) for part in shares), synthetic],
            steps=steps,
            learning_rate=learning_rate,
            start=start,
            degrade=degrade,
            constraints=Profile.load(profile).constraints if profile else (),
            seed=seed,
            on_step=lambda loss: progress.update(task, advance=1, description=f"Loss {loss:.2f}"),
        )
    save_weights(model, output, {"steps": str(steps), "seed": str(seed)})
    typer.echo(f"{output}: trained for {steps} steps")


def _folder(path: Path, encoding: str = "auto", scale: float = 1.0) -> "FrameFolder":
    from armory_clamp.datasets import FolderSettings, FrameFolder
    from armory_clamp.settings import parse

    settings = {"depth_encoding": str(encoding), "depth_scale": scale}
    return FrameFolder(path, parse(FolderSettings, settings, "options"))


def _progress() -> "Progress":
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not console.is_terminal)


def main() -> None:
    logging.basicConfig(format="%(levelname)s: %(message)s")
    logging.getLogger("armory_clamp").setLevel(logging.INFO)
    try:
        app()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except ImportError as error:
        if "libGL" not in str(error):
            raise
        # Armory's tidecv installs the desktop build of OpenCV over the headless one.
        sys.exit(
            "error: OpenCV needs libGL. Run: pip install --force-reinstall --no-deps "
            "opencv-python-headless"
        )
