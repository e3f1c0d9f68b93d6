"""Our reimplementation of ObjectSeeker (Xiang et al., 2023), without its certificate."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components

from armory_clamp._support.errors import InputError
from armory_clamp.constraints.calibration.clean_cost import CleanFrames, strictest
from armory_clamp.constraints.calibration.selection import FitOn
from armory_clamp.defenses.base import Defense, Inner
from armory_clamp.defenses.baselines.masking import tuning_frames
from armory_clamp.defenses.view import View
from armory_clamp.frame import Detections, box_areas, box_intersections
from armory_clamp.models.detector import Detector

_PUBLISHED = 0.8
_PLAIN_SHARE = 0.75  # of the threshold: the score from which a plain box prunes others
_COVERED, _SAME_OBJECT = 0.6, 0.9  # shares of a box's area
_LADDER = (1, 0.999, 0.99, 0.97, 0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3)


class ObjectSeeker(Defense):
    """Also detects with either side of `lines` lines per axis blacked out, and adds what is new.

    threshold: the score that such a box needs. Unless it is given, it is tuned on `fit_on` to cost
        `for_detector` at most `clean_cost` of mAP, or is the published one.
    """

    is_deterministic = keeps_gradients_local = True

    def __init__(
        self,
        *,
        lines: int = 30,
        threshold: float | None = None,
        fit_on: FitOn | None = None,
        for_detector: Detector | None = None,
        clean_cost: float = 0.02,
    ) -> None:
        if lines < 1:
            raise InputError(f"ObjectSeeker: lines must be at least 1, not {lines}")
        self.lines, self.threshold = lines, _PUBLISHED if threshold is None else threshold
        if threshold is None and (clean := tuning_frames(self, fit_on, for_detector)):
            self._tune(clean, clean_cost)

    def detect(self, detector: Inner, view: View) -> Detections:
        def shown(mask: np.ndarray) -> Detections:
            return detector.detect(view.rgb * torch.from_numpy(mask).to(view.rgb))

        plain = detector.detect(view)
        return merged(plain, self._masked(shown, view.rgb.shape[2:]), self.threshold)

    def _masked(
        self, shown: Callable[[np.ndarray], Detections], shape: tuple[int, ...]
    ) -> Detections:
        return Detections.joined([shown(mask) for mask in half_planes(shape, self.lines)])

    def _tune(self, clean: CleanFrames, clean_cost: float) -> None:
        masked = [
            self._masked(
                lambda mask, frame=frame: clean.detect(
                    replace(frame, rgb=frame.rgb * mask[..., None])
                ),  # type: ignore[misc]
                frame.rgb.shape[:2],
            )
            for frame in clean.frames
        ]

        def is_affordable(threshold: float) -> bool:
            found = [merged(clean.bare(at), own, threshold) for at, own in enumerate(masked)]
            return clean.cost(found) <= clean_cost

        self.threshold = strictest(_LADDER, is_affordable)


def half_planes(shape: tuple[int, ...], lines: int) -> Iterator[np.ndarray]:
    """Bool masks of what is kept, which broadcast to HxW: one for each side of each line."""
    for places, length in zip(np.ogrid[: shape[0], : shape[1]], shape, strict=True):
        for line in range(1, lines + 1):
            is_before = places < length * line // (lines + 1)
            yield from (is_before, ~is_before)


def merged(plain: Detections, masked: Detections, threshold: float) -> Detections:
    """`plain`, and one box around each cluster of `masked` boxes that no sure plain box covers."""
    masked, sure = masked[masked.scores > threshold], plain[plain.scores > _PLAIN_SHARE * threshold]
    masked = masked[~(_covered(masked, sure) > _COVERED).any(axis=1)]
    count, clusters = connected_components(_covered(masked, masked) > _SAME_OBJECT, directed=False)
    parts = [plain]
    for own in (masked[clusters == cluster] for cluster in range(count)):
        box = np.r_[own.boxes[:, :2].min(axis=0), own.boxes[:, 2:].max(axis=0)]
        parts.append(replace(own[[own.scores.argmax()]], boxes=box[None]))
    return Detections.joined(parts)


def _covered(found: Detections, by: Detections) -> np.ndarray:
    """NxM: the share of each box's area that lies in each other box of its class."""
    shares = box_intersections(found.boxes, by.boxes) / box_areas(found.boxes).clip(1e-12)[:, None]
    return shares * (found.labels[:, None] == by.labels)
