"""each public class on a real frame at 400x300 and at 1600x1200, in milliseconds"""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import torch
from art.defences.preprocessor import FeatureSqueezing
from torchvision.models import get_model

from armory_clamp import attacks, baselines, defenses, plugin
from armory_clamp.constraints.calibration.calibrate import calibrate
from armory_clamp.constraints.profile import Profile
from armory_clamp.datasets import FrameFolder
from armory_clamp.depth import Depth
from armory_clamp.frame import Objects
from armory_clamp.models.bundled import bundled_detector
from benchmarks.timing import median_seconds
from tests.helpers import square, write_coco
from tests.replicas import write_release

SIZES = (400, 300), (1600, 1200)
STEPS = 10
CLASSES = ["background", "pedestrian", "vehicle", "traffic_light"]


def show(name, works, repeats):
    small, large = median_seconds(*works, repeats=repeats)
    print(f"  {name:46} {small * 1e3:8.1f} {large * 1e3:8.1f}", flush=True)


def resized(frame, size):
    rgb, depth = (
        cv2.resize(picture, size, interpolation=cv2.INTER_NEAREST_EXACT)
        for picture in (frame.rgb, frame.depth.log_grey())
    )
    objects = Objects(frame.objects.boxes * size[0] / frame.rgb.shape[1], frame.objects.labels)
    return replace(frame, rgb=rgb, depth=Depth(depth, "log"), objects=objects)


def run(data):
    calibration = [FrameFolder(data / "carla-rgbd/calibration")]
    paper, default = calibrate(calibration, "paper"), calibrate(calibration)
    frames = [resized(FrameFolder(data / "carla-rgbd/eval")[7], size) for size in SIZES]
    inputs = [frame.as_input()[None] for frame in frames]
    with tempfile.TemporaryDirectory() as name:
        time_defenses(inputs, paper, default)
        time_attacks(inputs, data / "patches/thys_class_only.png")
        time_detectors(inputs, default, Path(name))
        time_datasets(frames, Path(name))
        profiles = {Path(name, "default.json"): default, Path(name, "paper.json"): paper}
        show("Profile.save: default, paper", [partial(p.save, at) for at, p in profiles.items()], 9)
        show("Profile.load: default, paper", [partial(Profile.load, at) for at in profiles], 9)


def time_defenses(inputs, paper, default):
    special = {
        "OnRGB": partial(baselines.OnRGB, FeatureSqueezing((0, 1))),
        "Oracle": lambda: lambda x: baselines.Oracle().for_frame(x[0, ..., 0] > 0.9)(x),
    }
    calls = {
        "DCTConstraint": defenses.DCTConstraint(),
        "HSVConstraint": defenses.HSVConstraint(),
        "ColorAnomalyConstraint": defenses.ColorAnomalyConstraint(paper),
        "DistributionClamp, paper": defenses.DistributionClamp(paper),
        "DistributionClamp, default": defenses.DistributionClamp(default),
        "the same, forward and backward": partial(
            with_gradient, defenses.DistributionClamp(default)
        ),
        **{name: special.get(name, getattr(baselines, name))() for name in baselines.__all__},
    }
    for name, call in calls.items():
        show(name, [partial(call, x) for x in inputs], 9)


def with_gradient(defense, x):
    x = torch.from_numpy(x).permute(0, 3, 1, 2).requires_grad_()
    return torch.autograd.grad(defense.forward(x)[0], x, x)


def time_attacks(inputs, picture):
    detector, sites = bundled_detector(), [{"gs_coords": square(150, 180, 100)}]
    for name in (name for name in attacks.__all__ if name.endswith("Patch")):
        settings = {"path": picture} if name == "ImagePatch" else {"max_iter": STEPS}

        def attack(x, name=name, settings=settings):
            return getattr(attacks, name)(detector, **settings).generate(x, None, sites)

        show(
            name + f", {STEPS} steps" * (name != "ImagePatch"),
            [partial(attack, x) for x in inputs],
            3,
        )


def time_detectors(inputs, profile, scratch):
    """The torchvision and official ones have random weights."""
    small, large = "fasterrcnn_mobilenet_v3_large_fpn", "fasterrcnn_resnet50_fpn"
    for architecture in (small, large):
        torch.manual_seed(0)
        model = get_model(architecture, weights_backbone=None, num_classes=len(CLASSES))
        torch.save(model.state_dict(), scratch / architecture)
    own = {"module": bundled_detector.__module__, "name": "bundled_detector", "classes": CLASSES}
    detectors = {
        "compact_detector": plugin.compact_detector({}, {}),
        "the same through defend": defenses.defend(bundled_detector(), profile),
        "the same through art_detector": plugin.art_detector(own, {}),
        "torchvision_detector, MobileNet": plugin.torchvision_detector(
            {"architecture": small, "classes": CLASSES}, {}, str(scratch / small)
        ),
        "official_detector, RGB": plugin.official_detector({}, {}, str(scratch / large)),
        "huggingface_detector, DETR": plugin.huggingface_detector({}, {}),
    }
    for name, detector in detectors.items():
        show(f"predict: {name}", [partial(detector.predict, x) for x in inputs], 3)


def time_datasets(frames, scratch):
    """Opening each, and reading its first batch."""
    folders = [scratch / str(index) for index in range(len(frames))]
    for folder, frame in zip(folders, frames, strict=True):
        write_coco(folder, [frame])
    for release in ("v1", "overhead"):
        write_release(scratch, release, "dev")
    for name, dataset, settings in (
        ("coco_folder", plugin.coco_folder, [{"path": at, "patch_size": 50} for at in folders]),
        (
            "synthetic_streets",
            plugin.synthetic_streets,
            [{"width": w, "height": h} for w, h in SIZES],
        ),
        (
            "official_release: replicas of v1, overhead",
            plugin.official_release,
            [{"release": name, "dev": {"path": scratch / name}} for name in ("v1", "overhead")],
        ),
    ):
        show(name, [lambda load=dataset, given=each: next(load(**given)) for each in settings], 5)
