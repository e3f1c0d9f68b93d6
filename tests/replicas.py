"""Small stand-ins for Armory's official archives, laid out as its loaders expect them."""

import hashlib
import json
import tarfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
from PIL import Image

from armory_clamp.datasets.synthetic import StreetSettings, SyntheticStreets
from tests.helpers import pack

CHECKER = np.random.default_rng(0).integers(20, 236, (24, 3))
_UNUSED = dict.fromkeys(["date_captured", "license", "coco_url", "flickr_url"], "")
_ANNOTATIONS = {
    "v1": "annotations/coco_annotations.json",
    "street": "_out/kwcoco_annotations_without_patch_and_sans_tiny_objects.json",
}


def _save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        Image.fromarray(content).save(path, compress_level=1)
    elif path.suffix == ".npy":
        np.save(path, content)
    elif path.suffix == ".csv":
        np.savetxt(path, content, "%d", ",")
    else:
        path.write_text(json.dumps(content))


def _files(release, split, name, frame):
    """The file name that the annotations give, and the frame's files."""
    depth = pack(frame.depth.metres()) if release == "overhead" else frame.depth.channels()
    mask = frame.site.to_metadata()["mask"]
    if release == "v1":
        return f"{name}.png", {
            f"{name}.png": frame.rgb,
            f"{name}_Depth.png": depth,
            f"{name}SS.png": np.where(mask, (180, 130, 70), (180, 130, 0)).astype(np.uint8),
            f"annotations/{name}.csv": CHECKER * 0.8,
            "annotations/xrite_passport_colors_sRGB-GMB-2005.csv": CHECKER,
        }
    street = (release, split) == ("street", "dev")
    top = "_out/" * street
    rgb = f"_out/sensor.camera.rgb.1/{name}.png" if street else f"rgb/{name}.png"
    return rgb if street else f"{name}.png", {
        rgb: frame.rgb,
        f"{'_out/sensor.camera.depth.2' if street else 'depth'}/{name}.png": depth,
        f"{top}foreground_mask/{name}.png": mask,
        f"{top}patch_metadata/{name}_coords.npy": frame.site.corners.astype(np.int32),
        f"{top}patch_metadata/{name}_avg_depth.npy": np.float64(20),
    }


def write_release(folder, release, split):
    """Two frames, listed out of order. Returns the archive and its SHA-256."""
    width, height = (800, 600) if release == "v1" else (1280, 960)
    frames = SyntheticStreets(StreetSettings(size=2, width=width, height=height), split)
    root, images, annotations = folder / release / split, [], []
    for image_id, (name, frame) in enumerate(zip(["2000", "1000"], frames, strict=True)):
        file_name, files = _files(release, split, name, frame)
        for file, content in files.items():
            _save(root / file, content)
        image = {"id": image_id, "file_name": file_name, "width": width, "height": height}
        if release != "v1":
            image |= _UNUSED | ({"video_id": 0, "frame_index": 0} if release == "street" else {})
        images.append(image)
        found = list(zip(frame.objects.boxes.tolist(), frame.objects.labels.tolist(), strict=True))
        found = [each for each in found if release != "overhead" or each[1] != 3]
        corners = frame.site.corners
        if (release, split) == ("v1", "dev"):
            found.append(([*corners.min(axis=0), *corners.max(axis=0)], 4))
        for (x1, y1, x2, y2), label in found:
            as_corners = (release, split) == ("street", "dev")
            annotations.append(
                {
                    "id": len(annotations),
                    "image_id": image_id,
                    "category_id": label,
                    "bbox": [x1, y1, x2, y2] if as_corners else [x1, y1, x2 - x1, y2 - y1],
                    "areas" if release == "v1" else "area": 1,
                    "iscrowd": 0,
                    "segmentation": [(corners[[0, 1, 2, 3, 0]].ravel() + 0.3).tolist()],
                }
            )
    categories = [{"id": 1, "name": "Pedestrian", "supercategory": ""}]
    coco = {"images": images, "annotations": annotations[::-1], "categories": categories}
    named = _ANNOTATIONS.get(release) if release == "v1" or split == "dev" else None
    _save(root / (named or "kwcoco_annotations.json"), coco)
    archive = folder / f"{release}_{split}.tar.gz"
    with tarfile.open(archive, "w:gz", compresslevel=1) as members:
        members.add(root, split)
    return archive, hashlib.sha256(archive.read_bytes()).hexdigest()


@contextmanager
def served(folder):
    """The folder's URL on loopback, and the list of paths that were asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()
