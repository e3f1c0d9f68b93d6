"""whole commands, start-up included"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from armory_clamp.models.weights import BUNDLED
from benchmarks.timing import timed

EVALUATION = Path(__file__).parents[1] / "configs/carla_robust_dpatch.json"


def command(label, *arguments, program="armory-clamp"):
    """Print and return its seconds and peak megabytes."""
    # Through a small process, since a child's peak memory starts at its parent's.
    probe = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    whole = [sys.executable, "-S", "-c", probe, Path(sys.executable).with_name(program), *arguments]
    seconds, output = timed(lambda: subprocess.check_output(whole, stderr=subprocess.DEVNULL))
    megabytes = int(output.split()[-1]) / 1024
    print(f"  {label:38} {seconds:6.2f} s {megabytes:6.0f} MB", flush=True)
    return seconds, megabytes


def tenfold(folder, target):
    """A COCO folder that holds `folder` ten times over, labels included, through links."""
    coco = json.loads((folder / "annotations.json").read_text())
    images, annotations = [], []
    for copy in range(10):
        for kind in ("rgb", "depth"):
            if (folder / kind).is_dir():
                (target / kind).mkdir(parents=True, exist_ok=True)
                (target / kind / str(copy)).symlink_to((folder / kind).resolve())
        for image in coco["images"]:
            file_name = image["file_name"].replace("rgb/", f"rgb/{copy}/")
            images.append(image | {"id": copy * 10**6 + image["id"], "file_name": file_name})
        annotations += [a | {"image_id": copy * 10**6 + a["image_id"]} for a in coco["annotations"]]
    coco |= {"images": images, "annotations": annotations}
    (target / "annotations.json").write_text(json.dumps(coco))
    return target


def run(data):
    with tempfile.TemporaryDirectory() as name:
        scratch, train, frames = Path(name), data / "carla-rgb/train", data / "carla-rgbd/eval"
        profile, calibration = scratch / "profile.json", data / "carla-rgbd/calibration"
        command("--help", "--help")
        with mock.patch.dict(os.environ, NUMBA_CACHE_DIR=str(scratch / "kernels")):
            command("calibrate, 12 frames, first use", "calibrate", calibration, "-o", profile)
        command("calibrate, 12 frames", "calibrate", calibration, "-o", profile)
        more_train, more_frames = tenfold(train, scratch / "a"), tenfold(frames, scratch / "b")
        for label, source in (("779 frames", train), ("7,790 frames", more_train)):
            for preset in ("paper", "default"):
                options = calibration, "-o", profile, "--preset", preset
                command(f"calibrate {preset}, {label} + 12", "calibrate", source, *options)
        for label, source in (("24 frames", frames), ("240 frames", more_frames)):
            command(f"init, {label}", "init", source)
            command(f"apply, {label}", "apply", source, "-o", scratch / "out", "--profile", profile)
        for steps in ("2", "20"):
            options = "--start", BUNDLED, "--steps", steps, "-o", scratch / "w.safetensors"
            command(f"train, {steps} steps", "train", calibration, *options)
        config = json.loads(EVALUATION.read_text())
        config["dataset"]["path"], config["attack"]["kwargs"]["max_iter"] = str(frames), 2
        config["defense"]["kwargs"] = {"profile": str(profile)}
        (scratch / "evaluation.json").write_text(json.dumps(config))
        output = "--output-dir", scratch / "results"
        for count in ("2", "20"):
            options = scratch / "evaluation.json", *output, "--num-eval-batches", count
            command(f"PatchEvaluation, {count} frames", "run", *options, program="armory")
            options = (
                scratch / "evaluation.json",
                "-o",
                scratch / count,
                "--num-eval-batches",
                count,
            )
            command(f"the same by armory-clamp run, {count}", "run", *options)
        # Its records would otherwise be found from the last time.
        with mock.patch.dict(os.environ, HOME=name):
            command("audit --check", "audit", frames, "-o", scratch / "audit", "--check")
            command("demo --check", "demo", "--check", *output)
            command("demo", "demo", *output)
