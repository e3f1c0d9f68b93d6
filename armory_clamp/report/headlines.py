"""A study's verdicts in words."""

from collections import defaultdict
from dataclasses import dataclass

from armory_clamp.evaluation.study_results import CLEAN, NONE, StudyResults
from armory_clamp.evaluation.verdict import Verdict
from armory_clamp.report.table import figure, interval_text


@dataclass(frozen=True)
class Headline:
    """`kept` is the worst case as a share of the undefended model's clean mAP."""

    name: str
    verdict: Verdict
    kept: float | None
    summary: str
    detail: str


def headlines(results: StudyResults) -> dict[str, list[Headline]]:
    """By threat model, with the undefended model last."""
    attacks, lines = {attack.name: attack for attack in results.attacks}, defaultdict(list)
    for verdict in sorted(results.verdicts, key=lambda verdict: verdict.defense == NONE):
        pixels = attacks[verdict.attacks[0]].patch_pixels
        lines[f"{verdict.threat} ({pixels:,.0f} pixels on average)"].append(_line(results, verdict))
    return lines


def _line(results: StudyResults, verdict: Verdict) -> Headline:
    bare, clean = (results.cell(defense, CLEAN) for defense in (NONE, verdict.defense))
    assert bare
    assert clean
    kept = (verdict.metrics.map or 0) / bare.metrics.map if bare.metrics.map else None
    summary = (
        f"Keeps {figure(kept, '.0%')} of the undefended clean mAP of "
        f"{figure(bare.metrics.map, '.3f')}, with up to {verdict.most_hallucinations:.1f} "
        f"hallucinations per frame ({clean.metrics.hallucinations_per_image:.1f} when clean)."
    )
    cells = (results.cell(verdict.defense, attack) for attack in verdict.attacks)
    judged = [c.attack for c in cells if c and c.course and c.course.converged is not None]
    converged = [name for name in judged if name not in verdict.unconverged]
    detail = f"95% interval: {interval_text(verdict.interval)}. "
    detail += f"Attacks: {len(verdict.attacks)}; set by {verdict.set_by}."
    if converged:
        detail += f" Converged: {', '.join(converged)}."
    if verdict.unconverged:
        detail += f" Still gaining, so give them more steps: {', '.join(verdict.unconverged)}."
    if not judged:
        detail += " Whether they converged was not measured."
    cell = results.cell(verdict.defense, verdict.attacks[0])
    if cell and cell.certified is not None:
        summary += f" In {cell.certified:.0%} of frames, no RGB patch at this site can matter."
    if verdict.detection_rate is not None:
        rate = next(d.false_alarm_rate for d in results.defenses if d.name == verdict.defense)
        summary += (
            f" Its alarm catches at least {verdict.detection_rate:.0%} of each attack's frames, at "
            f"a false-alarm rate of {figure(rate, '.0%')}; those frames count as clean."
        )
    name = "No defense" if verdict.defense == NONE else verdict.defense
    return Headline(name, verdict, kept, summary, detail)
