"""Time and peak memory to open a COCO file of up to the size of COCO's train2017."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

_OPEN = """
import re, sys, time
start = time.perf_counter()
from armory_clamp.datasets.selection import load_data
data = load_data(sys.argv[1])
data[0]
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(time.perf_counter() - start, int(peak) * 1024, sum(data.source.class_counts().values()))
"""


def write_annotations(root, images, boxes):
    """A folder in COCO's own layout, whose polygons make its file as large per box as COCO's."""
    rng = np.random.default_rng(0)
    (root / "train2017").mkdir()
    (root / "annotations").mkdir()
    listed = []
    for index in range(images):
        picture = root / f"train2017/{index:012d}.png"
        if index % 10_000 == 0:  # file systems limit the links to one file
            Image.new("RGB", (640, 480)).save(original := picture)
        else:
            picture.hardlink_to(original)
        listed.append({"id": index, "file_name": picture.name, "width": 640, "height": 480})
    categories = [{"id": index, "name": f"class {index}"} for index in range(80)]
    polygons = [json.dumps([rng.uniform(0, 480, 54).round(2).tolist()]) for _ in range(100)]
    file = root / "annotations/instances_train2017.json"
    with file.open("w") as out:
        out.write(json.dumps({"images": listed, "categories": categories})[:-1])
        out.write(', "annotations": [')
        for index, box in enumerate(rng.uniform(5, 230, (boxes, 4)).round(2).tolist()):
            out.write(
                f'{"," if index else ""}{{"segmentation": {polygons[index % 100]}, "iscrowd": 0, '
                f'"area": {box[2] * box[3] / 2}, "image_id": {index * 7919 % images}, '
                f'"bbox": {box}, "category_id": {index % 80}, "id": {index}}}'
            )
        out.write("]}")
    return file


def run(data):
    for share in (0.25, 0.5, 1):
        images, boxes = int(120_000 * share), int(860_000 * share)
        with tempfile.TemporaryDirectory() as folder:
            size = write_annotations(Path(folder), images, boxes).stat().st_size
            output = subprocess.check_output([sys.executable, "-c", _OPEN, folder])
        seconds, peak, objects = map(float, output.split())
        print(
            f"{images:,} images, {objects:,.0f} boxes, {size / 1e6:.0f} MB: "
            f"{seconds:.1f} s to the first frame, {peak / 1e9:.2f} GB",
            flush=True,
        )
