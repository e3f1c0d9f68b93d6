"""each public class on a real frame at 400x300 and at 1600x1200, in milliseconds"""

from functools import partial

import cv2
import numpy as np

from armory_clamp import attacks, baselines, defenses
from armory_clamp.constraints.calibration import calibrate
from armory_clamp.datasets import FrameFolder
from armory_clamp.models.bundled import bundled_detector
from benchmarks.timing import median_seconds, timed

STEPS = 5


def run(data):
    calibration, detector = [FrameFolder(data / "carla-rgbd/calibration")], bundled_detector()
    paper, default = calibrate(calibration, "paper"), calibrate(calibration)
    frame = FrameFolder(data / "carla-rgbd/eval")[7].as_input()
    inputs = [
        cv2.resize(frame, size, interpolation=cv2.INTER_NEAREST_EXACT)[None]
        for size in ((400, 300), (1600, 1200))
    ]

    def show(name, seconds):
        print(f"  {name:38} {seconds[0] * 1e3:8.1f} {seconds[1] * 1e3:8.1f}", flush=True)

    calls = {
        "DCTConstraint": defenses.DCTConstraint(),
        "HSVConstraint": defenses.HSVConstraint(),
        "ColorAnomalyConstraint": defenses.ColorAnomalyConstraint(paper),
        "DistributionClamp, default": defenses.DistributionClamp(default),
        **{n: getattr(baselines, n)() for n in baselines.__all__ if n not in ("OnRGB", "Oracle")},
        "predict, bare": detector.predict,
        "predict, through defend": defenses.defend(detector, default).predict,
    }
    for name, call in calls.items():
        show(name, median_seconds(*(partial(call, x) for x in inputs), repeats=1))

    sites = [{"gs_coords": np.array([[150, 180], [249, 180], [249, 279], [150, 279]])}]
    for name in attacks.__all__:
        picture = {"path": data / "patches/thys_class_only.png"}
        built = partial(getattr(attacks, name), detector)
        built = (
            partial(built, **picture) if name == "ImagePatch" else partial(built, max_iter=STEPS)
        )
        seconds = [timed(partial(built().generate, x, None, sites))[0] for x in inputs]
        show(name if name == "ImagePatch" else f"{name}, {STEPS} steps", seconds)
