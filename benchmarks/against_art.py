"""mAP under our patch and under ART's, with equal steps, on the same sites and frames"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from art.attacks import evasion
from art.estimators.object_detection import PyTorchObjectDetector

from armory_clamp import attacks
from armory_clamp._support.seeds import seeded
from armory_clamp.attacks.catalogue import CATALOGUE
from armory_clamp.attacks.runs import heats
from armory_clamp.datasets.placement import choose_site
from armory_clamp.datasets.selection import load_data
from armory_clamp.frame import Frame, Objects
from armory_clamp.metrics import score_frame, summarise
from armory_clamp.models.detector import Detector
from armory_clamp.models.estimator import as_estimator
from armory_clamp.models.loading import load_detector
from armory_clamp.models.relabelled import RelabelledDetector
from benchmarks import NO_DATA, real_data, train_detectors

SIDE = 100
SCORED_ON = {
    "yolo-fastest-1.1": "carla-rgbd/eval",
    "retinanet": "carla-rgb/eval",
    "yolo": "carla-rgb/eval",
}


@dataclass(frozen=True)
class Trial:
    """One frame and an upright site in it, since ART's patches cannot be tilted."""

    frame: Frame
    detector: Detector
    estimator: PyTorchObjectDetector
    steps: int

    @property
    def x(self) -> np.ndarray:
        return self.frame.rgb.transpose(2, 0, 1)[None].copy() / np.float32(255)

    @property
    def corner(self) -> tuple[int, int]:
        """Left and top."""
        centre = choose_site(self.frame, SIDE).corners.mean(axis=0)
        return round(centre[0] - SIDE / 2), round(centre[1] - SIDE / 2)

    def labels(self, targeted: bool) -> list[dict[str, np.ndarray]]:
        """The objects that are there or, as a target, nine false ones on the patch."""
        objects, known = self.frame.objects, list(self.detector.classes)
        if targeted:
            corners = np.mgrid[:3, :3].reshape(2, -1).T * SIDE / 3 + self.corner
            objects = Objects.of(np.hstack([corners, corners + SIDE / 3]), np.resize(known, 9))
        kept = np.isin(objects.labels, known)
        scores = np.ones(kept.sum(), np.float32)
        return [{"boxes": objects.boxes[kept], "labels": objects.labels[kept], "scores": scores}]

    def settings(self, learning_rate: float) -> dict[str, Any]:
        shared = {"patch_shape": (3, SIDE, SIDE), "max_iter": self.steps, "verbose": False}
        return shared | {"learning_rate": learning_rate, "batch_size": 1}


def ours(trial: Trial, name: str) -> np.ndarray:
    """One of the catalogue's attacks, with its own settings."""
    entry, square = CATALOGUE[name], np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * (SIDE - 1)
    attack = getattr(attacks, entry["name"])(trial.detector, backward="own", **entry["kwargs"])
    attack.set_params(max_iter=_affordable(trial.steps, attack.aims))
    x, site = trial.x.transpose(0, 2, 3, 1), {"gs_coords": square + trial.corner}
    return attack.generate(x, trial.labels(False), [site]).transpose(0, 3, 1, 2)


def _affordable(gradients: int, entrants: int) -> int:
    """The longest race in which all entrants together take no more than so many gradients."""

    def cost(steps: int) -> int:
        ends, fields = zip(*heats(steps), strict=True)
        return int(np.diff([0, *ends, steps]) @ np.minimum([entrants, *fields], entrants))

    return max(steps for steps in range(gradients + 1) if cost(steps) <= gradients)


def adversarial_patch(trial: Trial, learning_rate: float, targeted: bool = False) -> np.ndarray:
    upright = {"rotation_max": 0.0, "patch_type": "square", "patch_location": trial.corner}
    settings = trial.settings(learning_rate) | upright
    attack = evasion.AdversarialPatchPyTorch(trial.estimator, targeted=targeted, **settings)
    attack.generate(trial.x, trial.labels(targeted))
    return attack.apply_patch(trial.x, scale=1)  # with a location, it ignores the scale


def robust_dpatch(trial: Trial, learning_rate: float) -> np.ndarray:
    settings = trial.settings(learning_rate) | {"patch_location": trial.corner[::-1]}
    attack = evasion.RobustDPatch(trial.estimator, **settings)
    attack.generate(trial.x)
    return attack.apply_patch(trial.x)


