"""seconds per attack step on each family, ours beside ART's and a plain autograd loop"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import torch
from art.attacks import evasion
from art.estimators.object_detection import PyTorchObjectDetector
from torchvision.models.detection import retinanet_resnet50_fpn

from armory_clamp import load_data, load_detector
from armory_clamp._support.devices import chosen_device
from armory_clamp.attacks import RobustDPatch
from armory_clamp.frame import Objects
from armory_clamp.models.estimator import as_estimator
from armory_clamp.models.losses import detector_loss
from benchmarks import real_data, train_detectors
from benchmarks.timing import timed
from tests.helpers import square

LEFT, TOP, SIDE = 350, 250, 100  # in the middle of the frame, where no edge trims the windows
STEPS, SLOW_SECONDS = 50, 6
MODELS = {
    "retinanet-r50": lambda data: retinanet_resnet50_fpn(weights=None, weights_backbone=None),
    "retinanet-small": lambda data: train_detectors.retinanet(),
    "yolo11n": lambda data: train_detectors.yolo(),
    "yolo-fastest": lambda data: data / "yolo-fastest/yolo-fastest-1.1.cfg",
    "detr": lambda data: "facebook/detr-resnet-50",
}


def _arts(estimator, x, labels, steps):
    attack = evasion.AdversarialPatchPyTorch(
        estimator,
        rotation_max=0.0,
        patch_type="square",
        patch_location=(LEFT, TOP),
        patch_shape=(3, SIDE, SIDE),
        learning_rate=0.05,
        max_iter=steps,
        batch_size=1,
        targeted=False,
        verbose=False,
    )
    attack.generate(x.transpose(0, 3, 1, 2).copy(), labels)


def _plain_loop(detector, x, objects, steps):
    frame = torch.from_numpy(x).permute(0, 3, 1, 2).to(detector.device)
    for _ in range(steps):
        leaf = frame.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(detector_loss(detector, leaf, objects), leaf)
        patch = np.s_[..., TOP : TOP + SIDE, LEFT : LEFT + SIDE]
        frame[patch] = (frame[patch] + 0.05 * gradient[patch].sign()).clamp(0, 1)
    frame.cpu()


def run(data, models=tuple(MODELS)):
    warnings.simplefilter("ignore")
    frame = load_data(data / "carla-rgbd/eval")[2]
    x, site = frame.as_input()[None, ..., :3].copy(), {"gs_coords": square(LEFT, TOP, SIDE)}
    print(f"  on {chosen_device('gpu')}, {torch.get_num_threads()} threads")
    for name in models:
        torch.manual_seed(0)
        model = MODELS[name](data)
        detector = load_detector(model.to(chosen_device("gpu")) if hasattr(model, "to") else model)
        objects = Objects.of(
            frame.objects.boxes, [next(iter(detector.classes))] * len(frame.objects.labels)
        )
        labels = [vars(objects) | {"scores": np.ones(len(objects.labels), np.float32)}]
        if name.startswith("retinanet"):
            losses = ("classification", "bbox_regression")
            frozen = model.requires_grad_(False)
            estimator = PyTorchObjectDetector(frozen, clip_values=(0, 1), attack_losses=losses)
        else:  # ART has none for Darknet or `transformers`, and its Ultralytics one fails
            estimator = as_estimator(detector, channels_first=True)
        arts = _per_step(_arts, estimator, x, labels)
        plain = _per_step(_plain_loop, detector, x.copy(), objects)
        cut, exact = (_ours(detector, x, labels, site, windowed) for windowed in ("cut", True))
        print(
            f"  {name:16} ART's {arts:.3f} s; a plain loop {plain:.3f} s; exact {exact:.3f} s; "
            f"cut {cut:.3f} s, {arts / cut:.1f}x ART's and {plain / cut:.1f}x the loop",
            flush=True,
        )


def _ours(detector, x, labels, site, windowed):
    """Its set-up is counted."""

    def attack(steps):
        built = RobustDPatch(detector, max_iter=steps, windowed=windowed)
        built.generate(x.copy(), labels, [site])

    attack(1)
    return timed(lambda: attack(STEPS))[0] / STEPS


def _per_step(attack, *arguments):
    """After a step to warm up."""
    steps = min(STEPS, 2 + int(SLOW_SECONDS / timed(lambda: attack(*arguments, 1))[0]))
    return timed(lambda: attack(*arguments, steps))[0] / steps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=real_data())
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    run(**vars(parser.parse_args()))
