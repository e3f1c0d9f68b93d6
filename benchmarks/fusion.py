"""clean and certified mAP of the fusion, by RGB's say and with the pixel constraints before it"""

from armory_clamp import load_data, load_detector
from armory_clamp.certificate import certified_map, worst_case
from armory_clamp.classes import CARLA
from armory_clamp.defenses import DistributionClamp, View
from armory_clamp.defenses.defended import Defended
from armory_clamp.metrics import score_frame, summarise
from armory_clamp.models.relabelled import RelabelledDetector


class Remembering(RelabelledDetector):
    """Most rows show the detector the same pixels."""

    def detect(self, x):
        known, key = vars(self).setdefault("known", {}), hash(x.cpu().numpy().tobytes())
        if key not in known:
            known[key] = super().detect(x)
        return known[key]


def show(label, frames, detector, *defenses):
    defended, scores, cases = Defended(detector, defenses), [], []
    for frame in frames:
        view = View.of_frame(frame, detector.device)
        scores.append(score_frame(frame.objects, defended.report(view, 0), frame.crowds))
        if certificate := defended.certificate(view):
            cases.append(worst_case(certificate, frame.objects, frame.crowds))
    metrics = summarise(scores)
    bound = f", certified {certified_map(cases, detector.classes):.3f}" if cases else ""
    print(
        f"  {label:28} {metrics.map:.3f}{bound}; true positives {metrics.true_positive_rate:.1%}, "
        f"hallucinations {metrics.hallucinations_per_image:.2f}; by class "
        + ", ".join(f"{ap:.3f}" for ap in metrics.ap_per_class.values()),
        flush=True,
    )


def run(data):
    frames = list(load_data(data / "carla-rgbd/eval"))
    fit_on = [data / "carla-rgb/train", data / "carla-rgbd/calibration"]
    rgb = Remembering.by_name(load_detector("compact"), CARLA)
    default = DistributionClamp(fit_on=fit_on, for_detector=rgb)
    print(f"  {default.profile.summary()}")
    show("undefended", frames, rgb)
    show("two-stream", frames, load_detector("compact", streams="rgb+depth"))
    show("the default", frames, rgb, default)
    for say in (0, 1, 2, 4, 16):
        fusion = DistributionClamp(constraints=[{"kind": "fusion", "say": say}])
        show(f"say {say}", frames, rgb, fusion)
    for kinds in (["mask", "crowding"], ["surface"], ["surface", "texture"]):
        both = DistributionClamp(default.profile, constraints=[*kinds, "fusion"])
        show(f"after {' and '.join(kinds)}", frames, rgb, both)
    detr = Remembering.by_name(load_detector("facebook/detr-resnet-50", resize=False), CARLA)
    show("DETR", frames, detr)
    show("DETR, the same profile", frames, detr, default)
    show(
        "synthetic streets, depth alone",
        list(load_data("synthetic_streets")),
        load_detector("depth"),
    )
