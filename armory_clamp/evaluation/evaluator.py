"""The unit of work: attack one frame, and score it under some defenses."""

import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
import torch

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import decoded, encoded
from armory_clamp.attacks.base import Staged, Winner
from armory_clamp.attacks.places import Place
from armory_clamp.attacks.scouting import shortlist
from armory_clamp.attacks.threats import enforce
from armory_clamp.defenses.base import Defense
from armory_clamp.defenses.defended import Defended, detect_in
from armory_clamp.defenses.view import View, to_levels
from armory_clamp.evaluation.parts import ThreatenedAttack
from armory_clamp.evaluation.pixels import count_changes
from armory_clamp.evaluation.records import Patch, Record
from armory_clamp.evaluation.study_results import CLEAN, NONE
from armory_clamp.frame import Detections, Frame


@dataclass(frozen=True, eq=False)
class Task:
    """One patch in one frame, and in `keys` the key of the record to make for each defense.

    made_against: the defense that the patch is made against. Only its record has the trace.
    made: a record that already holds the patch.
    fitted: a record that holds a universal attack's picture.
    """

    index: int
    frame: Frame
    attack: str
    keys: dict[str, str]
    made_against: str = NONE
    made: Record | None = None
    fitted: Record | None = None
    alarm_threshold: float | None = None
    detects: bool = True


