"""What each verdict is worth: why it is inconclusive, and what was not tried."""

from collections.abc import Iterator
from dataclasses import dataclass

from armory_clamp.evaluation.diagnostics import BLIND, UNHARMED
from armory_clamp.evaluation.study_results import CLEAN, NONE, AttackSummary, Cell, StudyResults
from armory_clamp.evaluation.verdict import FEWEST_SCENES, Verdict

# With this share of its own clean mAP gone, a defense has failed, however weak the attacks were.
_BROKEN = 0.5
_TIGHT = 0.8  # the share of the worst case that is certified
_FEWEST_STEPS = 10
_MOST = 0.5  # of the frames
_IN_THE_RUNNING = 0.1  # of clean mAP, above the worst case
_ON_ATTACKS = ("white box outdone", "less from more", "alarm without a gradient")


def with_doubts(results: StudyResults) -> StudyResults:
    """With `inconclusive` and `not_tried` filled in for each verdict."""
    cases = [_Case(results, verdict) for verdict in results.verdicts]
    verdicts = [
        case.verdict.model_copy(
            update={"inconclusive": list(case.reasons()), "not_tried": list(case.not_tried())}
        )
        for case in cases
    ]
    return results.model_copy(update={"verdicts": verdicts})


@dataclass(frozen=True)
class _Case:
    results: StudyResults
    verdict: Verdict

    def reasons(self) -> Iterator[str]:
        results, verdict = self.results, self.verdict
        if results.scenes < FEWEST_SCENES:
            yield f"too few scenes ({results.scenes}, of the {FEWEST_SCENES} needed)"
        if self._map(NONE, CLEAN) < BLIND:
            yield "the detector finds next to nothing, even without a patch"
        if verdict.certified_map and verdict.certified_map >= _TIGHT * (verdict.metrics.map or 0):
            return  # no attack could do much more
        adaptive = [(attack, cell) for attack, cell in self._tried() if self._adapts(attack)]
        moving = [(attack, cell) for attack, cell in adaptive if _moved(cell)]
        if not adaptive:
            yield "too few attacks: none followed the gradient of what it attacked"
        elif not moving:
            yield "the attacks were too weak: their steps did not change the patch"
        elif (verdict.metrics.map or 0) > _BROKEN * self._map(verdict.defense, CLEAN):
            yield from self._reasons_it_only_seems_to_hold(moving)

    def not_tried(self) -> Iterator[str]:
        attacks = [attack for attack, _ in self._tried()]
        is_anywhere = any(a.anywhere or a.within == self.verdict.threat for a in attacks)
        if not is_anywhere:
            yield "other places"
        others = (v for v in self.results.verdicts if v.defense == self.verdict.defense)
        by_name = {attack.name: attack for attack in self.results.attacks}
        summary = next(d for d in self.results.defenses if d.name == self.verdict.defense)
        if summary.reads_depth and not any(attack.moves_depth for attack in attacks):
            apart = any(by_name[name].moves_depth for other in others for name in other.attacks)
            yield "moving depth (see its own verdict)" if apart else "moving depth"
        yield "more or larger patches"
        yield "the physical world"

    def _reasons_it_only_seems_to_hold(
        self, moving: list[tuple[AttackSummary, Cell]]
    ) -> Iterator[str]:
        verdict = self.verdict
        steps = [attack.steps for attack, _ in moving]
        if None not in steps and (most := max(filter(None, steps))) < _FEWEST_STEPS:
            yield f"the attacks were too weak: they ended by step {most}"
        if sum(attack.aims for attack, _ in moving) < 2:
            yield "too few attacks: only one followed the gradient"
        if reason := self._weakness():
            yield reason
        near = (verdict.metrics.map or 0) + _IN_THE_RUNNING * self._map(verdict.defense, CLEAN)
        least = min(cell.metrics.map or 0 for _, cell in moving)
        gaining = [
            attack.name
            for attack, cell in moving
            if attack.name in verdict.unconverged and (cell.metrics.map or 0) <= max(near, least)
        ]
        if gaining:
            yield f"the attacks were still gaining ({', '.join(gaining)})"
        kinds = {each.kind for each in self.results.findings if each.defense == verdict.defense}
        yield from (f"the attacks were misled ({kind})" for kind in _ON_ATTACKS if kind in kinds)

    def _weakness(self) -> str | None:
        """A defense holds against nothing, unless the bare detector falls to such attacks."""
        bare = [each for each in self.results.verdicts if each.defense == NONE]
        verdict = self.verdict
        own = [each for each in bare if each.threat == verdict.threat]
        wider = [each for each in bare if each.threat == verdict.within]
        if not (references := own or wider or bare):
            return "the attacks were never tried on the undefended detector"
        least = min(each.metrics.map or 0 for each in references)
        if least > UNHARMED * self._map(NONE, CLEAN):
            return f"the attacks were too weak: the undefended detector kept an mAP of {least:.3f}"
        return None

    def _adapts(self, attack: AttackSummary) -> bool:
        bare = self.verdict.defense == NONE
        return attack.access == "white" or (bare and attack.access == "transfer")

    def _tried(self) -> Iterator[tuple[AttackSummary, Cell]]:
        for attack in self.results.attacks:
            cell = self.results.cell(self.verdict.defense, attack.name)
            if cell and attack.name in self.verdict.attacks:
                yield attack, cell

    def _map(self, defense: str, attack: str) -> float:
        cell = self.results.cell(defense, attack)
        return (cell.metrics.map or 0) if cell else 0


def _moved(cell: Cell) -> bool:
    """Someone else's attack leaves no trace, and is taken at its word."""
    course = cell.course
    return course is None or course.moved is None or course.moved > _MOST
