"""Results as tables for the terminal."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from armory_clamp.evaluation.results import Results

_CONDITIONS = {"benign": "clean", "adversarial": "attacked"}


def print_results(results: Results) -> None:
    console = Console(highlight=False)
    extent = f"{results.frames} of {results.frames_requested} frames"
    if results.shortened_by:
        extent += f", shortened by {', '.join(results.shortened_by)}"
    console.print(f"\n{'Complete' if results.complete else 'INCOMPLETE'}: {extent}")
    console.print(_detections(results))
    if results.pixels_changed:
        console.print(f"Pixels changed per frame (the patch has {results.patch_pixels:,.0f})")
        console.print(_pixels(results))


def _table(first: str, *others: str) -> Table:
    columns = (Column(name, justify="right") for name in others)
    return Table(Column(first, no_wrap=True), *columns, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))


def _detections(results: Results) -> Table:
    table = _table("", "mAP", "Disappear.", "Halluc./frame", "Misclass.", "True pos.")
    for prefix in ("undefended_", ""):
        for condition, name in _CONDITIONS.items():
            if metrics := results.metrics.get(prefix + condition):
                table.add_row(
                    f"{'Defended' if results.defended and not prefix else 'Undefended'}, {name}",
                    _figure(metrics.map, ".3f"),
                    _figure(metrics.disappearance_rate, ".1%"),
                    _figure(metrics.hallucinations_per_image, ".2f"),
                    _figure(metrics.misclassification_rate, ".1%"),
                    _figure(metrics.true_positive_rate, ".1%"),
                )
    return table


def _pixels(results: Results) -> Table:
    rows = results.pixels_changed
    places = [f"{_CONDITIONS[row]}, {place}" for row in rows for place in ("in patch", "outside")]
    table = _table("", *(place.capitalize().replace(" ", "\n", 1) for place in places))
    for kind in rows["benign"]:
        counts = [count for row in rows.values() for _, count in row[kind]]
        table.add_row(kind, *(f"{count:,.1f}" for count in counts))
    return table


def _figure(value: float | None, style: str) -> str:
    return "n/a" if value is None else format(value, style)
