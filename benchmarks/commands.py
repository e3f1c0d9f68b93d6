"""whole commands, start-up included"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import timed


def command(label, *arguments):
    def run():
        program = Path(sys.executable).with_name("armory-clamp")
        # Through a small process, since a child's peak memory starts at its parent's.
        probe = (
            "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
            "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        )
        output = subprocess.check_output([sys.executable, "-S", "-c", probe, program, *arguments])
        return int(output.split()[-1]) / 1024

    seconds, megabytes = min(timed(run) for _ in range(2))
    print(f"  {label:30} {seconds:6.2f} s {megabytes:6.0f} MB", flush=True)
    return megabytes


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
        profile = scratch / "profile.json"
        command("--help", "--help")
        many = command(
            "calibrate, 7,790 frames", "calibrate", tenfold(train, scratch / "a"), "-o", profile
        )
        usual = command("calibrate, 779 frames", "calibrate", train, "-o", profile)
        print(f"  calibrate's memory at ten times the frames: {many / usual:.2f}x")
        for label, source in (
            ("1 frame", next((frames / "rgb").iterdir())),
            ("24 frames", frames),
            ("240 frames", tenfold(frames, scratch / "b")),
        ):
            command(f"apply, {label}", "apply", source, "-o", scratch / "out", "--profile", profile)
