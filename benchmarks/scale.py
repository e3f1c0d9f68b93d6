"""a study on the 24 real frames and on ten copies, and the commands that read its results"""

import json
import tempfile
from pathlib import Path

from benchmarks.commands import command, tenfold

AUDIT = Path(__file__).parents[1] / "scenarios/audit.json"


def run(data):
    config, figures, frames = json.loads(AUDIT.read_text()), {}, data / "carla-rgbd/eval"
    plan = config["scenario"]["kwargs"]
    del plan["fit_split"]
    plan |= {"attacks": ["grey"], "threats": [{"on": "surface"}], "max_iter": 2, "resume": False}
    plan["fit_on"] = [str(data / "carla-rgbd/calibration")]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        config["dataset"] |= {"name": "coco_folder", "path": str(tenfold(frames, scratch / "data"))}
        (scratch / "study.json").write_text(json.dumps(config))
        # The first run compiles kernels and fits the profile, which the others find cached.
        for label, count in (
            ("warm-up", 1),
            ("1 frame", 1),
            ("24 frames", 24),
            ("240 frames", 240),
        ):
            folder = scratch / label.replace(" ", "-")
            options = scratch / "study.json", "-o", folder, "--num-eval-batches", str(count)
            figures[count] = command(f"study, {label}", "run", *options)
            if count > 1:
                command(f"report, {label}", "report", folder)
                command(f"check, {label}", "check", folder, scratch / "baseline.json", "--update")
                page = folder / "report.html"
                print(f"  its report has {page.stat().st_size / 1e6:.2f} MB")
    usual, more = ((figures[count][0] - figures[1][0]) / (count - 1) for count in (24, 240))
    print(
        f"  at ten times the frames: {more:.2f} s per frame against {usual:.2f}, start-up aside "
        f"({more / usual:.2f}x), and {figures[240][1] / figures[24][1]:.2f}x the memory"
    )
