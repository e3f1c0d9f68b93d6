"""clean accuracy of the bundled detector"""

from armory_clamp.datasets import FrameFolder, SyntheticStreets
from armory_clamp.metrics import summarise
from armory_clamp.models.bundled import bundled_detector
from tests.helpers import score_frame


def run(data):
    with_depth = [FrameFolder(data / "carla-rgbd/eval"), SyntheticStreets()]
    runs = {"rgb": [FrameFolder(data / "carla-rgb/eval"), *with_depth], "rgb+depth": with_depth}
    for streams, sources in runs.items():
        detector = bundled_detector(streams=streams)
        for source in sources:
            scores = [
                score_frame(f.objects, detector.predict(f.as_input()[None])[0]) for f in source
            ]
            metrics = summarise(scores)
            classes = ", ".join(f"{name} {ap:.3f}" for name, ap in metrics.ap_per_class.items())
            print(f"  {streams:9} {source.name:16} n={len(source)}: {metrics.map:.3f} ({classes})")
