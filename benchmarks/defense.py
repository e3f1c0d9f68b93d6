"""the paper preset on six channels, against ART's JpegCompression on their RGB"""

from functools import partial

import cv2
import numpy as np
from art.defences.preprocessor import JpegCompression

from armory_clamp.constraints.calibration import calibrate
from armory_clamp.datasets import FrameFolder
from armory_clamp.datasets.placement import choose_site
from armory_clamp.defenses import DistributionClamp, defend
from armory_clamp.models.bundled import bundled_detector
from benchmarks.timing import median_seconds


def run(data):
    folders = [FrameFolder(data / name) for name in ("carla-rgb/train", "carla-rgbd/calibration")]
    profile = calibrate(folders)
    clamp, jpeg = DistributionClamp(profile), JpegCompression((0, 1), channels_first=False)
    frames, rng = list(FrameFolder(data / "carla-rgbd/eval")), np.random.default_rng(0)
    clean = [frame.as_input() for frame in frames]
    patched = [x.copy() for x in clean]
    for x, frame in zip(patched, frames, strict=True):
        shown = choose_site(frame).footprint()
        x[shown, :3] = rng.integers(0, 2, (shown.sum(), 3))

    def compare(label, batches, repeats):
        pairs = [(partial(clamp, x), partial(jpeg, x[..., :3].copy())) for x in batches]
        times = np.array([median_seconds(*pair, repeats=repeats) for pair in pairs])
        (ours, theirs), pixels = times.mean(axis=0), batches[0][..., 0].size
        print(
            f"  {label:28} {ours * 1e3:7.2f} ms, JPEG {theirs * 1e3:7.2f} ms: {ours / theirs:.2f}x"
            f" (worst {max(times[:, 0] / times[:, 1]):.2f}x), {ours / pixels * 1e9:.1f} ns/pixel"
        )

    def mosaic(four_by_four):
        rows = [np.hstack(four_by_four[start : start + 4]) for start in range(0, 16, 4)]
        return np.ascontiguousarray(np.vstack(rows)[None, :1920, :2560])

    compare("24 clean 800x600", [x[None] for x in clean], 9)
    compare("24 with a 100 px patch", [x[None] for x in patched], 9)
    compare("a batch of 8 clean", [np.stack(clean[:8])], 9)
    small = [cv2.resize(x, (200, 150), interpolation=cv2.INTER_NEAREST)[None] for x in clean]
    compare("24 clean 200x150", small, 9)
    compare("2560x1920, clean frames tiled", [mosaic(clean), mosaic(clean[8:])], 5)
    compare("2560x1920, patched frames tiled", [mosaic(patched), mosaic(patched[8:])], 5)

    detector, x = bundled_detector(), clean[0][None]
    bare, defended = median_seconds(
        partial(detector.predict, x), partial(defend(detector, profile).predict, x)
    )
    print(
        f"  predict, bundled detector    {bare * 1e3:.0f} ms bare, {defended * 1e3:.0f} ms defended"
    )
