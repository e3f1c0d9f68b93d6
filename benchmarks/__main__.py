import argparse
import importlib
import logging
import platform
from pathlib import Path

from armory_clamp.threads import cores

BENCHMARKS = ["defense", "commands", "steps", "damage", "detector"]

parser = argparse.ArgumentParser(description="Measure both sides of each ratio in one run.")
parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {BENCHMARKS}")
parser.add_argument("--data", type=Path, default=Path("data"), help="the real CARLA folders")
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(BENCHMARKS):
    parser.error(f"unknown benchmark {min(unknown)!r}")
if not (arguments.data / "carla-rgbd").is_dir():
    parser.error(f"{arguments.data}/carla-rgbd is absent; docs/data.md says what goes there")

logging.basicConfig(level=logging.ERROR)  # before Armory sets it to record everything
print(f"{platform.machine()}, {cores()} cores")
for name in arguments.names or BENCHMARKS:
    module = importlib.import_module(f"benchmarks.{name}")
    print(f"\n{name}: {module.__doc__}", flush=True)
    module.run(arguments.data)
