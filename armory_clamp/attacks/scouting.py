"""A quick guess at the best places for a patch, from nothing but how the defense behaves."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, product, zip_longest

import cv2
import numpy as np
import torch
from torch.nn import functional
from torchvision.ops import nms

from armory_clamp.attacks import goals
from armory_clamp.attacks.harm import Harm
from armory_clamp.attacks.places import Kind, Place, open_pixels, squares_of
from armory_clamp.attacks.threats import with_board
from armory_clamp.defenses.defended import Defended
from armory_clamp.defenses.view import View
from armory_clamp.frame import Detections, Frame, Objects, box_areas, mean_in_boxes
from armory_clamp.metrics import FrameScore, score_frame

_TRIAL_BOXES, _FEW_BOXES, _TRIAL_BOARDS = 6000, 100, 40
_GRAIN, _CONTRAST = 3, 0.08  # faint enough not to be taken for a patch
_APART = 0.2  # the most IoU between two places
_FLOOR = 0.02  # so that a measure which is zero everywhere leaves the choice to the others


def shortlist(
    frame: Frame,
    detector: Defended,
    kinds: Sequence[Kind],
    side: int,
    count: int,
    rng: np.random.Generator,
) -> list[Place]:
    """Up to `count` places that lie apart, the likeliest first, with the kinds in turn.

    A place is promising if the defense lets detail through there, and believes boxes there. If it
    disbelieves a flood anywhere, places among many objects and places among none take turns.
    """
    view = View.of_frame(frame, detector.device)
    passed = _detail_passed(view, detector, rng)
    if is_fused := len(proposed := goals.proposed(detector, view)) > 0:
        believed = _undecided(proposed, passed.shape, side)
    else:
        believed = _boxes_believed(view, detector, side, rng)
    aims = [believed] if believed.any() or is_fused else _crowds_and_clearings(frame, side)
    ranked = []
    for aim, kind in product(aims, kinds):
        squares, shown = squares_of(frame, kind, side), open_pixels(frame, kind)
        promise = box_areas(squares) * rng.uniform(0.9, 1, len(squares))
        for measure in (passed, aim):
            promise *= mean_in_boxes(shown * (measure + np.float32(_FLOOR)), squares)
        kept = nms(torch.from_numpy(squares).double(), torch.from_numpy(promise).double(), _APART)
        places = [
            _place(kind, square) for square in squares[kept[: max(count, _TRIAL_BOARDS)].numpy()]
        ]
        if kind == "board" and is_fused:
            places = _by_harm(frame, detector, places)
        ranked.append(places[:count])
    return list(dict.fromkeys(filter(None, chain(*zip_longest(*ranked)))))[:count]


def _crowds_and_clearings(frame: Frame, side: int) -> list[np.ndarray]:
    """HxW maps in 0-1: where a flood would drag the most objects down, and where it would none."""
    boxes = frame.objects.boxes
    under, near = (
        _density(boxes, np.ones(len(boxes)), frame.rgb.shape[:2], reach)
        for reach in (side, 2 * side)
    )
    return [under**3, (near < 1e-3).astype(np.float32)]


def _by_harm(frame: Frame, detector: Defended, boards: list[Place]) -> list[Place]:
    """A board misleads a depth model whatever is printed on it, so each is tried blank."""

    def score(frame: Frame) -> FrameScore:
        view = View.of_frame(frame, detector.device)
        with detector.seeded(0):
            found = detector.run(
                view, lambda _: goals.as_detections(frame.objects, detector.classes)
            )
        return score_frame(frame.objects, found, frame.crowds)

    harm = Harm(score(frame), len(detector.classes))
    return sorted(boards, key=lambda each: -harm(score(with_board(frame, each.site(frame)))))


def _undecided(proposed: Detections, shape: tuple[int, ...], side: int) -> np.ndarray:
    """HxW in 0-1: how near to boxes that the defense proposes by itself, but is unsure of."""
    return _density(proposed.boxes, proposed.scores * (1 - proposed.scores), shape, side // 2)


def _density(
    boxes: np.ndarray, weights: np.ndarray, shape: tuple[int, ...], side: int
) -> np.ndarray:
    """HxW in 0-1: the weight of the boxes whose centres lie in a square around each pixel."""
    sums = np.zeros(shape, np.float32)
    centres = ((boxes[:, :2] + boxes[:, 2:]) / 2).clip(0, np.subtract(shape[::-1], 1))
    np.add.at(sums, tuple(centres[:, ::-1].T.astype(int)), weights)
    sums = cv2.blur(sums, (side, side)).clip(0)
    return sums / max(float(sums.max()), 1e-12)


def _place(kind: Kind, square: np.ndarray) -> Place:
    left, top, right, bottom = square.tolist()
    return Place(kind=kind, x=(left + right - 1) / 2, y=(top + bottom - 1) / 2, side=right - left)


@torch.no_grad()
def _detail_passed(view: View, detector: Defended, rng: np.random.Generator) -> np.ndarray:
    """HxW in 0-1: how much of a faint grain reaches the detector."""
    height, width = view.rgb.shape[2:]
    signs = rng.choice([-1, 1], (1, 1, -(-height // _GRAIN), -(-width // _GRAIN)))
    grain = functional.interpolate(view.rgb.new_tensor(signs), scale_factor=_GRAIN)
    grain = grain[..., :height, :width] * _CONTRAST
    lighter, darker = (
        _first_shown(replace(view, rgb=(view.rgb + each).clamp(0, 1)), detector)
        for each in (grain, -grain)
    )
    if lighter is None or darker is None or {lighter.shape, darker.shape} != {view.rgb.shape}:
        return np.ones((height, width), np.float32)
    kept = ((lighter - darker) / (2 * grain)).mean(dim=1)[0].cpu().numpy()
    return cv2.blur(kept, (3 * _GRAIN,) * 2).clip(0, 1)


def _first_shown(view: View, detector: Defended) -> torch.Tensor | None:
    shown = []

    def record(each: View) -> Detections:
        shown.append(each.rgb)
        return goals.as_detections(Objects(), detector.classes)

    with detector.seeded(0):
        detector.run(view, record)
    return shown[0] if shown else None


def _boxes_believed(
    view: View, detector: Defended, side: int, rng: np.random.Generator
) -> np.ndarray:
    """HxW in 0-1: how many small false boxes the defense would report, of each class.

    All zero if it disbelieves them for being so many.
    """
    size, classes = np.array(view.rgb.shape[:1:-1]), detector.classes
    cells = side / np.exp(rng.uniform(np.log(2), np.log(6), _TRIAL_BOXES))
    tried = goals.scattered(rng.uniform(0, size, (_TRIAL_BOXES, 2)), cells, classes, size, rng)
    kept = goals.reported(detector, view, tried)
    few = goals.reported(detector, view, tried.where(slice(_FEW_BOXES)))
    if np.isin(few.boxes.sum(axis=1), kept.boxes.sum(axis=1)).sum() < len(few) / 10:
        kept = kept[:0]
    centres = ((kept.boxes[:, :2] + kept.boxes[:, 2:]) / 2).clip(0, size - 1).astype(int)
    # Classes are pooled into three at most. The root rewards a place that lets each through.
    roots = np.zeros(size[::-1], np.float32)
    for group in range(min(3, len(classes))):
        counts = np.zeros_like(roots)
        own = np.isin(kept.labels, list(classes)[group::3])
        np.add.at(counts, tuple(centres[own, ::-1].T), 1)
        roots += np.sqrt(cv2.blur(counts, (side // 2,) * 2).clip(0))
    return roots**2 / max(float(roots.max()) ** 2, 1e-12)
