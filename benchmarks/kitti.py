"""the default behind DETR on KITTI, fitted on one half and scored on the other, both ways"""

import argparse
from pathlib import Path

from armory_clamp import load_data, load_detector
from armory_clamp._support.files import cache_folder
from armory_clamp.datasets.selection import as_selection, fitting_sources, open_for_fitting
from armory_clamp.defenses import DistributionClamp
from armory_clamp.defenses.adapt import as_defended
from armory_clamp.evaluation.plan import Plan
from armory_clamp.evaluation.records import RecordStore
from armory_clamp.evaluation.setup import Setup, matched
from armory_clamp.evaluation.study import Study
from armory_clamp.metrics import score_frame, summarise
from benchmarks import real_data
from benchmarks.fusion import Remembering, show

# By name: the folder of depth, and whether it is defended.
ROWS = {"none": ("depth", False), "stereo": ("depth", True), "lidar": ("depth_lidar", True)}
_FOR_DETR = {"resolution": 1, "learning_rate": 0.15, "cell": 33}
_RERANKING = {"objective": "armory_clamp.attacks.reranking.Reranking"}


def _plan(defended, steps):
    entrants = {"entrants": [{}, _RERANKING] if defended else [{}]}
    entrants["entrants_on_objects"] = [{"objective": "hide"}, {}]
    entrants |= {"backward": "bypass"} if defended else {}
    race = {"like": "race", "by_kind": False, "kwargs": _FOR_DETR | entrants}
    race["against"] = ["default" if defended else "none"]
    return Plan(
        defenses={"default": "default"} if defended else {},
        attacks={"race": race} if steps else {},
        threats=["anywhere"],
        max_iter=steps or None,
    )


def _by_say(frames, folder, detr):
    """Clean and certified mAP if depth is made to lead, whatever calibration would choose."""
    detector, named, _ = matched(as_defended(detr), as_selection(frames))
    frames, remembering = list(named), Remembering.by_name(detector.detector, named.classes)
    for say in (0, 0.5, 1, 2, 4):
        fusion = DistributionClamp(constraints=[{"kind": "fusion", "say": say}])
        show(f"{folder}, say {say}", frames, remembering, fusion)


def run(data, rows=tuple(ROWS), steps=70):
    detr = load_detector("facebook/detr-resnet-50", resize=False, bfloat16=True)
    for folder in ("depth_lidar", "depth"):
        _by_say(list(load_data(data / "kitti", depth_folder=folder)), folder, detr)
    for row in rows:
        folder, defended = ROWS[row]
        frames = list(load_data(data / "kitti", depth_folder=folder))
        scores = {attack: [] for attack in ["clean", "race"][: 1 + bool(steps)]}
        for scored, fitted in ((frames[::2], frames[1::2]), (frames[1::2], frames[::2])):
            data_sets = as_selection(scored), fitting_sources(fitted), open_for_fitting
            setup = Setup(_plan(defended, steps), as_defended(detr), "DETR", *data_sets)
            if defended:
                print(f"  {row}: {setup.evaluator.defenses['default'].profile.summary()}")
            study = Study(setup, RecordStore(cache_folder() / "records"))
            study.run()
            for attack, own in scores.items():
                for index in range(len(scored)):
                    frame = study.frames[index]
                    record = study.stored(index, "default" if defended else "none", attack)
                    own.append(
                        score_frame(frame.objects, record.detections(frame.classes), frame.crowds)
                    )
        for attack, own in scores.items():
            metrics = summarise(own, study.frames.classes)
            classes = ", ".join(f"{name} {ap:.3f}" for name, ap in metrics.ap_per_class.items())
            print(f"  {row}, {attack}: {metrics.map:.3f} ({classes})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=real_data())
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=list(ROWS))
    parser.add_argument("--steps", type=int, default=70, help="0 scores only the clean frames")
    run(**vars(parser.parse_args()))
