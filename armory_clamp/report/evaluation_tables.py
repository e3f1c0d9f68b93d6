"""The tables of one evaluation, and the parts that a study's tables share with them."""

from collections.abc import Sequence

from armory_clamp.evaluation.results import Results
from armory_clamp.evaluation.study_results import StudyResults
from armory_clamp.metrics import Metrics
from armory_clamp.report.table import Table, figure

METRICS = {
    "map": ("mAP", ".3f"),
    "disappearance_rate": ("Disappear.", ".1%"),
    "hallucinations_per_image": ("Halluc./frame", ".2f"),
    "misclassification_rate": ("Misclass.", ".1%"),
    "true_positive_rate": ("True pos.", ".1%"),
}
_COCO = {"coco_ap50": ("COCO AP50", ".3f"), "coco_ap": ("COCO AP50:95", ".3f")}
_CONDITIONS = {"benign": "clean", "adversarial": "attacked"}


def extent(results: Results | StudyResults) -> str:
    """In words, how much of the whole run these results hold."""
    text = "Complete" if results.complete else "INCOMPLETE"
    text += f": {results.frames} of {results.frames_requested} frames"
    if results.shortened_by:
        text += f", shortened by {', '.join(results.shortened_by)}"
    return text


def evaluation_tables(results: Results) -> dict[str, Table]:
    """By the name of the file that each is saved as."""
    rows = [
        ([f"{'Defended' if results.defended and not prefix else 'Undefended'}, {name}"], found)
        for prefix in ("undefended_", "")
        for condition, name in _CONDITIONS.items()
        if (found := results.metrics.get(prefix + condition))
    ]
    columns = metric_columns([metrics for _, metrics in rows])
    figures = [
        [*names, *(figure(getattr(metrics, name), style) for name, (_, style) in columns.items())]
        for names, metrics in rows
    ]
    tables = {
        "detections": Table("Detections", ["", *(title for title, _ in columns.values())], figures),
        "classes": class_table([""], rows),
    }
    return tables | ({"pixels": _pixels(results)} if results.pixels_changed else {})


def metric_columns(rows: Sequence[Metrics]) -> dict[str, tuple[str, str]]:
    """The title and format of each metric to show, by its name. COCO's are there on request."""
    return METRICS | (_COCO if any(row.coco_ap is not None for row in rows) else {})


def class_table(header: list[str], rows: Sequence[tuple[list[str], Metrics]]) -> Table:
    """A column for each class that has objects. Each row has its names, and its metrics."""
    classes = list(dict.fromkeys(name for _, metrics in rows for name in metrics.ap_per_class))
    figures = [
        [*names, *(figure(metrics.ap_per_class.get(name), ".3f") for name in classes)]
        for names, metrics in rows
    ]
    return Table("AP of each class", [*header, *classes], figures, names=len(header))


def _pixels(results: Results) -> Table:
    counts = results.pixels_changed
    places = [f"{_CONDITIONS[row]}, {at}" for row in counts for at in ("in patch", "outside")]
    return Table(
        f"Pixels changed per frame (the patch has {results.patch_pixels:,.0f})",
        ["", *map(str.capitalize, places)],
        [
            [kind, *(f"{count:,.1f}" for row in counts.values() for _, count in row[kind])]
            for kind in next(iter(counts.values()))
            if all(kind in row for row in counts.values())
        ],
    )
