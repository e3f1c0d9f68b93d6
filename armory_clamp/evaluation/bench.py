"""The unit of work: attack one frame, and score it under some defenses."""

import copy
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from art.defences.preprocessor.preprocessor import Preprocessor
from art.estimators.estimator import BaseEstimator

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import decoded, encoded
from armory_clamp._support.seeds import seeded
from armory_clamp.attacks.loop import PatchAttack
from armory_clamp.baselines import Baseline, OnRGB, Oracle
from armory_clamp.constraints.calibration.calibrate import Pictures
from armory_clamp.defenses import DistributionClamp, active_clamps
from armory_clamp.evaluation.pixels import PixelsChanged, count_changes, count_differences
from armory_clamp.evaluation.plan import AttackEntry, DefenseEntry
from armory_clamp.evaluation.records import Patch, Record
from armory_clamp.evaluation.study_results import CLEAN, NONE
from armory_clamp.frame import Frame
from armory_clamp.models import dense
from armory_clamp.models.chain import DefenseChain, Layout
from armory_clamp.models.defended import with_defenses


@dataclass(frozen=True, eq=False)
class Job:
    """`keys` holds the key of the record to make for each defense. They share one patch.

    That is `made`'s, if given, or else is made against the first defense, from the
    picture in `universal` if there is one.
    """

    index: int
    frame: Frame
    attack: str
    keys: dict[str, str]
    made: Record | None = None
    universal: Record | None = None
    detects: bool = True


def build_defense(name: str, entry: DefenseEntry, fit_on: Sequence[Pictures]) -> Preprocessor:
    section = f"defenses.{name}"
    kind = entry.find(section)
    is_clamp = isinstance(kind, type) and issubclass(kind, DistributionClamp)
    unfitted = is_clamp and fit_on and not {"profile", "fit_on"} & set(entry.kwargs)
    defense = entry.build(section, **({"fit_on": fit_on} if unfitted else {}))
    if not isinstance(defense, Preprocessor):
        raise InputError(f"{section}: {entry.name} is not an ART Preprocessor")
    if not defense.apply_predict:
        raise InputError(f"{section}: needs `apply_predict` to be true, or it would never run")
    sees_depth = entry.depth or isinstance(defense, DistributionClamp | Baseline)
    return defense if sees_depth else OnRGB(defense)


