"""From a study's records, in any order, to its figures."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from armory_clamp.constraints import ColorAnomaly
from armory_clamp.defenses import DistributionClamp
from armory_clamp.evaluation.course import Courses
from armory_clamp.evaluation.pixels import ALL, PixelsChanged, mean_changes
from armory_clamp.evaluation.plan import Plan
from armory_clamp.evaluation.records import Record
from armory_clamp.evaluation.study_results import CLEAN, NONE, AttackSummary, Cell, DefenseSummary
from armory_clamp.evaluation.verdict import Bootstrap, Verdict, judge, worst_attacks
from armory_clamp.frame import Frame
from armory_clamp.metrics import FrameScore, score_frame, summarise

Place = tuple[str, str]  # a defense and an attack


@dataclass(frozen=True, eq=False, slots=True)
class Outcome:
    """What is kept in memory of a record."""

    score: FrameScore
    patch_pixels: int
    pixels_changed: dict[str, PixelsChanged]
    certified: bool | None


class StudyTally:
    def __init__(self, plan: Plan, cells: list[Place]) -> None:
        self.plan = plan
        ordered = sorted(cells, key=lambda cell: plan.defense_names.index(cell[0]))
        self._outcomes: dict[Place, dict[int, Outcome]] = {cell: {} for cell in ordered}
        self._courses: dict[Place, Courses] = defaultdict(Courses)
        self._scenes: dict[int, str] = {}
        self._milliseconds: dict[str, list[float]] = defaultdict(list)
        self._training_pixels: dict[str, list[float]] = defaultdict(list)

    def add(self, index: int, frame: Frame, defense: str, attack: str, record: Record) -> None:
        score = score_frame(frame.objects, record.detections(), frame.crowds)
        outcome = Outcome(score, record.patch_pixels, record.pixels_changed, record.certified)
        self._outcomes[defense, attack][index] = outcome
        self._scenes[index] = frame.scene or frame.name
        self._milliseconds[defense].append(record.defense_ms)
        if record.trace:
            self._courses[defense, attack].add(record.trace)

    def add_training(self, defense: str, record: Record) -> None:
        if changed := record.pixels_changed.get(ALL):
            self._training_pixels[defense].append(changed.inside_patch + changed.outside_patch)

    def frames_finished(self) -> int:
        return len(set.intersection(*map(set, self._outcomes.values())))

    def scenes(self) -> int:
        return len(set(self._scenes.values()))

    def patch_pixels(self, attack: str) -> float:
        cells = (self._sorted(place) for place in self._outcomes if place[1] == attack)
        return float(np.mean([each.patch_pixels for each in next(cells, [])] or [0]))

    def cells(self) -> list[Cell]:
        return [self._cell(place) for place, outcomes in self._outcomes.items() if outcomes]

    def conclude(self, attacks: Sequence[AttackSummary]) -> tuple[list[Cell], list[Verdict]]:
        """Once every record is in: the cells with their intervals, and the worst cases."""
        bootstrap = Bootstrap([scene for _, scene in sorted(self._scenes.items())])
        drawn = {place: bootstrap.maps(self._scores(place)) for place in self._outcomes}
        cells = {
            place: self._cell(place).model_copy(update={"interval": bootstrap.interval(maps)})
            for place, maps in drawn.items()
        }
        groups: dict[tuple[str, str], list[str]] = defaultdict(list)
        threats = {attack.name: attack.threat for attack in attacks}
        for defense, attack in self._outcomes:
            if attack != CLEAN:
                groups[defense, threats[attack]].append(attack)
        verdicts, blind = [], {attack.name for attack in attacks if attack.access == "black"}
        for (defense, threat), names in groups.items():
            if defense not in (self.plan.defenses or [NONE]) and blind.issuperset(names):
                continue  # it only happened to get these, and they would make it look robust
            courses = {name: cells[defense, name].course for name in names}
            verdicts.append(
                judge(
                    defense,
                    threat,
                    {name: self._scores((defense, name)) for name in names},
                    [drawn[defense, name] for name in names],
                    bootstrap,
                    [name for name, c in courses.items() if c and c.converged is False],
                )
            )
        return list(cells.values()), verdicts

    def worst_frames(self, verdict: Verdict) -> list[tuple[int, str, float]]:
        """Each frame's index, its worst attack and the damage that added, the most first."""
        scores = {name: self._scores((verdict.defense, name)) for name in verdict.attacks}
        clean = self._scores((verdict.defense, CLEAN))
        frames = [
            (index, attack, scores[attack][index].damage - clean[index].damage)
            for index, attack in enumerate(worst_attacks(scores))
        ]
        return sorted(frames, key=lambda frame: -frame[2])

    def defenses(self, built: Mapping[str, Any], ids: Mapping[str, str]) -> list[DefenseSummary]:
        summaries = []
        for name in self.plan.defense_names:
            times, training = self._milliseconds[name], self._training_pixels[name]
            summaries.append(
                DefenseSummary(
                    name=name,
                    sha256=ids[name],
                    milliseconds=float(np.median(times)) if times and name != NONE else None,
                    valid_bins=_valid_bins(built.get(name)),
                    training_pixels=float(np.mean(training)) if training else None,
                )
            )
        return summaries

    def _sorted(self, place: Place) -> list[Outcome]:
        return [outcome for _, outcome in sorted(self._outcomes[place].items())]

    def _scores(self, place: Place) -> list[FrameScore]:
        return [outcome.score for outcome in self._sorted(place)]

    def _cell(self, place: Place) -> Cell:
        outcomes, scores = self._sorted(place), self._scores(place)
        proven = [outcome.certified for outcome in outcomes if outcome.certified is not None]
        return Cell(
            certified=float(np.mean(proven)) if proven else None,
            defense=place[0],
            attack=place[1],
            frames=len(outcomes),
            metrics=summarise(scores),
            damage=float(np.mean([score.damage for score in scores])),
            patch_pixels=float(np.mean([outcome.patch_pixels for outcome in outcomes])),
            pixels_changed=mean_changes([outcome.pixels_changed for outcome in outcomes]),
            course=self._courses[place].mean() if place in self._courses else None,
        )


def _valid_bins(defense: Any) -> int | None:
    constraints = defense.profile.constraints if isinstance(defense, DistributionClamp) else ()
    return next((int(c.valid.sum()) for c in constraints if isinstance(c, ColorAnomaly)), None)
