"""What the engine needs of an attack, ours or not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Protocol, Self

import numpy as np
import torch

from armory_clamp.attacks.harm import Harm
from armory_clamp.attacks.trace import Trace
from armory_clamp.datasets.placement import object_pixels
from armory_clamp.defenses.defended import Defended
from armory_clamp.defenses.view import View
from armory_clamp.frame import Frame, Objects
from armory_clamp.metrics import FrameScore, score_frame

Access = Literal["white", "transfer", "black"]

_FRAMES_AT_ONCE_ON_A_GPU = 4


@dataclass(frozen=True)
class Budget:
    """What a study allows every attack.

    steps: for an attack that sets no number of its own.
    one_step: only try the set-up, as `--check` does.
    moves_depth: the threat model lets it move depth.
    examples: gives up to so many of the fitting frames, if there are any.
    """

    steps: int | None = None
    one_step: bool = False
    moves_depth: bool = False
    examples: Callable[[int], list[Frame]] = lambda count: []


@dataclass(frozen=True, eq=False)
class Staged:
    """A frame with one possible site in it, and the defended detector for that site."""

    frame: Frame
    detector: Defended

    @cached_property
    def is_on_an_object(self) -> bool:
        """Whether the patch would cover part of one."""
        site = self.frame.site
        return bool(site and object_pixels(self.frame)[site.footprint()].any())


@dataclass(frozen=True, eq=False)
class Winner:
    """The site at which an attack did the most harm, and the attacked frame's `levels`."""

    staged: Staged
    levels: np.ndarray
    trace: Trace | None


class Attack(Protocol):
    """Makes a patch for a frame, at the frame's site."""

    @property
    def access(self) -> Access:
        """Whose gradients it uses: the defended detector's, the bare one's, or none."""

    @property
    def steps(self) -> int | None:
        """How many steps it takes, if known."""

    @property
    def ignores_defenses(self) -> bool:
        """Whether the patch is the same under every defense, so that a study can share it."""

    @property
    def moves_depth(self) -> bool:
        """Whether its settings ask it to move depth."""

    @property
    def batch_size(self) -> int | None:
        """How many frames it wants attacked at once, if it says."""

    @property
    def fitting_frames(self) -> int:
        """How many frames `fit_patch` wants. It is 0 unless one patch serves all frames."""

    @property
    def aims(self) -> int:
        """How many objectives and box sizes it tries in each frame."""

    @property
    def places(self) -> int:
        """How many sites it tries, where the attacker picks the place."""

    def within(self, budget: Budget) -> Self:
        """A copy that keeps to `budget`, and holds no estimator."""

    def fit_patch(
        self, frames: Sequence[Frame], detector: Defended, targets: Sequence[Objects | None]
    ) -> tuple[np.ndarray, Trace]:
        """One hxwx3 uint8 patch for all frames, if `fitting_frames` is not 0."""

    def perturb(
        self,
        frame: Frame,
        detector: Defended,
        target: Objects | None,
        patch: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Trace | None]:
        """The attacked frame's `levels`.

        target: the true objects or, for a targeted attack, those that it should make appear.
        patch: what `fit_patch` made.
        """

    def perturb_best(
        self, staged: Sequence[Staged], target: Objects | None, patch: np.ndarray | None = None
    ) -> Winner:
        """`perturb`, at whichever of these sites in one frame suits it best."""


def most_harmful(
    attack: Attack, staged: Sequence[Staged], target: Objects | None, patch: np.ndarray | None
) -> Winner:
    """Run `attack` in full at each site, and keep the result that would lower mAP the most."""

    def score(frame: Frame, detector: Defended) -> FrameScore:
        found = detector.report(View.of_frame(frame, detector.device), 0)
        return score_frame(frame.objects, found, frame.crowds)

    harm = Harm(score(staged[0].frame, staged[0].detector), len(staged[0].detector.classes))
    tried = (
        Winner(each, *attack.perturb(each.frame, each.detector, target, patch)) for each in staged
    )
    return max(
        tried,
        key=lambda each: harm(
            score(each.staged.frame.with_levels(each.levels), each.staged.detector)
        ),
    )


def frames_at_once(batch_size: int | None, device: torch.device) -> int:
    """How many frames to attack side by side: `batch_size`, or what suits the device."""
    return batch_size or (_FRAMES_AT_ONCE_ON_A_GPU if device.type == "cuda" else 1)
