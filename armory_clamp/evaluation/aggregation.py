"""From a study's records, in any order, to its figures."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from armory_clamp._support.files import decoded
from armory_clamp._support.sampling import spread
from armory_clamp.certificate import WorstCase, certified_map, worst_case
from armory_clamp.classes import Classes
from armory_clamp.constraints.pipeline import ALL
from armory_clamp.evaluation.convergence import TraceSums
from armory_clamp.evaluation.pixels import PixelsChanged, mean_changes
from armory_clamp.evaluation.plan import Plan
from armory_clamp.evaluation.progress import Place
from armory_clamp.evaluation.records import Record
from armory_clamp.evaluation.study_results import CLEAN, NONE, AttackSummary, Cell, DefenseSummary
from armory_clamp.evaluation.verdict import Bootstrap, Spot, Verdict, judge, worst_attacks
from armory_clamp.frame import Frame
from armory_clamp.metrics import FrameScore, score_frame, summarise

_MOST_SPOTS = 200


@dataclass(frozen=True, eq=False, slots=True)
class Outcome:
    """What is kept in memory of a record."""

    score: FrameScore
    patch_pixels: int
    pixels_changed: dict[str, PixelsChanged]
    certified: bool | None
    alarm: float | None
    spot: Spot | None
    worst_case: WorstCase | None


class Aggregator:
    """Keeps what the figures need of each record. `thresholds` holds each alarm's, by defense."""

    def __init__(self, plan: Plan, cells: list[Place], classes: Classes) -> None:
        self.plan, self.classes = plan, classes
        self.thresholds: dict[str, float] = {}
        ordered = sorted(cells, key=lambda cell: plan.defense_names.index(cell[0]))
        self._outcomes: dict[Place, dict[int, Outcome]] = {cell: {} for cell in ordered}
        self._traces: dict[Place, TraceSums] = defaultdict(TraceSums)
        self._scenes: dict[int, str] = {}
        self._milliseconds: dict[str, list[float]] = defaultdict(list)
        self._training_pixels: dict[str, list[float]] = defaultdict(list)

    def add(self, index: int, frame: Frame, defense: str, attack: str, record: Record) -> None:
        score = score_frame(
            frame.objects, record.detections(self.classes), frame.crowds, self.plan.coco_ap
        )
        promise = record.certificate
        outcome = Outcome(
            score,
            record.patch_pixels,
            record.pixels_changed,
            record.certified,
            record.alarm,
            _spot(frame, record),
            worst_case(promise, frame.objects, frame.crowds) if promise else None,
        )
        self._outcomes[defense, attack][index] = outcome
        self._scenes[index] = frame.scene or frame.name
        self._milliseconds[defense].append(record.defense_ms)
        if record.trace:
            self._traces[defense, attack].add(record.trace)

    def add_training(self, defense: str, record: Record) -> None:
        if changed := record.pixels_changed.get(ALL):
            self._training_pixels[defense].append(changed.inside_patch + changed.outside_patch)

    def choose_thresholds(self, defenses: Sequence[str]) -> None:
        """For each alarm, the lowest that keeps the false-alarm rate on the clean frames."""
        for name in defenses:
            scores = [each.alarm for each in self._sorted((name, CLEAN)) if each.alarm is not None]
            if scores:
                allowed = int(self.plan.false_alarm_rate * len(scores))
                self.thresholds[name] = sorted(scores, reverse=True)[allowed]

    def is_finished(self, index: int) -> bool:
        """Whether every record of this frame is in."""
        return all(index in outcomes for outcomes in self._outcomes.values())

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
        by_name = {attack.name: attack for attack in attacks}
        within = {attack.threat: attack.within for attack in attacks}
        for defense, attack in self._outcomes:
            if attack != CLEAN:
                for threat in filter(None, [by_name[attack].within, by_name[attack].threat]):
                    groups[defense, threat].append(attack)
        verdicts, blind = [], {attack.name for attack in attacks if attack.access == "black"}
        for (defense, threat), names in groups.items():
            if defense not in (self.plan.defenses or [NONE]) and blind.issuperset(names):
                continue  # it only happened to get these, and they would make it look robust
            if threat in within.values() and not any(by_name[n].picks_place for n in names):
                continue  # fixed sites alone say nothing of a patch anywhere
            own = [cells[defense, name] for name in names]
            scores = {name: self._uncaught((defense, name)) for name in names}
            maps = [drawn[defense, name] for name in names]
            if defense in self.thresholds:
                maps = list(map(bootstrap.maps, scores.values()))
            gaining = [c.attack for c in own if c.course and c.course.converged is False]
            verdict, winners = judge(
                defense, threat, scores, maps, bootstrap, gaining, self.classes
            )
            rates = [cell.alarm_rate for cell in own if cell.alarm_rate is not None]
            # If no patch at these sites can matter in any frame, what was measured is also proven.
            is_proven = all(cell.certified == 1 for cell in own)
            outcomes = {name: self._sorted((defense, name)) for name in names}
            pooled = [outcomes[name][at] for at, name in enumerate(winners)]
            bound = self._certified_map([*outcomes.values(), pooled])
            sampled = (outcomes[winners[at]][at].spot for at in spread(len(winners), _MOST_SPOTS))
            more = {
                "within": within.get(threat),
                "spots": list(filter(None, sampled)),
                "detection_rate": min(rates, default=None),
                "certified_map": verdict.metrics.map if is_proven else bound,
            }
            verdicts.append(verdict.model_copy(update=more))
        return list(cells.values()), verdicts

    def worst_frames(self, verdict: Verdict) -> list[tuple[int, str, float]]:
        """Each frame's index, its worst attack and the damage that added, the most first."""
        scores = {name: self._uncaught((verdict.defense, name)) for name in verdict.attacks}
        clean = self._scores((verdict.defense, CLEAN))
        frames = [
            (index, attack, scores[attack][index].damage - clean[index].damage)
            for index, attack in enumerate(worst_attacks(scores))
        ]
        return sorted(frames, key=lambda frame: -frame[2])

    def completed(self, defense: DefenseSummary) -> DefenseSummary:
        """With what the records tell of the defense."""
        name = defense.name
        times, training = self._milliseconds[name], self._training_pixels[name]
        measured = {
            "milliseconds": float(np.median(times)) if times and name != NONE else None,
            "training_pixels": float(np.mean(training)) if training else None,
            "alarm_threshold": self.thresholds.get(name),
            "false_alarm_rate": self.plan.false_alarm_rate if name in self.thresholds else None,
        }
        return defense.model_copy(update=measured)

    def _certified_map(self, pools: list[list[Outcome]]) -> float | None:
        """The least over these sets of frames, which differ in depth only where boards stand."""
        if not all(each.worst_case for pool in pools for each in pool):
            return None
        cases = ([each.worst_case for each in pool if each.worst_case] for pool in pools)
        bounds = [certified_map(each, self.classes) for each in cases]
        return min((bound for bound in bounds if bound is not None), default=None)

    def _success_rate(self, place: Place) -> float | None:
        clean, attacked = self._outcomes[place[0], CLEAN], self._outcomes[place]
        pairs = [(clean[i].score.found, attacked[i].score.found) for i in attacked if i in clean]
        found = sum(int(before.sum()) for before, _ in pairs)
        lost = sum(int((before & ~after).sum()) for before, after in pairs)
        return lost / found if found and place[1] != CLEAN else None

    def _alarms(self, place: Place) -> list[bool]:
        """Whether the alarm rang in each frame. It is empty for a defense without one."""
        if (threshold := self.thresholds.get(place[0])) is None:
            return []
        return [each.alarm is not None and each.alarm > threshold for each in self._sorted(place)]

    def _uncaught(self, place: Place) -> list[FrameScore]:
        """The frames' scores, with the clean frame's wherever an alarm caught the attack."""
        scores, clean = self._scores(place), self._scores((place[0], CLEAN))
        for index in np.flatnonzero(self._alarms(place)):
            scores[index] = clean[index]
        return scores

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
            alarm_rate=float(np.mean(rang)) if (rang := self._alarms(place)) else None,
            success_rate=self._success_rate(place),
            metrics=summarise(scores, self.classes),
            damage=float(np.mean([score.damage for score in scores])),
            patch_pixels=float(np.mean([outcome.patch_pixels for outcome in outcomes])),
            pixels_changed=mean_changes([outcome.pixels_changed for outcome in outcomes]),
            course=self._traces[place].mean() if place in self._traces else None,
        )


def _spot(frame: Frame, record: Record) -> Spot | None:
    """None if the patch changed nothing."""
    height, width = frame.rgb.shape[:2]
    if place := record.place:
        return Spot(kind=place.kind, x=round(place.x / width, 3), y=round(place.y / height, 3))
    if not record.patch.pictures:
        return None
    rows, columns = decoded(record.patch.pictures[0]).shape[:2]
    x, y = record.patch.left + columns / 2, record.patch.top + rows / 2
    return Spot(kind="fixed", x=round(x / width, 3), y=round(y / height, 3))
