"""the depth model's recall on Armory's own frames, whose boxes are drawn into the RGB"""

import cv2
import numpy as np

from armory_clamp._support.files import read_array, read_rgb
from armory_clamp.depth import Depth
from armory_clamp.frame import Frame, Objects
from armory_clamp.metrics import CONFIDENT
from armory_clamp.models.depth.detector import DepthDetector

FRAMES = ("street_rgb", "street_patched", "street_train", "overhead_rgb", "overhead_train")
_SMALLEST = 7  # pixels to a side


def drawn_boxes(rgb):
    """Rectangles of pure red, between corners that are not mere crossings."""
    red = (rgb == (255, 0, 0)).all(axis=2)

    def corners(way):
        lines = np.pad(red, 5)[::way, ::way]
        runs = [np.roll(lines, -n, axis) for axis in (0, 1) for n in range(5)]
        above, left = (np.roll(lines, 1, axis) for axis in (0, 1))
        found = np.all(runs, axis=0) & ~(above & left)
        return np.argwhere(found[::way, ::way][5:-5, 5:-5])

    boxes = [
        (left, top, right + 1, bottom + 1)
        for top, left in corners(1)
        for bottom, right in corners(-1)
        if min(bottom - top, right - left) >= _SMALLEST
        and red[[top, bottom], left:right].all()
        and red[top:bottom, [left, right]].all()
    ]
    # Where boxes touch, their lines also enclose others, which have no line of their own.
    for box in sorted(boxes, key=lambda box: (box[2] - box[0]) * (box[3] - box[1])):
        others = np.zeros(red.shape, np.uint8)
        for left, top, right, bottom in set(boxes) - {box}:
            cv2.rectangle(others, (left, top), (right - 1, bottom - 1), 1, 3)
        left, top, right, bottom = box
        inside = others[top:bottom, left:right]
        if inside[[0, -1]].all() and inside[:, [0, -1]].all():
            boxes.remove(box)
    return np.array(boxes)


def armory_frame(data, name):
    """The pictures give no classes, so these are guessed from each box's shape."""
    folder, scene = data / "armory-frames", name.removesuffix("_rgb").removesuffix("_patched")
    clean = read_rgb(folder / f"{scene}_rgb.png")
    rgb = read_rgb(folder / f"{name}.png") if name.endswith("_patched") else clean
    boxes = drawn_boxes(clean)
    width, height = (boxes[:, 2:] - boxes[:, :2]).T
    is_vehicle = width > height if scene.startswith("street") else np.maximum(width, height) > 55
    depth = Depth.of(read_array(folder / f"{scene}_depth.png"))
    return Frame(name, rgb, depth, Objects.of(boxes, 1 + is_vehicle))


def run(data):
    model = DepthDetector.load()
    for name in (each for each in FRAMES if each != "street_patched"):  # its depth is the same
        frame = armory_frame(data, name)
        found = model.detect_in(frame.depth)
        sure = found[found.scores > CONFIDENT]
        counts = [(each.overlaps(frame.objects) >= 0.5).any(axis=0).sum() for each in (sure, found)]
        print(
            f"  {name:15} of {len(frame.objects.labels)} boxes, of any class: "
            f"{counts[0]} found with confidence, and {counts[1]} at any score"
        )