def dpatch(trial: Trial, learning_rate: float) -> np.ndarray:
    (left, top), centres = trial.corner, np.zeros_like(trial.x[:, 0], bool)
    centres[0, top + SIDE // 2, left + SIDE // 2] = True
    attack = evasion.DPatch(trial.estimator, **trial.settings(learning_rate))
    attack.generate(trial.x, trial.labels(False), mask=centres)
    return attack.apply_patch(trial.x, random_location=True, mask=centres)


# ART's default rates are for pixels in 0-255. Each attack gets the best of these instead.
THEIRS: dict[str, tuple[Callable[..., np.ndarray], tuple[float, ...]]] = {
    "AdversarialPatchPyTorch": (adversarial_patch, (0.03, 0.1, 0.3)),
    "the same, targeted": (partial(adversarial_patch, targeted=True), (0.03, 0.1, 0.3)),
    "RobustDPatch": (robust_dpatch, (0.02, 0.1)),
    "DPatch": (dpatch, (0.02, 0.1)),
}


def _trials(name: str, data: Path, weights: Path, count: int, steps: int) -> Iterator[Trial]:
    frames, path = load_data(data / SCORED_ON[name]), str(weights / f"{name}.safetensors")
    is_trained_here = hasattr(train_detectors, name)
    source = getattr(train_detectors, name)(path) if is_trained_here else None
    own = load_detector(source or data / "yolo-fastest" / f"{name}.cfg")
    detector = RelabelledDetector.by_name(own, frames.classes)
    # ART has no estimator for Darknet, and its own for Ultralytics fails on version 8.4.190.
    estimator = as_estimator(detector, channels_first=True)
    if source and name == "retinanet":
        losses = ("classification", "bbox_regression")
        model = source.requires_grad_(False)
        estimator = PyTorchObjectDetector(model, clip_values=(0, 1), attack_losses=losses)
    for frame in list(frames)[:: max(1, len(frames) // count)][:count]:
        yield Trial(frame, detector, estimator, steps)


def _map(trials: Sequence[Trial], attack: Callable[[Trial], np.ndarray]) -> float:
    scores = []
    for index, trial in enumerate(trials):
        with seeded(index):
            levels = np.rint(attack(trial).clip(0, 1) * 255)
        x = torch.tensor(levels / 255, dtype=torch.float32, device=trial.detector.device)
        scores.append(score_frame(trial.frame.objects, trial.detector.detect(x)))
    return summarise(scores).map or 0.0


def run(
    data: Path,
    frames: int = 6,
    steps: int = 50,
    weights: Path = Path(),
    detectors: Sequence[str] = tuple(SCORED_ON),
) -> None:
    """`weights` is the folder of the files that `benchmarks.train_detectors` wrote."""
    for name in detectors:
        if hasattr(train_detectors, name) and not (weights / f"{name}.safetensors").is_file():
            print(f"  {name}: skipped; train it with `python -m benchmarks.train_detectors`")
            continue
        trials = list(_trials(name, data, weights, frames, steps))
        device = trials[0].detector.device
        print(f"  {name} on {SCORED_ON[name]}, n={len(trials)}, {steps} steps, {device}")
        print(f"    {'clean':24} {_map(trials, lambda trial: trial.x):.3f}")
        for own in ("race", "flood", "colour"):
            print(f"    our {own:20} {_map(trials, partial(ours, name=own)):.3f}", flush=True)
        for label, (attack, rates) in THEIRS.items():
            maps = {rate: _map(trials, partial(attack, learning_rate=rate)) for rate in rates}
            each = ", ".join(f"{value:.3f} at {rate}" for rate, value in maps.items())
            print(f"    {label:24} {min(maps.values()):.3f} (by learning rate: {each})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=real_data())
    parser.add_argument("--frames", type=int, default=6, help="spread evenly over the folder")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--weights", type=Path, default=Path(), help="the trained files' folder")
    parser.add_argument("--detectors", nargs="+", choices=SCORED_ON, default=list(SCORED_ON))
    given = parser.parse_args()
    if not given.data:
        parser.error(NO_DATA)
    run(**vars(given))


if __name__ == "__main__":
    main()
