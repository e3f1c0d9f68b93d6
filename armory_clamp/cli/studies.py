"""The commands that set up a study and run it."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from armory_clamp._support.errors import InputError, printable
from armory_clamp.cli.study_options import with_study_options

if TYPE_CHECKING:
    from armory_clamp.cli.starter import Choices

_DEMO = Path(__file__).parents[1] / "scenarios/demo.json"

Output = Annotated[
    Path, typer.Option("--output", "-o", help="The folder for the results, report and records.")
]
Check = Annotated[bool, typer.Option("--check", help="Only try one step on one frame.")]
Precheck = Annotated[
    bool, typer.Option(help="First score a few clean frames, and stop if nothing is found.")
]
Workers = Annotated[
    int | None, typer.Option(min=1, help="Processes. Default: one for each core, in a long study.")
]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Log what is being done.")]


@with_study_options
def audit(
    output: Output,
    check: Check = False,
    precheck: Precheck = True,
    workers: Workers = None,
    verbose: Verbose = False,
    *,
    choices: Choices,
) -> None:
    """Attack a detector and its defenses on your frames, and write the verdict."""
    from armory_clamp.cli.run import run_config
    from armory_clamp.cli.starter import describe, starter_config
    from armory_clamp.evaluation.loading import RunOptions

    config, frames = starter_config(choices)
    _tell(describe(config, frames))
    run_config(config, output, RunOptions(check=check, precheck=precheck), verbose, workers)


def run(
    config: Annotated[Path, typer.Argument(help="A config of `armory run`, or - to read one.")],
    output: Output,
    check: Check = False,
    num_eval_batches: Annotated[
        int | None, typer.Option(min=1, help="Score only the first so many frames.")
    ] = None,
    index: Annotated[
        str | None, typer.Option(metavar="0,3,4", help="Score only these frames.")
    ] = None,
    skip_attack: Annotated[
        bool, typer.Option("--skip-attack", help="Score only the clean frames.")
    ] = False,
    use_gpu: Annotated[
        bool, typer.Option("--use-gpu", help="Use a GPU, whatever the config's `use_gpu`.")
    ] = False,
    workers: Workers = None,
    verbose: Verbose = False,
) -> None:
    """Run a config as `armory run` would, without Armory's start-up."""
    from armory_clamp._support.files import read_json
    from armory_clamp._support.imports import blaming, quick_imports

    with blaming("the config"):
        content = json.load(sys.stdin) if str(config) == "-" else read_json(config)
    system = (content.get("sysconfig") if isinstance(content, dict) else None) or {}
    if not (use_gpu or system.get("use_gpu")):
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # as Armory does, and before torch starts
    elif system.get("gpus") not in (None, "all"):
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", str(system["gpus"]))

    with quick_imports():
        from armory_clamp.cli.run import run_config
        from armory_clamp.evaluation.config import check_config
        from armory_clamp.evaluation.loading import RunOptions

    check_config(content)
    if index is not None:
        with blaming("--index"):
            content["dataset"]["index"] = [int(part) for part in index.split(",")]
    run_config(content, output, RunOptions(check, num_eval_batches, skip_attack), verbose, workers)


@with_study_options
def init(
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The config to write. Default: print it.")
    ] = None,
    preview: Annotated[
        bool, typer.Option("--preview", help="Draw the labels and depth as read, in preview.png.")
    ] = False,
    precheck: Precheck = True,
    *,
    choices: Choices,
) -> None:
    """Write a config that points a shipped study at your frames, detector and defense."""
    from armory_clamp._support.files import write_atomically
    from armory_clamp.cli.starter import describe, starter_config
    from armory_clamp.datasets.preview import write_preview
    from armory_clamp.evaluation.loading import Host, load_model
    from armory_clamp.evaluation.precheck import check_detector

    if output and output.exists():
        raise InputError(f"{output}: exists; choose another name")
    config, frames = starter_config(choices)
    _tell(describe(config, frames))
    if preview:
        names = (Path(f"preview{f'-{n}' if n > 1 else ''}.png") for n in range(1, sys.maxsize))
        picture = next(name for name in names if not name.exists())
        write_preview(frames, picture)
        _tell(f"Preview:  {picture}")
    if precheck:
        check_detector(load_model(config["model"], Host()), frames)
    text = json.dumps(config, indent=2)
    if output:
        write_atomically(output, f"{text}\n".encode())
        name = shlex.quote(str(output))
        _tell(f"Next: armory-clamp run {name} -o results, or armory run {name}")
        _tell("      (with --check, it first tries one step on one frame)")
    else:
        typer.echo(text)


def demo(context: typer.Context) -> None:
    """Audit a defense on synthetic street scenes. Other options go to `armory run`."""
    # Armory needs both; imported here, a missing system library gets a line and not a traceback.
    import cv2  # noqa: F401

    try:
        import cairosvg  # noqa: F401
    except OSError:
        raise InputError("Armory needs libcairo. On Debian, run: apt install libcairo2") from None

    command = [sys.executable, "-m", "armory", "run", str(_DEMO), *context.args]
    last_line = ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, errors="replace") as armory:
        for line in armory.stdout or ():
            if line.startswith("Report: "):
                last_line = line  # Armory's own last words would bury it
            else:
                typer.echo(line, nl=False)
    typer.echo(last_line, nl=False)
    raise typer.Exit(armory.returncode)


def _tell(text: str) -> None:
    for line in text.split("\n"):
        typer.echo(printable(line), err=True)
