"""what the paper's defense costs the bundled RGB detector on clean frames, and why"""

import numpy as np

from armory_clamp.datasets import FrameFolder
from armory_clamp.defenses import DistributionClamp
from armory_clamp.evaluation.verdict import Bootstrap
from armory_clamp.metrics import summarise
from armory_clamp.models.bundled import bundled_detector
from tests.helpers import score_frame


def run(data):
    frames, detector = list(FrameFolder(data / "carla-rgbd/eval")), bundled_detector()
    pooled = DistributionClamp(
        fit_on=[data / "carla-rgb/train", data / "carla-rgbd/calibration"], preset="paper"
    )
    defenses = {
        "all three": pooled,
        "hsv alone": DistributionClamp(pooled.profile, constraints=["hsv"]),
        "color alone": DistributionClamp(pooled.profile, constraints=["color"]),
        "all, calibration's palette": DistributionClamp(
            fit_on=data / "carla-rgbd/calibration", preset="paper"
        ),
    }

    def scores(prepare):
        found = (detector.predict(prepare(frame.as_input()[None])[0])[0] for frame in frames)
        return [score_frame(f.objects, d) for f, d in zip(frames, found, strict=True)]

    bootstrap = Bootstrap([frame.scene for frame in frames])
    bare = scores(lambda x: (x, None))
    print(f"  pooled palette: {pooled.profile.summary()}; undefended {summarise(bare).map:.3f}")
    for label, defense in defenses.items():
        defended = scores(defense)
        low, high = np.multiply(
            bootstrap.interval(bootstrap.maps(bare) - bootstrap.maps(defended)), 100
        )
        metrics = summarise(defended)
        print(
            f"  {label:27} {metrics.map:.3f}, lights {metrics.ap_per_class['traffic_light']:.3f}; "
            f"cost {(summarise(bare).map - metrics.map) * 100:.1f} points ({low:.1f} to {high:.1f})"
        )
