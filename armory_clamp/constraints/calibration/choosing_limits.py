"""Fitting the default's parts on RGB, the mask and the bound on crowding, to clean frames."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from armory_clamp._support.threads import ordered_map
from armory_clamp.constraints import Crowding, PatchMask
from armory_clamp.constraints.calibration.clean_cost import CleanFrames, strictest
from armory_clamp.constraints.calibration.fitting import Budget
from armory_clamp.constraints.pipeline import painted_over
from armory_clamp.frame import Detections, Frame, mean_in_boxes, middle_thirds
from armory_clamp.metrics import CONFIDENT

_THRESHOLDS = (30, 9, 4, 2, 1, 0.5, 0, -0.5, -1, -1.5, -2, -2.5, -3)
_LIMITS = (256, 64, 32, 16, 11, 8, 6, 5, 4, 3.5, 3, 2.5, 2)
# Times the budget's share of pixels. More is allowed where the cost in accuracy is measured too.
_MASK_PIXELS, _MASK_PIXELS_WITH_A_DETECTOR = 5, 50
# Of the budgets: for the mask, and for both parts, since other frames will cost more than these.
_MASK_SHARE, _SPENT = 0.4, 0.75
_LIMIT_FROM_ONE_FRAME = 13  # a few frames may well lack a crowd that others hold
_LABEL_SCORE = 0.95


def choose_mask(
    clean: CleanFrames, budget: Budget, weights: Path | None
) -> tuple[PatchMask, float, list[Detections] | None]:
    """The strictest that keeps the budget, the share of pixels that it flags, and what is found.

    Only a detector and labels can show that one which is stricter than as trained does no harm.
    """
    unfitted = PatchMask(
        spares_objects=any(frame.depth for frame in clean.frames),
        weights=weights and weights.expanduser().resolve(),
    )
    logits = list(ordered_map(lambda frame: unfitted.logits(frame.rgb), clean.frames))

    def flagged(mask: PatchMask) -> Iterator[tuple[Frame, np.ndarray]]:
        for frame, own in zip(clean.frames, logits, strict=True):
            yield frame, mask.regions(own, frame.rgb.shape[:2], frame.depth)

    def share_of(mask: PatchMask) -> float:
        shares = np.bincount(clean.sources, [flags.mean() for _, flags in flagged(mask)])
        return float((shares / np.bincount(clean.sources).clip(1)).max())

    is_measured = clean.detect and clean.is_labelled
    allowed = _MASK_PIXELS_WITH_A_DETECTOR if is_measured else _MASK_PIXELS

    def spares(mask: PatchMask) -> bool:
        erased = np.concatenate([_erased(*each) for each in flagged(mask)])
        few = erased.sum() <= _MASK_SHARE * budget.objects * len(erased)
        return bool(few and share_of(mask) <= allowed * budget.pixels)

    ladder = [
        unfitted.model_copy(update={"threshold": each})
        for each in _THRESHOLDS
        if each >= 0 or is_measured
    ]
    # Detecting is slow, so it starts from the strictest that the pixels allow.
    for mask in ladder[ladder.index(strictest(ladder, spares)) :: -1]:
        if not clean.detect:
            return mask, share_of(mask), None
        found = clean.found_in([painted_over(mask, f.rgb, own)[0] for f, own in flagged(mask)])
        if clean.cost(found) <= _MASK_SHARE * budget.accuracy:
            break
    return mask, share_of(mask), found


def choose_crowding(
    clean: CleanFrames, found: list[Detections] | None, budget: Budget
) -> Crowding | None:
    """The strictest that keeps the budget, for what a detector `found` or else for the labels.

    None if there are neither, since a crowd could then not be told from an attack.
    """
    seen = found or list(map(_as_detections, clean.frames))
    if not (confident := sum(np.count_nonzero(each.scores > CONFIDENT) for each in seen)):
        return None
    shapes = [frame.rgb.shape for frame in clean.frames]

    def is_affordable(limit: float) -> bool:
        limited = list(map(Crowding(limit=limit).limit_in, seen, shapes, strict=True))
        left = sum(np.count_nonzero(each.scores > CONFIDENT) for each in limited)
        spares_crowds = confident - left <= budget.objects * confident
        return bool(
            spares_crowds and not (found and clean.cost(limited) > _SPENT * budget.accuracy)
        )

    least = _LIMIT_FROM_ONE_FRAME / len(clean.frames) ** 0.5
    return Crowding(limit=strictest([each for each in _LIMITS if each >= least], is_affordable))


def _erased(frame: Frame, flags: np.ndarray) -> np.ndarray:
    """For each object, whether most of its middle is flagged."""
    middles = middle_thirds(frame.objects.boxes).clip(0, flags.shape[::-1] * 2)
    return mean_in_boxes(flags.view(np.uint8), middles) > 0.5


def _as_detections(frame: Frame) -> Detections:
    scores = np.full(len(frame.objects.labels), _LABEL_SCORE)
    return Detections.of(vars(frame.objects) | {"scores": scores}, frame.classes)
