"""The unit of work: attack one frame, and score it under some defenses."""

import copy
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from art.defences.preprocessor.preprocessor import Preprocessor
from art.estimators.estimator import BaseEstimator

from armory_clamp.baselines import OnRGB
from armory_clamp.constraints.calibration import Pictures
from armory_clamp.defenses import DistributionClamp, with_defenses
from armory_clamp.errors import InputError
from armory_clamp.evaluation.pixels import PixelsChanged, count_changes, count_differences
from armory_clamp.evaluation.plan import CLEAN, NONE, AttackEntry, DefenseEntry
from armory_clamp.evaluation.records import Patch, Record
from armory_clamp.frame import Frame
from armory_clamp.models import dense
from armory_clamp.models.adapted import relabelled
from armory_clamp.models.chain import DefenseChain, Layout
from armory_clamp.randomness import seeded


@dataclass(frozen=True, eq=False)
class Job:
    """`keys` holds the key of the record to make for each defense. They share one patch.

    That is `made`'s, if given, or else is made against the first defense.
    """

    index: int
    frame: Frame
    attack: str
    keys: dict[str, str]
    made: Record | None = None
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
    sees_depth = entry.depth or isinstance(defense, DistributionClamp | OnRGB)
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

    @property
    def device(self) -> torch.device:
        return getattr(self.estimator, "device", torch.device("cpu"))

    def defended(self, defense: str) -> BaseEstimator:
        """With a copy of the defense, so that no state passes from one frame to the next."""
        own = self.estimator.preprocessing_defences or ()
        added = [] if defense == NONE else [copy.deepcopy(self.defenses[defense])]
        return with_defenses(self.estimator, [*own, *added])

    def attack(self, name: str, estimator: BaseEstimator) -> Any:
        return self.attacks[name].build(f"attacks.{name}", estimator)

    def run(self, job: Job) -> Iterator[tuple[str, Record]]:
        made = job.made or self._make(job, next(iter(job.keys)))
        levels = made.patch.on(job.frame.levels())
        site = job.frame.site
        footprint = site.footprint() if site else np.zeros(levels.shape[:2], bool)
        for defense, key in job.keys.items():
            scored = self._score(self.defended(defense), levels, footprint, job.detects)
            yield defense, Record(key=key, patch=made.patch, **scored)

    def _make(self, job: Job, defense: str) -> Record:
        frame, clean = job.frame, job.frame.levels()
        if job.attack == CLEAN:
            return Record(key="")
        if frame.site is None:
            raise InputError(f"{frame.name}: has no patch site; run with --skip-attack")
        attack = self.attack(job.attack, self.defended(defense))
        layout, x = Layout.of(self.estimator), _tensor(clean)
        y = [vars(frame.objects)] if self.attacks[job.attack].use_label else None
        with seeded(zlib.crc32(clean.tobytes())):
            attacked = attack.generate(
                x=layout.array(x), y=y, y_patch_metadata=[frame.site.to_metadata()]
            )
        return Record(key="", patch=Patch.between(clean, _levels(layout.tensor(attacked, x))))

    @torch.no_grad()
    def _score(
        self, estimator: BaseEstimator, levels: np.ndarray, footprint: np.ndarray, detects: bool
    ) -> dict[str, Any]:
        chain, x = DefenseChain(estimator), _tensor(levels).to(self.device)
        seed = zlib.crc32(levels.tobytes())  # not one that the attack could have trained on
        began = time.perf_counter()
        defended, moved = chain(x, seed)
        scored: dict[str, Any] = {
            "defense_ms": (time.perf_counter() - began) * 1000,
            "patch_pixels": footprint.sum(),
            "pixels_changed": _pixels_changed(estimator, levels, defended, footprint),
        }
        if not detects:
            return scored
        found = dense.detect(dense.without_preprocessing(chain.detector), defended, seed)
        found["boxes"] = moved.back(found["boxes"])
        found = relabelled(found, chain.adapted.our_label) if chain.adapted else found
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


def _tensor(levels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(levels[None] / np.float32(255)).permute(0, 3, 1, 2)


def _levels(x: torch.Tensor) -> np.ndarray:
    return (x[0].clamp(0, 1) * 255).round().byte().permute(1, 2, 0).cpu().numpy()
