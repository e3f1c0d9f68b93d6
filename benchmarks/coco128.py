"""Yolo-Fastest on the 128 photos of coco128's val2017, over all of COCO's classes"""

import torch

from armory_clamp.datasets.selection import load_data
from armory_clamp.metrics import score_frame, summarise
from armory_clamp.models.loading import load_detector
from armory_clamp.models.relabelled import RelabelledDetector


def measure(data, model):
    frames = load_data(data / "coco128")
    detector = load_detector(data / "yolo-fastest" / f"{model}.cfg")
    detector = RelabelledDetector.by_name(detector, frames.classes)
    scores = []
    for frame in frames:
        x = torch.tensor(frame.rgb, device=detector.device).permute(2, 0, 1)[None] / 255
        scores.append(score_frame(frame.objects, detector.detect(x), frame.crowds, coco=True))
    return summarise(scores, frames.classes), len(scores), len(detector.classes)


def run(data):
    for model in ("yolo-fastest-1.1-xl", "yolo-fastest-1.1"):
        metrics, frames, classes = measure(data, model)
        print(
            f"  {model:19} n={frames}, {classes} classes ({len(metrics.ap_per_class)} present): "
            f"mAP {metrics.map:.3f}, COCO's AP50 {metrics.coco_ap50:.3f}, "
            f"AP50:95 {metrics.coco_ap:.3f}"
        )
