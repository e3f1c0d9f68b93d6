"""The tables of a study."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from armory_clamp.constraints.pipeline import ALL
from armory_clamp.evaluation.study_results import CLEAN, NONE, Cell, DefenseSummary, StudyResults
from armory_clamp.report.evaluation_tables import class_table, metric_columns
from armory_clamp.report.headlines import caption, in_order, worst_case_text
from armory_clamp.report.table import Table, figure, interval_text

_BESIDE = " (in brackets: the paper's, on its own data and detector)"


def study_tables(results: StudyResults, with_reasons: bool = True) -> dict[str, Table]:
    """By the name of the file that each is saved as.

    `with_reasons` adds a wide column that says why a verdict is inconclusive.
    """
    tables = {
        "detections": _detections(results),
        "classes": class_table(
            ["Defense", "Attack"], [([c.defense, c.attack], c.metrics) for c in results.cells]
        ),
        "alarms": _alarms(results),
        "losses": _losses(results),
        "pixels": _pixels(results),
        "matrix": _matrix(results),
        "verdicts": _verdicts(results, with_reasons),
    }
    text = caption(results)
    return {name: replace(table, caption=text) for name, table in tables.items() if table.rows}


def comparison_table(runs: Sequence[StudyResults]) -> Table:
    """The mAP of every cell and worst case, with a column for each run."""
    maps: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for index, results in enumerate(runs):
        for verdict in results.verdicts:
            maps[verdict.defense, f"worst case under {verdict.threat}"][index] = worst_case_text(
                verdict
            )
        for cell in results.cells:
            maps[cell.defense, cell.attack][index] = figure(cell.metrics.map, ".3f", "")
    header = [
        f"Run {number}" if run.complete and not run.shortened_by else f"Run {number} (partial)"
        for number, run in enumerate(runs, start=1)
    ]
    rows = [
        [*names, *(found.get(index, "") for index in range(len(runs)))]
        for names, found in maps.items()
    ]
    captions = (f"Run {number}: {caption(run)}" for number, run in enumerate(runs, start=1))
    return Table("mAP", ["Defense", "Attack", *header], rows, 2, " ".join(captions))


def _map(results: StudyResults, defense: str, attack: str) -> float | None:
    cell = results.cell(defense, attack)
    return cell.metrics.map if cell else None


def _matrix(results: StudyResults) -> Table:
    defenses = [defense.name for defense in results.defenses]
    rows = [
        [attack, *(figure(_map(results, defense, attack), ".3f", "") for defense in defenses)]
        for attack in [CLEAN, *(attack.name for attack in results.attacks)]
    ]
    return Table("mAP of each defense under each attack", ["Attack", *defenses], rows)


def _verdicts(results: StudyResults, with_reasons: bool) -> Table:
    costs = {defense.name: defense.milliseconds for defense in results.defenses}
    header = ["Defense", "Threat model", "Set by", "Clean mAP", "Worst-case mAP", "95% interval"]
    doubts = with_reasons and any(verdict.inconclusive for verdict in results.verdicts)
    proves = any(verdict.certified_map is not None for verdict in results.verdicts)
    header += ["Certified mAP"] if proves else []
    wholes = {(verdict.defense, verdict.threat) for verdict in results.verdicts}
    rows = [
        [
            verdict.defense,
            f"of that, {verdict.threat}"
            if (verdict.defense, verdict.within) in wholes
            else verdict.threat,
            verdict.set_by.removesuffix(f" ({verdict.threat})"),
            figure(_map(results, verdict.defense, CLEAN), ".3f"),
            worst_case_text(verdict),
            interval_text(verdict.interval),
            *([figure(verdict.certified_map, ".3f", "")] if proves else []),
            f"{verdict.most_hallucinations:.2f}",
            figure(costs[verdict.defense], ".1f", ""),
            *(["; ".join(verdict.inconclusive)] if doubts else []),
        ]
        for verdict in in_order(results)
    ]
    header += ["Most halluc./frame", "ms/frame", *(["Inconclusive since"] if doubts else [])]
    return Table("Worst cases", header, rows, names=3)


def _beside(
    results: StudyResults, cell: tuple[str, str], name: str, value: float | None, style: str
) -> str:
    """A measured figure, and the paper's if it has one."""
    for row in results.paper:
        for published, theirs in row.figures.items():
            if ((row.defense, row.attack), published) == (cell, name):
                return f"{figure(value, style, '-')} [{theirs:{style}}]"
    return figure(value, style, "")


