"""A study's charts, as SVG."""

import io
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from armory_clamp.evaluation.study_results import CLEAN, StudyResults

_STYLE = {
    "text.parse_math": False,  # names may hold dollar signs
    "svg.fonttype": "none",
    "svg.hashsalt": "armory-clamp",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_MOST_CURVE_CHARTS = 24
Series = dict[str, list[tuple[float, float]]]


@dataclass(frozen=True)
class Chart:
    caption: str
    svg: bytes


def charts(results: StudyResults) -> dict[str, list[Chart]]:
    """By the heading that they go under."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        return {
            "Where the winning patches sat": list(_spots(results)),
            "Clean against robust mAP": list(_trade_offs(results)),
            "Robustness against patch size": list(_sizes(results)),
            "Loss and damage by step": list(_curves(results))[:_MOST_CURVE_CHARTS],
        }


def _spots(results: StudyResults) -> Iterator[Chart]:
    for verdict in results.verdicts:
        series: Series = defaultdict(list)
        for spot in verdict.spots:
            series[spot.kind].append((spot.x, spot.y))
        if series.keys() - {"fixed"} and not verdict.within:
            counted = {f"{kind} ({len(points)})": points for kind, points in sorted(series.items())}
            axes = _plot(counted, "Across the frame", "Down the frame", "s")
            axes.set(xlim=(0, 1), ylim=(1, 0))
            caption = (
                f"Defense: {verdict.defense}, under {verdict.threat}. A square for each frame."
            )
            yield _finished(axes, caption)


def _trade_offs(results: StudyResults) -> Iterator[Chart]:
    costs = {defense.name: defense.milliseconds for defense in results.defenses}
    by_threat: dict[str, Series] = defaultdict(dict)
    for verdict in results.verdicts:
        clean, cost = results.cell(verdict.defense, CLEAN), costs[verdict.defense]
        if clean and clean.metrics.map is not None and verdict.metrics.map is not None:
            label = verdict.defense + ("" if cost is None else f" ({cost:.0f} ms)")
            label += ", inconclusive" if verdict.inconclusive else ""
            by_threat[verdict.threat][label] = [(clean.metrics.map, verdict.metrics.map)]
    for threat, series in by_threat.items():
        axes = _plot(series, "Clean mAP", "Worst-case mAP", "o")
        axes.axline((0, 0), slope=1, color="0.8", zorder=0)
        top = 1.1 * max(max(point) for (point,) in series.values()) or 1
        axes.set(xlim=(0, top), ylim=(0, top))
        yield _finished(axes, f"Under {threat}. On the grey line, an attack changes nothing.")


def _sizes(results: StudyResults) -> Iterator[Chart]:
    attacks = {attack.name: attack for attack in results.attacks}
    by_place: dict[str, Series] = defaultdict(lambda: defaultdict(list))
    for verdict in results.verdicts:
        attack = next(
            (attacks[n] for n in verdict.attacks if attacks[n].threat == verdict.threat), None
        )
        if attack and verdict.metrics.map is not None:
            point = attack.patch_pixels**0.5, verdict.metrics.map
            by_place[attack.threat_of_any_size][verdict.defense].append(point)
    for place, series in by_place.items():
        if swept := {name: sorted(points) for name, points in series.items() if len(points) > 1}:
            axes = _plot(swept, "The patch's side, px", "Worst-case mAP", "o-")
            axes.set_ylim(0)
            yield _finished(axes, f"Under {place}.")


def _curves(results: StudyResults) -> Iterator[Chart]:
    for defense in results.defenses:
        own = {c.attack: c.course for c in results.cells if c.defense == defense.name and c.course}
        losses: Series = {name: list(enumerate(c.losses)) for name, c in own.items() if c.losses}
        damage: Series = {name: list(c.damage) for name, c in own.items() if c.damage}
        for series, label in ((losses, "Loss"), (damage, "Most damage so far")):
            if series:
                axes = _plot(series, "Step", label, "-")
                yield _finished(axes, f"Defense: {defense.name}. Means over frames.")


def _plot(series: Series, x_label: str, y_label: str, style: str) -> Axes:
    figure = Figure((4.4, 3 + 0.17 * len(series)), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    lines = [axes.plot(*zip(*points, strict=True), style)[0] for points in series.values()]
    names = ["".join(filter(str.isprintable, name))[:60] for name in series]
    figure.legend(lines, names, loc="outside lower center", frameon=False)
    return axes


def _finished(axes: Axes, caption: str) -> Chart:
    svg = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return Chart(caption, svg.getvalue())
