"""Make the carla-rgbd folders from a clone of kb824999404/CARLARain at commit 555e3112."""

import argparse
import json
from pathlib import Path

import cv2
import numpy as np

from armory_clamp._support.files import read_rgb, write_atomically
from armory_clamp.classes import CARLA, find_label

SPLIT_OF_REMAINDER = {0: "eval", 1: "calibration", 2: "eval"}
VIEWS = {"left": np.s_[100:700, :800], "right": np.s_[100:700, 800:]}
ACTOR_TAGS = {"pedestrian": [12], "vehicle": [13, 14, 15, 16, 18, 19]}
LIGHT_TAG = 7
MIN_PIXELS = 60


def objects(instances):
    """Each object's class and mask. Red is CARLA's tag, and green and blue number the actor."""
    tags, actors = instances[..., 0], instances[..., 1] * np.int32(256) + instances[..., 2]
    for name, own_tags in ACTOR_TAGS.items():
        of_class = np.isin(tags, own_tags)
        yield from ((name, of_class & (actors == actor)) for actor in np.unique(actors[of_class]))
    count, parts = cv2.connectedComponents((tags == LIGHT_TAG).view(np.uint8))
    yield from (("traffic_light", parts == part) for part in range(1, count))


def make(clone, output):
    source = clone / "Docs/CARLARainDataset"
    categories = [{"id": label, "name": name} for label, name in CARLA.items()]
    cocos = {
        split: {"images": [], "annotations": [], "categories": categories}
        for split in SPLIT_OF_REMAINDER.values()
    }
    for index, file in enumerate(sorted((source / "depth").iterdir())):
        if not (split := SPLIT_OF_REMAINDER.get(index % 4)):
            continue
        rgb, depth, instances = (
            cv2.resize(read_rgb(path), (1600, 800), interpolation=interpolation)
            for path, interpolation in (
                (source / f"background/{file.stem}..jpg", cv2.INTER_AREA),
                (file, cv2.INTER_NEAREST_EXACT),
                (source / "instance_segmentation" / file.name, cv2.INTER_NEAREST_EXACT),
            )
        )
        images, annotations = cocos[split]["images"], cocos[split]["annotations"]
        for side, view in VIEWS.items():
            name, image_id = f"{file.stem.removeprefix('seq')}_{side}.png", len(images) + 1
            for folder, pixels in (("rgb", rgb[view][..., ::-1]), ("depth", depth[view][..., 0])):
                png = cv2.imencode(".png", pixels)[1].tobytes()
                write_atomically(output / split / folder / name, png)
            images.append({"id": image_id, "file_name": f"rgb/{name}", "height": 600, "width": 800})
            for kind, mask in objects(instances[view]):
                if mask.sum() >= MIN_PIXELS:
                    box = cv2.boundingRect(mask.view(np.uint8))
                    entry = {
                        "image_id": image_id,
                        "category_id": find_label(kind, CARLA),
                        "bbox": box,
                    }
                    annotations.append({"id": len(annotations) + 1} | entry)
    for split, coco in cocos.items():
        write_atomically(output / split / "annotations.json", json.dumps(coco).encode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=Path)
    parser.add_argument("output", type=Path, help="a new folder, such as data/carla-rgbd")
    arguments = parser.parse_args()
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists")
    make(arguments.clone, arguments.output)
