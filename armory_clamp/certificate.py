"""What a defense can promise of its detections, and the least mAP that follows from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from pydantic import Field

from armory_clamp._support.settings import Settings
from armory_clamp.classes import Classes
from armory_clamp.frame import Detections, Objects, box_iou
from armory_clamp.metrics import IOU, FrameScore, score_frame, share_in_crowds, summarise


class Certificate(Settings):
    """A promise about one frame, whatever its RGB and whatever the detector reports.

    Each of `boxes` is reported once, under its label, with a score from `lowest` to `highest`.
    No other box scores over its label's entry in `ceilings`. A label without one has no limit.
    """

    boxes: list[tuple[float, float, float, float]] = Field(default=[])
    labels: list[int] = Field(default=[])
    lowest: list[float] = Field(default=[])
    highest: list[float] = Field(default=[])
    ceilings: dict[int, float] = Field(default={})

    def detections(self, classes: Classes) -> Detections:
        """Its boxes, at their highest scores."""
        return Detections.of(dict(self) | {"scores": self.highest}, classes)


@dataclass(frozen=True, eq=False)
class WorstCase:
    """A frame's certified boxes, matched with its objects as badly as they can be."""

    score: FrameScore
    ceilings: dict[int, float]


def worst_case(
    certificate: Certificate, objects: Objects, crowds: Objects | None = None
) -> WorstCase:
    """One box for each object is a hit, at its lowest. All others are false, at their highest.

    `docs/fusion.md` proves that no ranking does worse.
    """
    found, lowest = certificate.detections({}), np.array(certificate.lowest, np.float32)
    iou = box_iou(found.boxes, objects.boxes) * (found.labels[:, None] == objects.labels)
    could_hit, hits = (iou >= IOU).any(axis=1), np.zeros(len(found), bool)
    surest_first = np.argsort(-lowest, kind="stable")
    if len(able := surest_first[could_hit[surest_first]]):
        favourites = iou[able, ::-1].argmax(axis=1)  # matching breaks ties towards the last
        hits[able[np.unique(favourites, return_index=True)[1]]] = True
    counted = could_hit | (share_in_crowds(found, crowds or Objects()) < IOU)
    scores = np.where(hits, lowest, found.scores)
    matches = {"labels": found.labels[counted], "scores": scores[counted], "hits": hits[counted]}
    return WorstCase(replace(score_frame(objects, found[:0]), **matches), certificate.ceilings)


def certified_map(frames: Sequence[WorstCase], classes: Classes) -> float | None:
    """A lower bound on their mAP. None if they hold no object."""
    ceilings = np.full(max(classes) + 1, np.inf, np.float32)
    for label in classes:
        ceilings[label] = max(frame.ceilings.get(label, np.inf) for frame in frames)
    scores = []
    for score in (frame.score for frame in frames):
        # At or under its ceiling, a box may be outranked by any number of false ones.
        kept = score.scores > ceilings[score.labels]
        scores.append(
            replace(
                score, labels=score.labels[kept], scores=score.scores[kept], hits=score.hits[kept]
            )
        )
    return summarise(scores, classes).map
