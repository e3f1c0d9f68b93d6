"""Comparing results with a stored baseline."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import read_json, write_atomically
from armory_clamp._support.settings import Settings, parse
from armory_clamp.evaluation.pixels import PixelsChanged
from armory_clamp.evaluation.results import Results
from armory_clamp.evaluation.study_results import CLEAN, NONE, Source, StudyResults
from armory_clamp.metrics import Metrics

FORMAT = "armory-clamp baseline"
Figures = dict[str, dict[str, float]]

_HIGHER_IS_BETTER = {
    "map": True,
    "true_positive_rate": True,
    "disappearance_rate": False,
    "misclassification_rate": False,
    "hallucinations_per_image": False,
    "coco_ap": True,
}
_OF_ALARMS = {"detection_rate": True}
_WORST_CASE = "worst case under "
_UNKNOWN = Source(name="unknown", sha256="unknown")


class Tolerance(Settings):
    """A figure may move by the larger of the two."""

    absolute: NonNegativeFloat = 0
    relative: NonNegativeFloat = 0


# Rounding sends an attack down another path, so attacked figures need more room than clean ones.
_USUAL_TOLERANCES = {
    "*:pixels_changed.*": Tolerance(absolute=50, relative=0.1),
    "*clean:hallucinations_per_image": Tolerance(absolute=0.25),
    "*clean:*": Tolerance(absolute=0.01),
    "*:hallucinations_per_image": Tolerance(absolute=1, relative=0.3),
    "*": Tolerance(absolute=0.08),
}


class Baseline(Settings):
    """A stored format. The first pattern that matches `cell:metric` gives its tolerance."""

    format: Literal["armory-clamp baseline"] = "armory-clamp baseline"
    version: Literal[1, 2] = 2
    data: Source | None = None  # version 1 has neither this, `findings` nor worst cases
    findings: list[tuple[str, str]] | None = None
    frames: int
    shortened_by: list[str]
    tolerances: dict[str, Tolerance] = Field(default=_USUAL_TOLERANCES)
    cells: Figures = Field(min_length=1)

    @classmethod
    def load(cls, path: Path) -> Self:
        stored = read_json(path)
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise InputError(f"{path}: not a baseline; `check --update` writes one to a new name")
        return parse(cls, stored, path)

    def allowed(self, cell: str, metric: str) -> float:
        """How far one of its figures may move."""
        for pattern, tolerance in self.tolerances.items():
            if fnmatchcase(f"{cell}:{metric}", pattern):
                return max(tolerance.absolute, tolerance.relative * abs(self.cells[cell][metric]))
        return 0


@dataclass(frozen=True)
class Move:
    """A figure, cell or finding that differs from the baseline's."""

    cell: str
    metric: str
    before: float | None
    after: float | None
    verdict: str
    fails: bool


def write_baseline(results: Results | StudyResults, path: Path) -> None:
    """Keeps the tolerances of the baseline that it replaces, and replaces nothing else."""
    if faults := _unfinished(results):
        raise InputError(f"no baseline can be made: {faults[0]}")
    baseline = Baseline(
        data=results.data,
        findings=_findings(results),
        frames=results.frames,
        shortened_by=results.shortened_by,
        tolerances=Baseline.load(path).tolerances if path.exists() else _USUAL_TOLERANCES,
        cells=_figures(results),
    )
    write_atomically(path, f"{baseline.model_dump_json(indent=2)}\n".encode())


def run_faults(results: Results | StudyResults, baseline: Baseline) -> list[str]:
    """Why the run as a whole cannot stand for the baseline's."""
    faults = _unfinished(results)
    if not faults and results.shortened_by != baseline.shortened_by:
        faults.append(
            f"the run was shortened by {results.shortened_by}, "
            f"and the baseline by {baseline.shortened_by}"
        )
    if not faults and results.frames != baseline.frames:
        faults.append(f"the run has {results.frames} frames, and the baseline {baseline.frames}")
    if not faults and baseline.data and baseline.data.sha256 != (results.data or _UNKNOWN).sha256:
        faults.append(
            f"the run scored other frames, labels or sites ({(results.data or _UNKNOWN).name}) "
            f"than the baseline ({baseline.data.name})"
        )
    return faults


