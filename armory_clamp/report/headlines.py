"""A study's verdicts in words."""

from collections import defaultdict
from dataclasses import dataclass

from armory_clamp.evaluation.study_results import CLEAN, NONE, StudyResults
from armory_clamp.evaluation.verdict import Verdict
from armory_clamp.report.table import figure, interval_text


@dataclass(frozen=True)
class Headline:
    """`kept` is the worst case as a share of the undefended model's clean mAP.

    `parts` holds the verdicts for each kind of place, if the patch may be anywhere.
    """

    name: str
    verdict: Verdict
    kept: float | None
    summary: str
    detail: str
    limits: str
    parts: list[Verdict]


def headlines(results: StudyResults) -> dict[str, list[Headline]]:
    """By threat model, the widest first, and in each with the undefended model last.

    A kind of place that the attacker picked from has no headline, but a fixed site has.
    """
    attacks, lines = {attack.name: attack for attack in results.attacks}, defaultdict(list)
    order = list(dict.fromkeys(each.threat for each in in_order(results)))
    for verdict in sorted(
        results.verdicts, key=lambda v: (order.index(v.threat), v.defense == NONE)
    ):
        if not (verdict.within and attacks[verdict.attacks[0]].picks_place):
            lines[verdict.threat].append(_line(results, verdict))
    pixels = {
        threat: max(attacks[name].patch_pixels for line in own for name in line.verdict.attacks)
        for threat, own in lines.items()
    }
    return {
        f"{threat} ({pixels[threat]:,.0f} pixels on average)": lines[threat] for threat in lines
    }


def in_order(results: StudyResults) -> list[Verdict]:
    """By defense, with the parts of a threat model straight after it."""
    defenses = [defense.name for defense in results.defenses]
    wholes = list(dict.fromkeys(each.within or each.threat for each in results.verdicts))
    return sorted(
        results.verdicts,
        key=lambda v: (
            defenses.index(v.defense),
            wholes.index(v.within or v.threat),
            bool(v.within),
        ),
    )


def worst_case_text(verdict: Verdict) -> str:
    """The figure, which an inconclusive verdict gives only as a bound."""
    text = figure(verdict.metrics.map, ".3f")
    return f"inconclusive (at most {text})" if verdict.inconclusive else text


def verdict_lines(results: StudyResults) -> list[str]:
    """For a terminal: each headline, with its reasons for doubt and its limits."""
    lines = []
    for line in (line for own in headlines(results).values() for line in own):
        verdict, clean = line.verdict, results.cell(line.verdict.defense, CLEAN)
        lines.append(
            f"{line.name}, under {verdict.threat}: worst-case mAP {worst_case_text(verdict)}, "
            f"from {figure(clean.metrics.map if clean else None, '.3f')}."
        )
        if verdict.certified_map is not None:
            lines.append(f"  Certified: at least {verdict.certified_map:.3f}, given the depth.")
        if verdict.inconclusive:
            lines.append(f"  Inconclusive: {'; '.join(verdict.inconclusive)}.")
        lines.append(f"  {line.limits}")
    return lines


def caption(results: StudyResults) -> str:
    """The frames, steps and caveats that every figure of the study rests on."""
    steps = sorted({attack.steps for attack in results.attacks if attack.steps})
    text = f"{results.frames} frames in {results.scenes} scenes of {results.data.name}; "
    text += f"detector {results.detector.name}; "
    text += (
        f"attacks of {' or '.join(map(str, steps))} steps." if steps else "no attack took steps."
    )
    if not results.complete or results.shortened_by:
        text += " This is not the whole evaluation."
    if readers := [defense.name for defense in results.defenses if defense.reads_depth]:
        text += f" Defenses that read depth: {', '.join(readers)}."
    for line in (line for own in headlines(results).values() for line in own):
        verdict = line.verdict
        text += f" {line.name}, under {verdict.threat}: "
        if verdict.inconclusive:
            text += f"inconclusive ({'; '.join(verdict.inconclusive)}); "
        text += f"not tried: {_not_tried(verdict)}."
    return f"{text} A stronger attack may lower any figure."


def _not_tried(verdict: Verdict) -> str:
    return ", ".join(verdict.not_tried) or "other places"  # version 1 had only fixed sites


def _line(results: StudyResults, verdict: Verdict) -> Headline:
    bare, clean = (results.cell(defense, CLEAN) for defense in (NONE, verdict.defense))
    assert bare
    assert clean
    kept = (verdict.metrics.map or 0) / bare.metrics.map if bare.metrics.map else None
    summary = (
        f"{'These attacks left' if verdict.inconclusive else 'Keeps'} {figure(kept, '.0%')} of the "
        f"undefended clean mAP of {figure(bare.metrics.map, '.3f')}, with up to "
        f"{verdict.most_hallucinations:.1f} hallucinations per frame "
        f"({clean.metrics.hallucinations_per_image:.1f} when clean)."
    )
    cells = [cell for name in verdict.attacks if (cell := results.cell(verdict.defense, name))]
    proven = [cell.certified for cell in cells if cell.certified is not None]
    if len(proven) == len(cells):
        summary += f" In {min(proven):.0%} of frames, no RGB patch at this site can matter."
    elif verdict.certified_map is not None:
        summary += f" Given the depth, no RGB can take it below {verdict.certified_map:.3f}."
    defense = next(each for each in results.defenses if each.name == verdict.defense)
    if verdict.detection_rate is not None:
        summary += (
            f" Its alarm catches at least {verdict.detection_rate:.0%} of each attack's frames, at "
            f"a false-alarm rate of {figure(defense.false_alarm_rate, '.0%')}; those frames count "
            "as clean."
        )
    judged = [cell.attack for cell in cells if cell.course and cell.course.converged is not None]
    detail = f"95% interval: {interval_text(verdict.interval)}. "
    detail += f"Attacks: {len(verdict.attacks)}; set by {verdict.set_by}."
    if converged := [name for name in judged if name not in verdict.unconverged]:
        detail += f" Converged: {', '.join(converged)}."
    if verdict.unconverged:
        detail += f" Still gaining, so give them more steps: {', '.join(verdict.unconverged)}."
    if not judged:
        detail += " Whether they converged was not measured."
    limits = f"Not tried: {_not_tried(verdict)}."
    if defense.reads_depth:
        limits = f"It reads depth. {limits}"
    parts = [
        v for v in results.verdicts if (v.defense, v.within) == (verdict.defense, verdict.threat)
    ]
    name = "No defense" if verdict.defense == NONE else verdict.defense
    return Headline(name, verdict, kept, summary, detail, limits, parts)