def _titled(title: str, header: list[str], rows: list[list[str]], names: int) -> Table:
    has_papers = any("[" in cell for row in rows for cell in row[names:])
    return Table(title + _BESIDE if has_papers else title, header, rows, names)


def _detections(results: StudyResults) -> Table:
    columns = metric_columns([cell.metrics for cell in results.cells])
    proves = any(cell.certified is not None for cell in results.cells)

    def row(cell: Cell) -> list[str]:
        names = cell.defense, cell.attack
        figures = [
            _beside(results, names, name, getattr(cell.metrics, name), style)
            for name, (_, style) in columns.items()
        ]
        changed = cell.pixels_changed.get(ALL) if cell.attack != CLEAN else None
        share = changed.inside_patch / cell.patch_pixels if changed and cell.patch_pixels else None
        return [
            *names,
            *figures,
            figure(cell.success_rate, ".1%", ""),
            figure(share, ".1%", ""),
            *([figure(cell.certified, ".1%", "")] if proves else []),
        ]

    header = ["Defense", "Attack", *(title for title, _ in columns.values())]
    header += ["Success", "Patch changed"]
    header += ["Certified"] if proves else []
    return _titled("Detections", header, list(map(row, results.cells)), names=2)


def _alarms(results: StudyResults) -> Table:
    rates = {defense.name: defense.false_alarm_rate for defense in results.defenses}
    rows = [
        [cell.defense, cell.attack, figure(rates[cell.defense], ".1%"), f"{cell.alarm_rate:.1%}"]
        for cell in results.cells
        if cell.alarm_rate is not None
    ]
    header = ["Defense", "Attack", "At a false-alarm rate of", "Detection rate"]
    return Table("Alarms", header, rows, names=2)


def _losses(results: StudyResults) -> Table:
    rows = [
        [cell.defense, cell.attack, ", ".join(cell.course.loss_names), ", ".join(cell.course.paths)]
        for cell in results.cells
        if cell.course and cell.course.loss_names
    ]
    return Table("What each attack optimised", ["Defense", "Attack", "Loss", "Gradients"], rows, 4)


def _pixels(results: StudyResults) -> Table:
    """The paper's Table 1, for studies that count pixels in the training frames."""
    attacks = [attack.name for attack in results.attacks]

    def changed(defense: str, attack: str) -> float | None:
        cell = results.cell(defense, attack)
        if not (counts := cell and cell.pixels_changed.get(ALL)):
            return None
        return counts.inside_patch + (counts.outside_patch if attack == CLEAN else 0)

    def row(defense: DefenseSummary) -> list[str]:
        clean = defense.name, CLEAN
        bare, defended = (_map(results, name, CLEAN) for name in (NONE, defense.name))
        drop = None if bare is None or defended is None else bare - defended
        return [
            defense.name,
            _beside(results, clean, "training_pixels", defense.training_pixels, ".1f"),
            *(
                _beside(results, (defense.name, name), "pixels", changed(defense.name, name), ".1f")
                for name in [CLEAN, *attacks]
            ),
            _beside(results, clean, "map_drop", drop, ".3f"),
            _beside(results, clean, "valid_bins", defense.valid_bins, ".0f"),
        ]

    header = ["Defense", "Clean, training", "Clean, scored"]
    header += [*(f"In the patch, {name}" for name in attacks), "Clean mAP lost", "Valid bins"]
    rows = [row(defense) for defense in results.defenses if defense.training_pixels is not None]
    return _titled("Pixels changed per frame", header, rows, names=1)
