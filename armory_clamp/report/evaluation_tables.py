"""The tables of one evaluation, and the parts that a study's tables share with them."""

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
_CONDITIONS = {"benign": "clean", "adversarial": "attacked"}


def extent(results: Results | StudyResults) -> str:
    text = "Complete" if results.complete else "INCOMPLETE"
    text += f": {results.frames} of {results.frames_requested} frames"
    return text + (f", shortened by {', '.join(results.shortened_by)}" * bool(results.shortened_by))


def evaluation_tables(results: Results) -> dict[str, Table]:
    pixels = {"pixels": _pixels(results)} if results.pixels_changed else {}
    return {"detections": _detections(results)} | pixels


def _detections(results: Results) -> Table:
    rows = [
        [f"{'Defended' if results.defended and not prefix else 'Undefended'}, {name}", *_row(found)]
        for prefix in ("undefended_", "")
        for condition, name in _CONDITIONS.items()
        if (found := results.metrics.get(prefix + condition))
    ]
    return Table("Detections", ["", *(title for title, _ in METRICS.values())], rows)


def _row(metrics: Metrics) -> list[str]:
    return [figure(getattr(metrics, name), style) for name, (_, style) in METRICS.items()]


def _pixels(results: Results) -> Table:
    counts = results.pixels_changed
    places = [f"{_CONDITIONS[row]}, {at}" for row in counts for at in ("in patch", "outside")]
    return Table(
        f"Pixels changed per frame (the patch has {results.patch_pixels:,.0f})",
        ["", *map(str.capitalize, places)],
        [
            [kind, *(f"{count:,.1f}" for row in counts.values() for _, count in row[kind])]
            for kind in counts["benign"]
        ],
    )
