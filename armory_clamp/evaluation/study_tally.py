"""From a study's records, in any order, to its figures."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from armory_clamp.constraints import ColorAnomaly
from armory_clamp.defenses import DistributionClamp
from armory_clamp.evaluation.metrics import FrameScore, score_frame, summarise
from armory_clamp.evaluation.pixels import ALL, PixelsChanged, mean_changes
from armory_clamp.evaluation.plan import NONE, Plan
from armory_clamp.evaluation.records import Record
from armory_clamp.evaluation.study_results import Cell, DefenseSummary
from armory_clamp.frame import Frame


@dataclass(frozen=True, eq=False, slots=True)
class Outcome:
    """What is kept in memory of a record."""

    score: FrameScore
    patch_pixels: int
    pixels_changed: dict[str, PixelsChanged]


class StudyTally:
    def __init__(self, plan: Plan, cells: list[tuple[str, str]]) -> None:
        self.plan = plan
        ordered = sorted(cells, key=lambda cell: plan.defense_names.index(cell[0]))
        self.outcomes: dict[tuple[str, str], dict[int, Outcome]] = {cell: {} for cell in ordered}
        self._milliseconds: dict[str, list[float]] = defaultdict(list)
        self._training_pixels: dict[str, list[float]] = defaultdict(list)

    def add(self, index: int, frame: Frame, defense: str, attack: str, record: Record) -> None:
        score = score_frame(frame.objects, record.detections(), frame.crowds)
        outcome = Outcome(score, record.patch_pixels, record.pixels_changed)
        self.outcomes[defense, attack][index] = outcome
        self._milliseconds[defense].append(record.defense_ms)

    def add_training(self, defense: str, record: Record) -> None:
        if changed := record.pixels_changed.get(ALL):
            self._training_pixels[defense].append(changed.inside_patch + changed.outside_patch)

    def frames_finished(self) -> int:
        return len(set.intersection(*map(set, self.outcomes.values())))

    def cells(self) -> list[Cell]:
        return [
            _cell(defense, attack, [outcomes[index] for index in sorted(outcomes)])
            for (defense, attack), outcomes in self.outcomes.items()
            if outcomes
        ]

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


def _cell(defense: str, attack: str, outcomes: list[Outcome]) -> Cell:
    return Cell(
        defense=defense,
        attack=attack,
        frames=len(outcomes),
        metrics=summarise([outcome.score for outcome in outcomes]),
        patch_pixels=float(np.mean([outcome.patch_pixels for outcome in outcomes])),
        pixels_changed=mean_changes([outcome.pixels_changed for outcome in outcomes]),
    )


def _valid_bins(defense: Any) -> int | None:
    constraints = defense.profile.constraints if isinstance(defense, DistributionClamp) else ()
    return next((int(c.valid.sum()) for c in constraints if isinstance(c, ColorAnomaly)), None)
