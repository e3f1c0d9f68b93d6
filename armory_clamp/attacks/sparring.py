"""Quick and varied attacks on single frames, whose patches a learnt mask is trained on."""

from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator

from armory_clamp._support.seeds import child_seed
from armory_clamp.attacks.objectives import Flooding
from armory_clamp.attacks.ranking import Outranking
from armory_clamp.attacks.universal import UniversalPatch
from armory_clamp.defenses.defended import Defended
from armory_clamp.defenses.view import View
from armory_clamp.frame import Frame, Objects
from armory_clamp.metrics import score_frame
from armory_clamp.site import SQUARE, PatchSite

_PART = 224  # the side of the part of a frame that a patch is made in
_LEAST_DAMAGE = 0.5  # beyond a grey square's


def patch_in_one_frame(
    frame: Frame, detector: Defended, start: np.ndarray | None, rng: Generator
) -> np.ndarray | None:
    """An hxwx3 uint8 patch that invents or hides objects, or None if it does no harm.

    Without a `start`, it may begin as what it covers.
    """
    size, boxes = np.array(frame.rgb.shape[1::-1]), frame.objects.boxes
    side, centre = rng.uniform(50, 110), rng.uniform(0.15 * size, 0.85 * size)
    objectives: list[Any] = ["hallucinate", "hallucinate", Flooding(int(rng.choice([1, 2, 24])))]
    large = boxes[(boxes[:, 2:] - boxes[:, :2]).min(axis=1) > 35]
    if len(large) and rng.random() < 0.5:
        low, high = rng.choice(large).reshape(2, 2)
        side, centre = min(side, 0.6 * (high - low).min()), (low + high) / 2
        objectives += ["hide", "relabel", Outranking()]
    frame, centre = _part_of(frame, centre)
    site = PatchSite(np.rint(centre + side * SQUARE), np.ones(frame.rgb.shape[:2], bool))
    if start is None and rng.random() < 0.25:
        start = cv2.getRectSubPix(frame.rgb, (round(side),) * 2, centre.tolist())
    attack = UniversalPatch(
        objective=objectives[rng.integers(len(objectives))],
        size=max(8, round(side)),
        max_iter=40,
        learning_rate=rng.choice([0.08, 0.15, 0.3]),
        cell=int(rng.integers(20, 50)),
        start=start,
        backward="bypass",
        keep="last",
        evasion=np.exp(rng.uniform(-1, 1)),
        resolution=rng.choice([1, 1.5, 2, 2, 3, 5]),
        grey=start is None and rng.random() < 0.15,
        total_variation=rng.choice([0, 0.5, 3]),
        noise=rng.choice([0, 0, 0.04]),
        brightness_range=(1, 1),
        pose=0,
        printability=0,
        seed=child_seed(rng),
    )
    frame, bare = replace(frame, site=site), Defended(detector.detector)
    patch, _ = attack.fit_patch([frame], detector, [frame.objects])

    def damage(picture: np.ndarray) -> float:
        attacked = frame.with_levels(attack.perturb(frame, bare, None, picture)[0])
        found = bare.report(View.of_frame(attacked, bare.device), 0)
        return score_frame(frame.objects, found, frame.crowds).damage

    return patch if damage(patch) - damage(np.full_like(patch, 128)) >= _LEAST_DAMAGE else None


def _part_of(frame: Frame, centre: np.ndarray) -> tuple[Frame, np.ndarray]:
    """Its RGB around `centre`, which is far quicker to attack, and where the centre then is."""
    size = np.minimum(frame.rgb.shape[1::-1], _PART)
    corner = (centre - size / 2).clip(0, frame.rgb.shape[1::-1] - size).astype(int)
    (left, top), (right, bottom) = corner, corner + size
    boxes = (frame.objects.boxes - np.tile(corner, 2)).clip(0, np.tile(size, 2))
    objects = Objects.of(boxes, frame.objects.labels).where(
        (boxes[:, 2:] > boxes[:, :2] + 4).all(1)
    )
    rgb = np.ascontiguousarray(frame.rgb[top:bottom, left:right])
    return Frame(frame.name, rgb, None, objects, classes=frame.classes), centre - corner