@dataclass(frozen=True)
class Evaluator:
    """A detector with a study's defenses and attacks. It can be sent to another machine."""

    detector: Defended
    defenses: Mapping[str, Defense]
    attacks: Mapping[str, ThreatenedAttack]

    def run(self, task: Task) -> Iterator[tuple[str, Record]]:
        """Each of the task's records, with the name of its defense."""
        made = Record(key="") if task.attack == CLEAN else task.made or self._make_patch(task)
        staged = self._staged(task.frame, task.attack, made.place)
        footprint = _footprint(staged)
        attacked = task.frame.with_levels(made.patch.on(task.frame.levels()))
        told = np.zeros_like(footprint) if task.attack == CLEAN else footprint
        # A proof for one site says nothing of moved depth, or of the other places on offer.
        moves_depth = staged.site and staged.site.depth_bound and task.attack != CLEAN
        certifiable = not (moves_depth or made.place)
        for defense, key in task.keys.items():
            scored = _score(self.defended(defense, told), attacked, footprint, task.detects)
            if not certifiable:
                scored["certified"] = None
            if moves_depth:
                scored["certificate"] = None
            trace = made.trace if defense == task.made_against else None
            yield (
                defense,
                Record(key=key, patch=made.patch, place=made.place, trace=trace, **scored),
            )

    def defended(
        self, defense: str, footprint: np.ndarray, alarm_threshold: float | None = None
    ) -> Defended:
        """The detector behind a fresh copy of a defense, for a frame with this patch."""
        defenses = [*self.detector.defenses, *([] if defense == NONE else [self.defenses[defense]])]
        fresh = [each.for_frame(footprint) for each in defenses]
        return Defended(self.detector.detector, fresh, alarm_threshold)

    def fit_patch(self, attack: str, defense: str, frames: Sequence[Frame], key: str) -> Record:
        """A record whose patch is a universal attack's picture itself."""
        entry, detector = self.attacks[attack], self.defended(defense, np.zeros((1, 1), bool))
        frames = [entry.threat.staged(frame) for frame in frames]
        patch, trace = entry.attack.fit_patch(frames, detector, list(map(entry.target, frames)))
        return Record(key=key, patch=Patch(pictures=[encoded(patch)]), trace=trace)

    @torch.no_grad()
    def explain(
        self, frame: Frame, defense: str, attack: str, record: Record
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The HxWx3 RGB that the detector was shown, and masks of what the defense changed."""
        footprint = _footprint(self._staged(frame, attack, record.place))
        attacked = frame.with_levels(record.patch.on(frame.levels()))
        detector = self.defended(defense, footprint)
        view, seed = View.of_frame(attacked, detector.device), _scoring_seed(attacked)
        with detector.seeded(seed):
            shown = detector.preprocess(view)
        with detector.seeded(seed):
            masks = detector.changes(view)
        back = np.column_stack([np.diag(shown.transform.scale[:2]), shown.transform.shift[:2]])
        size = footprint.shape[::-1]
        return cv2.warpAffine(to_levels(shown.rgb), back, size, flags=cv2.WARP_INVERSE_MAP), masks

    def _staged(self, frame: Frame, attack: str, place: Place | None = None) -> Frame:
        return frame if attack == CLEAN else self.attacks[attack].threat.staged(frame, place)

    def _make_patch(self, task: Task) -> Record:
        entry = self.attacks[task.attack]
        picture = decoded(task.fitted.patch.pictures[0]) if task.fitted else None
        places: dict[Staged, Place | None] = {}
        for place in self._places(task):
            frame = self._staged(task.frame, task.attack, place)
            detector = self.defended(task.made_against, _footprint(frame), task.alarm_threshold)
            places[Staged(frame, detector)] = place
        first = next(iter(places))
        if entry.threat.is_searched:
            won = entry.attack.perturb_best(list(places), entry.target(first.frame), picture)
        else:
            target = entry.target(first.frame)
            won = Winner(first, *entry.attack.perturb(first.frame, first.detector, target, picture))
        try:
            patch = Patch.between(task.frame.levels(), enforce(won.staged.frame, won.levels))
        except InputError as error:
            raise InputError(
                f"attacks.{task.attack}: left its threat model in {task.frame.name}: {error}"
            ) from None
        trace = task.fitted.trace if task.fitted else won.trace
        return Record(key="", patch=patch, place=places[won.staged], trace=trace)

    def _places(self, task: Task) -> Sequence[Place | None]:
        """Those that the attack may pick from. None stands for its threat's own site."""
        frame, entry = task.frame, self.attacks[task.attack]
        if not entry.threat.is_searched:
            return [None]
        detector = self.defended(task.made_against, np.zeros(frame.rgb.shape[:2], bool))
        kinds, side = entry.threat.kinds(frame.depth is not None), entry.threat.side(frame)
        rng = np.random.default_rng(zlib.crc32(frame.rgb.tobytes()))
        return shortlist(
            frame, detector, kinds, side, max(entry.attack.places, 2 * len(kinds)), rng
        )


def _footprint(frame: Frame) -> np.ndarray:
    return frame.site.footprint() if frame.site else np.zeros(frame.rgb.shape[:2], bool)


@torch.no_grad()
def _score(
    detector: Defended, frame: Frame, footprint: np.ndarray, detects: bool
) -> dict[str, Any]:
    """A record's fields for what the defended detector makes of a frame."""
    # A new `Depth`, so that no work which a defense has kept for the old one shortens its time.
    frame = replace(frame, depth=frame.depth and replace(frame.depth))
    view, seed = View.of_frame(frame, detector.device), _scoring_seed(frame)
    scored: dict[str, Any] = {"patch_pixels": footprint.sum()}
    if detects:
        began, timed = time.perf_counter(), _Timed(detector)
        with detector.seeded(seed):
            found = detector.run(view, timed)
            alarm = detector.alarm(view, found)
        scored["defense_ms"] = (time.perf_counter() - began - timed.first_call_seconds) * 1000
        scored["alarm"] = None if alarm is None else alarm.item()
        scored |= {name: values.tolist() for name, values in found.as_dict().items()}
        scored["certificate"] = detector.certificate(view)
    with detector.seeded(seed):
        scored["pixels_changed"] = count_changes(detector.changes(view), footprint)
        mask = detector.certified_mask(view)
    return scored | {"certified": None if mask is None else bool(mask[footprint].all())}


class _Timed:
    """The bare detector. Its first call is no cost of the defense's, but any further one is."""

    def __init__(self, defended: Defended) -> None:
        self.detector, self.first_call_seconds = defended.detector, 0.0

    def __call__(self, view: View) -> Detections:
        began = time.perf_counter()
        found = detect_in(self.detector, view)
        self.first_call_seconds = self.first_call_seconds or time.perf_counter() - began
        return found


def _scoring_seed(frame: Frame) -> int:
    """It depends on the finished patch, so no attack can have trained on this draw."""
    return zlib.crc32(frame.levels().tobytes())
