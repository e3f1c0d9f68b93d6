"""a study on 24 and on 240 small synthetic frames, and the commands that read its results"""

import json
import tempfile
from pathlib import Path

from benchmarks.commands import command

AUDIT = Path(__file__).parents[1] / "scenarios/audit.json"


def run(data):
    config, figures = json.loads(AUDIT.read_text()), {}
    with tempfile.TemporaryDirectory() as name:
        for count in (1, 24, 240):
            folder = Path(name, str(count))
            config["dataset"] |= {"size": count, "train_size": 4, "width": 256, "height": 192}
            config["scenario"]["kwargs"] |= {"attacks": ["grey"], "max_iter": 2, "resume": False}
            Path(name, "study.json").write_text(json.dumps(config))
            options = "run", Path(name, "study.json"), "--output-dir", folder
            figures[count] = command(f"study, {count} frames", *options, program="armory")
            if count > 1:
                command(f"report, {count} frames", "report", folder)
                command(f"check, {count} frames", "check", folder, Path(name, "b.json"), "--update")
                (page,) = folder.glob("*/report.html")
                print(f"  its report has {page.stat().st_size / 1e6:.2f} MB")
    usual, tenfold = ((figures[count][0] - figures[1][0]) / (count - 1) for count in (24, 240))
    print(
        f"  at ten times the frames: {tenfold / usual:.2f}x the time per frame, start-up aside, "
        f"and {figures[240][1] / figures[24][1]:.2f}x the memory"
    )