def compare(results: Results | StudyResults, baseline: Baseline) -> list[Move]:
    """Every figure that differs from the baseline's."""
    figures, moves = _figures(results), []
    for cell, expected in baseline.cells.items():
        if cell not in figures:
            moves.append(Move(cell, "", None, None, "missing", fails=True))
            continue
        for metric, before in expected.items():
            after = figures[cell].get(metric)
            if after is None:
                moves.append(Move(cell, metric, before, None, "missing", fails=True))
            elif abs(after - before) > baseline.allowed(cell, metric):
                verdict = _judge(cell, metric, after > before, knows_data=bool(baseline.data))
                moves.append(Move(cell, metric, before, after, *verdict))
            elif after != before:
                moves.append(Move(cell, metric, before, after, "within tolerance", fails=False))
    moves += [
        _new_cell(cell, figures[cell], baseline) for cell in figures if cell not in baseline.cells
    ]
    return moves + _moved_findings(results, baseline)


def _judge(cell: str, metric: str, rose: bool, knows_data: bool) -> tuple[str, bool]:
    if (higher_is_better := (_HIGHER_IS_BETTER | _OF_ALARMS).get(metric)) is None:
        return "changed", True
    if rose != higher_is_better:
        return "worse", True
    # From the figures alone, a better defense and a broken attack look the same.
    if not cell.endswith(f" / {CLEAN}"):
        return "the attack got weaker", True
    return ("better", False) if knows_data else ("better, or other data; run --update", True)


def _new_cell(cell: str, figures: dict[str, float], baseline: Baseline) -> Move:
    """A new attack or threat model fails if it beats all that the defense faced in the baseline."""
    defenses = [name.removesuffix(f" / {CLEAN}") for name in baseline.cells]
    defense = max((d for d in defenses if cell.startswith(f"{d} / ")), key=len, default=None)
    known = {
        name: own["map"]
        for name, own in baseline.cells.items()
        if name.startswith(f"{defense} / ") and "map" in own
    }
    # Beside a defense, the bare detector is only the reference, and any attack should harm it.
    is_reference = defense == NONE and any(
        not name.startswith(f"{NONE} / ") for name in baseline.cells
    )
    if not is_reference and known and "map" in figures:
        lowest = min(known, key=known.__getitem__)
        if figures["map"] < known[lowest] - baseline.allowed(lowest, "map"):
            return Move(cell, "map", known[lowest], figures["map"], "a new worst case", fails=True)
    return Move(cell, "", None, None, "new", fails=False)


def _moved_findings(results: Results | StudyResults, baseline: Baseline) -> list[Move]:
    """A new finding fails, unless the baseline is of version 1, which cannot say if it is new."""
    before, after = baseline.findings or [], _findings(results)
    gone = [Move(*each, None, None, "finding gone", False) for each in before if each not in after]
    fails = baseline.findings is not None
    new = [Move(*each, None, None, "new finding", fails) for each in after if each not in before]
    return new + gone


def _findings(results: Results | StudyResults) -> list[tuple[str, str]]:
    if not isinstance(results, StudyResults):
        return []
    doubted = {
        (verdict.defense, f"inconclusive under {verdict.threat}")
        for verdict in results.verdicts
        if verdict.inconclusive and not verdict.within
    }
    return sorted(doubted | {(finding.defense, finding.kind) for finding in results.findings})


def _unfinished(results: Results | StudyResults) -> list[str]:
    if not results.complete:
        return [f"the run is incomplete ({results.frames} of {results.frames_requested} frames)"]
    return ["the run is only a --check"] if "--check" in results.shortened_by else []


def _figures(results: Results | StudyResults) -> Figures:
    if isinstance(results, StudyResults):
        cells = {
            f"{cell.defense} / {cell.attack}": _flat(
                cell.metrics,
                cell.pixels_changed,
                detection_rate=None if cell.attack == CLEAN else cell.alarm_rate,
            )
            for cell in results.cells
        }
        return cells | {
            f"{verdict.defense} / {_WORST_CASE}{verdict.threat}": _flat(
                verdict.metrics,
                {},
                certified_map=verdict.certified_map,
                detection_rate=verdict.detection_rate,
            )
            for verdict in results.verdicts
        }
    figures = {}
    for row, metrics in results.metrics.items():
        defended = results.defended and not row.startswith("undefended")
        attack = CLEAN if row.endswith("benign") else "attacked"
        name = f"{'defended' if defended else 'none'} / {attack}"
        figures[name] = _flat(metrics, results.pixels_changed.get(row, {}))
    return figures


def _flat(
    metrics: Metrics, pixels: dict[str, PixelsChanged], **more: float | None
) -> dict[str, float]:
    flat = {name: getattr(metrics, name) for name in _HIGHER_IS_BETTER} | more
    for kind, counts in pixels.items():
        flat |= {f"pixels_changed.{kind}.{place}": count for place, count in counts}
    return {name: round(value, 6) for name, value in flat.items() if value is not None}
