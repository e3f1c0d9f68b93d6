"""time and damage of 100 steps on the bundled RGB detector: cut windows, exact ones and Armory's"""

import random

import numpy as np
import torch
from armory.art_experimental.attacks.carla_obj_det_patch import CARLADapricotPatch

from armory_clamp.attacks import RobustDPatch
from armory_clamp.datasets import FrameFolder
from armory_clamp.datasets.placement import choose_site
from armory_clamp.metrics import summarise
from armory_clamp.models.bundled import bundled_detector
from benchmarks.timing import timed
from tests.helpers import score_frame

EVERY, SEEDS = 3, 3  # Armory takes minutes per frame, so it gets one seed


def run(data):
    frames, detector = list(FrameFolder(data / "carla-rgbd/eval"))[::EVERY], bundled_detector()
    clean = np.stack([frame.as_input()[..., :3] for frame in frames])
    sites = [choose_site(frame).to_metadata() for frame in frames]

    def report(label, seconds, x):
        found = detector.predict(x.astype(np.float32))
        metrics = summarise([score_frame(f.objects, d) for f, d in zip(frames, found, strict=True)])
        print(
            f"  {label:20} {seconds / len(frames):6.1f} s/frame, mAP {metrics.map:.3f}, "
            f"{metrics.hallucinations_per_image:.1f} hallucinations/frame",
            flush=True,
        )

    def attack(label, kind, **settings):
        built = kind(
            detector, max_iter=100, learning_rate=0.05, batch_size=1, verbose=False, **settings
        )
        report(label, *timed(lambda: built.generate(clean, y_patch_metadata=sites)))

    report(f"{len(frames)} clean frames", 0, clean)
    for label, windowed in (("cut", "cut"), ("exact", True)):
        for seed in range(SEEDS):
            attack(f"{label}, seed {seed}", RobustDPatch, windowed=windowed, seed=seed)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    attack("CARLADapricotPatch", CARLADapricotPatch)
