"""Label formats. Each is one module, whose `find(path)` gives the splits that it sees there."""

from collections.abc import Callable
from pathlib import Path

from armory_clamp.datasets.formats import coco, kitti, voc, yolo
from armory_clamp.datasets.formats.base import Splits

# In order of precedence, for a folder that holds several.
FORMATS: dict[str, Callable[[Path], Splits]] = {
    "coco": coco.find,
    "kitti": kitti.find,
    "voc": voc.find,
    "yolo": yolo.find,
}
