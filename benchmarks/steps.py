"""seconds per attack step through `generate`, on Armory's two-stream ResNet-50 (random weights)"""

import torch
from armory.art_experimental.attacks.carla_obj_det_patch import CARLADapricotPatch
from armory.baseline_models.pytorch.carla_multimodality_object_detection_frcnn import (
    get_art_model_mm,
)

from armory_clamp.attacks import RobustDPatch
from armory_clamp.datasets import FrameFolder
from armory_clamp.site import PatchSite
from benchmarks.timing import timed
from tests.helpers import square

STEPS, SLOW_STEPS = 100, 3


def run(data):
    torch.manual_seed(0)
    estimator = get_art_model_mm({"num_classes": 4}, {})
    x = FrameFolder(data / "carla-rgbd/eval")[2].as_input()[None]
    print(f"  on {estimator.device}")

    def per_step(attack, size, steps, **settings):
        # In the middle of the frame, where no edge trims the windows.
        corners = square(400 - size // 2, 300 - size // 2, size)
        sites = [PatchSite.from_metadata({"gs_coords": corners}, x.shape[1:3]).to_metadata()]
        built = attack(
            estimator, max_iter=steps, learning_rate=0.05, batch_size=1, verbose=False, **settings
        )
        return timed(lambda: built.generate(x, y_patch_metadata=sites))[0] / steps

    per_step(CARLADapricotPatch, 90, 1)  # warms up torch
    # Armory's step costs the same for any patch. Ours has a set-up, which is counted once per 100.
    armory = per_step(CARLADapricotPatch, 90, SLOW_STEPS)
    print(f"  Armory's CARLADapricotPatch {armory:.2f} s", flush=True)
    for size, windowed in ((90, "cut"), (200, "cut"), (90, True)):
        ours = per_step(RobustDPatch, size, STEPS, windowed=windowed)
        path = "cut" if windowed == "cut" else "exact"
        print(f"  {size:3} px, {path}: {ours:.3f} s, {armory / ours:.1f}x Armory's", flush=True)
