import copy
import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image

import armory_clamp
from armory_clamp import metrics
from armory_clamp.classes import CARLA
from armory_clamp.frame import Detections


def examples(page, language):
    """The code blocks of a page of the manual."""
    return re.findall(
        rf"```{language}\n(.*?)```", (Path(__file__).parents[1] / page).read_text(), re.S
    )


def example(name, page="docs/extending.md"):
    """The page's one block of Python that defines `name`."""
    (code,) = (c for c in examples(page, "python") if re.search(rf"^(class|def) {name}\(", c, re.M))
    return code


def defined(name, page="docs/extending.md"):
    """All that this block defines, as if it were typed into a notebook."""
    names = {"__name__": "__main__"}
    exec(example(name, page), names)
    return SimpleNamespace(**names)


def quick_audit(data, defenses=None, attacks=("noise",), detector="compact", **settings):
    """An audit of two steps in one threat model, with nothing printed."""
    usual = {"threats": [{"size": 48}], "steps": 2, "precheck": False, "progress": False}
    listed = attacks if isinstance(attacks, dict) else list(attacks)
    return armory_clamp.audit(detector, data, defenses or {}, listed, **usual | settings)


def stored_records(folder):
    """The records in a store by their keys, less their timings."""
    records = (json.loads(path.read_text().splitlines()[0]) for path in folder.glob("*/*.jsonl"))
    return {record["key"]: record | {"defense_ms": None} for record in records}


def with_noise(x, top, left, size, seed=0, grey=False):
    """A copy of an HxWxC picture with a square of black-and-white or full-colour noise."""
    noisy = x.copy()
    bits = np.random.default_rng(seed).integers(0, 2, (size, size, 1 if grey else 3))
    noisy[top : top + size, left : left + size, :3] = bits * (255 if x.dtype == np.uint8 else 1)
    return noisy


def pack(metres):
    """Metres in CARLA's 24-bit encoding."""
    code = np.rint(np.asarray(metres, np.float64) / 1000 * (2**24 - 1)).astype(np.uint32)
    return np.stack([code & 255, code >> 8 & 255, code >> 16], axis=-1).astype(np.uint8)


def square(left, top, size):
    return np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * (size - 1) + [left, top]


def write_coco(folder, frames, depth=True):
    """Save frames as a COCO folder, and return its annotations for further editing."""
    names = ["pedestrian", "vehicle", "traffic_light"]
    categories = [{"id": index, "name": name} for index, name in enumerate(names, start=1)]
    coco = {"images": [], "annotations": [], "categories": categories}
    for index, frame in enumerate(frames):
        pictures = {"rgb": frame.rgb} | ({"depth": frame.depth.values} if depth else {})
        for kind, pixels in pictures.items():
            (folder / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / kind / f"{frame.name}.png")
        height, width = frame.rgb.shape[:2]
        file_name = f"rgb/{frame.name}.png"
        coco["images"].append(
            {"id": index, "file_name": file_name, "width": width, "height": height}
        )
        for (x1, y1, x2, y2), label in zip(
            frame.objects.boxes.tolist(), frame.objects.labels.tolist(), strict=True
        ):
            bbox = [x1, y1, x2 - x1, y2 - y1]
            coco["annotations"].append({"image_id": index, "category_id": label, "bbox": bbox})
    (folder / "annotations.json").write_text(json.dumps(coco))
    return coco


def score_frame(objects, found, crowds=None, **options):
    """For detections as an estimator's `predict` gives them."""
    return metrics.score_frame(objects, Detections.of(found, CARLA), crowds, **options)


def with_defenses(estimator, defenses):
    """A twin of an ART estimator, with these preprocessors attached as Armory attaches them."""
    twin = copy.copy(estimator)
    twin.preprocessing_operations = []  # ART refills this list in place
    twin.set_params(preprocessing_defences=list(defenses) or None)
    return twin
