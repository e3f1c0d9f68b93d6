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
from armory_clamp.evaluation.study_results import CLEAN, StudyResults
from armory_clamp.metrics import Metrics

FORMAT = "armory-clamp baseline"
Figures = dict[str, dict[str, float]]

_HIGHER_IS_BETTER = {
    "map": True,
    "true_positive_rate": True,
    "disappearance_rate": False,
    "misclassification_rate": False,
    "hallucinations_per_image": False,
}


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
    version: Literal[1] = 1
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
        for pattern, tolerance in self.tolerances.items():
            if fnmatchcase(f"{cell}:{metric}", pattern):
                return max(tolerance.absolute, tolerance.relative * abs(self.cells[cell][metric]))
        return 0


@dataclass(frozen=True)
class Move:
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
                moves.append(
                    Move(cell, metric, before, after, *_judge(cell, metric, after > before))
                )
            elif after != before:
                moves.append(Move(cell, metric, before, after, "within tolerance", fails=False))
    new = [cell for cell in figures if cell not in baseline.cells]
    return moves + [Move(cell, "", None, None, "new", fails=False) for cell in new]


def _judge(cell: str, metric: str, rose: bool) -> tuple[str, bool]:
    if metric not in _HIGHER_IS_BETTER:
        return "changed", True
    if rose != _HIGHER_IS_BETTER[metric]:
        return "worse", True
    # From the figures alone, a better defense and a broken attack look the same.
    return ("better", False) if cell.endswith(f" / {CLEAN}") else ("the attack got weaker", True)


def _unfinished(results: Results | StudyResults) -> list[str]:
    if not results.complete:
        return [f"the run is incomplete ({results.frames} of {results.frames_requested} frames)"]
    return ["the run is only a --check"] if "--check" in results.shortened_by else []


def _figures(results: Results | StudyResults) -> Figures:
    if isinstance(results, StudyResults):
        return {
            f"{cell.defense} / {cell.attack}": _flat(cell.metrics, cell.pixels_changed)
            for cell in results.cells
        }
    figures = {}
    for row, metrics in results.metrics.items():
        defended = results.defended and not row.startswith("undefended")
        attack = CLEAN if row.endswith("benign") else "attacked"
        name = f"{'defended' if defended else 'none'} / {attack}"
        figures[name] = _flat(metrics, results.pixels_changed.get(row, {}))
    return figures


def _flat(metrics: Metrics, pixels: dict[str, PixelsChanged]) -> dict[str, float]:
    flat = {name: getattr(metrics, name) for name in _HIGHER_IS_BETTER}
    for kind, counts in pixels.items():
        flat |= {f"pixels_changed.{kind}.{place}": count for place, count in counts}
    return {name: round(value, 6) for name, value in flat.items() if value is not None}
