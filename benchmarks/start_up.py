"""from the start of the process to the first record on disk, on the 24 real frames"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_COMMAND = Path(sys.executable).with_name("armory-clamp")
_AUDIT = """
import sys
import armory_clamp as ac
data, defense, records = sys.argv[1:]
ac.audit(ac.load_detector("compact"), ac.load_data(data), {"it": defense}, records=records)
"""


def first_record(label, command, records, **environment):
    """Print the seconds that pass and the CPU seconds that are used, and stop the command."""
    began = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | environment, **quiet) as process:
        while not any(records.glob("*/*.jsonl")):
            if process.poll() is not None:
                raise RuntimeError(f"{label}: {process.stderr.read().decode()}")
            time.sleep(0.02)
        seconds, before = time.perf_counter() - began, os.times()
        process.kill()
    after = os.times()
    used = sum(after[2:4]) - sum(before[2:4])
    print(f"  {label:52} {seconds:5.1f} s, {used:5.1f} s of CPU", flush=True)


def run(data):
    frames = data / "carla-rgbd/eval"
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        profile = scratch / "profile.json"
        succeed(_COMMAND, "calibrate", data / "carla-rgbd/calibration", "-o", profile)
        cases = {
            "a stored profile": (profile, False),
            "fitting the default": ("default", False),
            "a stored profile, kernels not compiled": (profile, True),
            "fitting the default, kernels not compiled": ("default", True),
        }
        for label, (defense, is_cold) in cases.items():
            made = succeed(
                _COMMAND, "init", frames, "--no-precheck", "--only", "--defense", defense
            )
            (scratch / "study.json").write_bytes(made)
            for front in ("run", "audit()"):
                folder = Path(tempfile.mkdtemp(dir=scratch))
                command = [_COMMAND, "run", scratch / "study.json", "-o", folder]
                if front != "run":
                    command = [sys.executable, "-c", _AUDIT, frames, defense, folder / "records"]
                caches = {"XDG_CACHE_HOME": str(folder / "cache")}
                caches |= {"NUMBA_CACHE_DIR": str(folder / "kernels")} if is_cold else {}
                first_record(f"{front}, {label}", command, folder / "records", **caches)


def succeed(*command):
    return subprocess.check_output(command, stderr=subprocess.DEVNULL)
