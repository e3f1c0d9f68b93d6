import argparse
import importlib
import logging
import platform

from armory_clamp._support.memory import keep_freed_memory
from armory_clamp._support.threads import cores
from benchmarks import NO_DATA, real_data

BENCHMARKS = [
    "defense",
    "classes",
    "start_up",
    "commands",
    "scale",
    "steps",
    "damage",
    "families",
    "against_art",
    "detector",
    "fusion",
    "fusion_attacked",
    "kitti",
    "without_depth",
    "armory_frames",
    "clean_cost",
    "coco128",
    "annotations",
]

parser = argparse.ArgumentParser(description="Measure both sides of each ratio in one run.")
parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {BENCHMARKS}")
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(BENCHMARKS):
    parser.error(f"unknown benchmark {min(unknown)!r}")
if not (data := real_data()):
    parser.error(NO_DATA)

logging.basicConfig(level=logging.ERROR)  # before Armory sets it to record everything
keep_freed_memory()  # for both sides of each ratio, or page faults would flatter ours
print(f"{platform.machine()}, {cores()} cores")
for name in arguments.names or BENCHMARKS:
    module = importlib.import_module(f"benchmarks.{name}")
    print(f"\n{name}: {module.__doc__}", flush=True)
    module.run(data)
