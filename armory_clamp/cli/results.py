"""The commands that read a run's results."""

from pathlib import Path
from typing import Annotated

import typer

from armory_clamp._support.errors import InputError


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
