"""What moved since a baseline."""

from armory_clamp.evaluation.gate import Move
from armory_clamp.report.table import Table, figure


def gate_table(moves: list[Move], faults: list[str]) -> Table:
    """Failures first, under a title that says whether the gate passed."""
    failures = sum(move.fails for move in moves)
    if failures:
        faults = [*faults, f"{failures} figures, cells or findings regressed"]
    rows = [
        [
            ("FAIL: " if move.fails else "") + move.verdict,
            move.cell,
            move.metric,
            figure(move.before, ".4f", ""),
            figure(move.after, ".4f", ""),
        ]
        for move in sorted(moves, key=lambda move: not move.fails)
    ]
    title = f"Failed: {'; '.join(faults)}" if faults else f"Passed; {len(moves)} figures moved"
    return Table(title, ["Verdict", "Cell", "Metric", "Baseline", "Now"], rows, names=3)