class Bench:
    """A detector with a study's defenses and attacks. It can be sent to another machine."""

    def __init__(
        self,
        estimator: BaseEstimator,
        defenses: Mapping[str, Preprocessor],
        attacks: Mapping[str, AttackEntry],
    ) -> None:
        self.estimator, self.defenses, self.attacks = estimator, defenses, attacks
        # Kept, so that a user's class travels with the bench.
        self._attack_kinds = {
            name: entry.find(f"attacks.{name}") for name, entry in attacks.items()
        }

    @property
    def device(self) -> torch.device:
        return getattr(self.estimator, "device", torch.device("cpu"))

    def move_to(self, device: torch.device) -> None:
        detector = DefenseChain(self.estimator).detector
        if isinstance(detector.model, torch.nn.Module):
            detector._device = device
            detector.model.to(device)

    def defended(self, defense: str, footprint: np.ndarray | None = None) -> BaseEstimator:
        """With a copy of the defense, so that no state passes from one frame to the next."""
        own = self.estimator.preprocessing_defences or ()
        added = [] if defense == NONE else [copy.deepcopy(self.defenses[defense])]
        if added and isinstance(added[0], Oracle):
            added[0].knowing(np.zeros((1, 1), bool) if footprint is None else footprint)
        return with_defenses(self.estimator, [*own, *added])

    def attack(self, name: str, estimator: BaseEstimator) -> Any:
        return self.attacks[name].call(self._attack_kinds[name], f"attacks.{name}", estimator)

    def run(self, job: Job) -> Iterator[tuple[str, Record]]:
        frame, footprint = self._staged(job.frame, job.attack)
        first = next(iter(job.keys))
        made = Record(key="") if job.attack == CLEAN else job.made
        made = made or self._make(job, frame, self.defended(first, footprint))
        levels = made.patch.on(job.frame.levels())
        for defense, key in job.keys.items():
            estimator = self.defended(defense, None if job.attack == CLEAN else footprint)
            scored = self._score(estimator, levels, footprint, job.detects)
            # A shared patch's trace tells of the defense that it was made against alone.
            trace = made.trace if defense == first and not job.made else None
            yield defense, Record(key=key, patch=made.patch, trace=trace, **scored)

    def fit_universal(self, name: str, defense: str, frames: Sequence[Frame], key: str) -> Record:
        """A record whose patch is the picture itself."""
        attack, layout = self.attack(name, self.defended(defense)), Layout.of(self.estimator)
        frames = [self._staged(frame, name)[0] for frame in frames]
        x = [layout.array(_tensor(frame.levels()))[0] for frame in frames]
        trace = attack.fit(x, *self._labels_and_sites(name, frames))
        return Record(key=key, patch=Patch(pictures=[encoded(attack.patch)]), trace=trace)

    @torch.no_grad()
    def explain(
        self, frame: Frame, defense: str, attack: str, levels: np.ndarray
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The RGB that the detector was shown, and what each constraint replaced."""
        footprint = self._staged(frame, attack)[1]
        estimator = self.defended(defense, footprint)
        masks: dict[str, np.ndarray] = {}
        shown, moved = DefenseChain(estimator)(_tensor(levels), _scoring_seed(levels))
        for clamp in active_clamps(estimator):
            for replacement in clamp.explain(levels[None])[1][0]:
                masks[replacement.kind] = replacement.changed() | masks.get(replacement.kind, False)
        back = np.column_stack([np.diag(moved.scale[:2]), moved.shift[:2]])
        rgb = np.ascontiguousarray(_levels(shown[:, :3]))
        return cv2.warpAffine(rgb, back, footprint.shape[::-1], flags=cv2.WARP_INVERSE_MAP), masks

    def _staged(self, frame: Frame, attack: str) -> tuple[Frame, np.ndarray]:
        frame = frame if attack == CLEAN else self.attacks[attack].threat.staged(frame)
        return frame, frame.site.footprint() if frame.site else np.zeros(frame.rgb.shape[:2], bool)

    def _labels_and_sites(self, attack: str, frames: Sequence[Frame]) -> tuple[Any, Any]:
        labels = [vars(frame.objects) for frame in frames]
        sites = [frame.site.to_metadata() for frame in frames if frame.site]
        return labels if self.attacks[attack].use_label else None, sites

    def _make(self, job: Job, staged: Frame, estimator: BaseEstimator) -> Record:
        attack, clean = self.attack(job.attack, estimator), staged.levels()
        layout, x = Layout.of(self.estimator), _tensor(clean)
        y, sites = self._labels_and_sites(job.attack, [staged])
        if job.universal:
            attack.patch = decoded(job.universal.patch.pictures[0]).copy()
        if isinstance(attack, PatchAttack):
            attacked, (trace,) = attack.generate_with_traces(layout.array(x), y, sites)
        else:
            with seeded(zlib.crc32(clean.tobytes())):
                attacked, trace = attack.generate(layout.array(x), y, y_patch_metadata=sites), None
        patch = Patch.between(job.frame.levels(), _levels(layout.tensor(attacked, x)))
        return Record(key="", patch=patch, trace=job.universal.trace if job.universal else trace)

    @torch.no_grad()
    def _score(
        self, estimator: BaseEstimator, levels: np.ndarray, footprint: np.ndarray, detects: bool
    ) -> dict[str, Any]:
        chain, x = DefenseChain(estimator), _tensor(levels).to(self.device)
        seed = _scoring_seed(levels)
        began = time.perf_counter()
        defended, moved = chain(x, seed)
        scored: dict[str, Any] = {
            "defense_ms": (time.perf_counter() - began) * 1000,
            "patch_pixels": footprint.sum(),
            "pixels_changed": _pixels_changed(estimator, levels, defended, footprint),
        }
        scored["certified"] = _is_certified(estimator, levels, footprint)
        if not detects:
            return scored
        found = dense.detect(dense.without_preprocessing(chain.detector), defended, seed)
        found = chain.reported(x, found, moved)
        return scored | {name: values.tolist() for name, values in found.items()}


def _pixels_changed(
    estimator: BaseEstimator, levels: np.ndarray, defended: torch.Tensor, footprint: np.ndarray
) -> dict[str, PixelsChanged]:
    defense = (estimator.preprocessing_defences or [None])[-1]
    if isinstance(defense, DistributionClamp):
        return count_changes(defense.explain(levels[None])[1][0], footprint)
    if defense is None or defended.shape[2:] != footprint.shape:
        return {}
    return count_differences(levels[..., :3], _levels(defended[:, :3]), footprint)


def _is_certified(
    estimator: BaseEstimator, levels: np.ndarray, footprint: np.ndarray
) -> bool | None:
    """Whether no RGB in the footprint could matter. None for a defense that proves nothing."""
    first = (estimator.preprocessing_defences or [None])[0]
    mask = first.certified(levels[None]) if isinstance(first, DistributionClamp) else None
    return None if mask is None else bool(mask[0][footprint].all())


def _scoring_seed(levels: np.ndarray) -> int:
    """It depends on the finished patch, so no attack can have trained on this draw."""
    return zlib.crc32(levels.tobytes())


def _tensor(levels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(levels[None] / np.float32(255)).permute(0, 3, 1, 2)


def _levels(x: torch.Tensor) -> np.ndarray:
    return (x[0].clamp(0, 1) * 255).round().byte().permute(1, 2, 0).cpu().numpy()
