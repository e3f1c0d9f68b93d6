"""Saving frames in each label format, as its specification lays it out."""

import json

from PIL import Image

from armory_clamp.classes import ANY_CLASS


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content, "utf-8")
    else:
        Image.fromarray(content).save(path)


def named_boxes(frame, objects=None):
    objects = objects or frame.objects
    names = dict(frame.classes) | {ANY_CLASS: "DontCare"}
    rows = zip(objects.labels.tolist(), objects.boxes.tolist(), strict=True)
    return [(names[label], box) for label, box in rows]


def write_pictures(frames, pictures, depth=None):
    for frame in frames:
        write(pictures / f"{frame.name}.png", frame.rgb)
        if depth:
            write(depth / f"{frame.name}.png", frame.depth.values)


def coco_of(frames, prefix=""):
    names = list(frames[0].classes.values())
    return {
        "images": [
            {"id": index, "file_name": f"{prefix}{frame.name}.png"}
            | dict(zip(("height", "width"), frame.rgb.shape, strict=False))
            for index, frame in enumerate(frames)
        ],
        "categories": [{"id": index, "name": name} for index, name in enumerate(names, start=1)],
        "annotations": [
            {"image_id": index, "category_id": names.index(name) + 1}
            | {"bbox": [x1, y1, x2 - x1, y2 - y1]}
            for index, frame in enumerate(frames)
            for name, (x1, y1, x2, y2) in named_boxes(frame)
        ],
    }


def yolo_text(frame, as_polygons=False):
    height, width = frame.rgb.shape[:2]
    lines = []
    for name, (x1, y1, x2, y2) in named_boxes(frame):
        x, y = (x1 + x2) / 2, (y1 + y2) / 2
        numbers = [x, y1, x2, y, x, y2, x1, y] if as_polygons else [x, y, x2 - x1, y2 - y1]
        shares = (f"{n / (width, height)[at % 2]:.6f}" for at, n in enumerate(numbers))
        lines.append(" ".join([str(list(frame.classes.values()).index(name)), *shares]) + "\n")
    return "".join(lines)


def voc_text(frame):
    height, width = frame.rgb.shape[:2]
    objects = "".join(
        f"<object>\n<name>{name}</name><difficult>{difficult}</difficult>\n<bndbox>"
        f"<xmin>{x1:g}</xmin><ymin>{y1:g}</ymin><xmax>{x2:g}</xmax><ymax>{y2:g}</ymax>"
        "</bndbox>\n</object>\n"
        for difficult, each in enumerate((frame.objects, frame.crowds))
        for name, (x1, y1, x2, y2) in named_boxes(frame, each)
    )
    size = f"<size><width>{width}</width><height>{height}</height></size>"
    return f"<annotation>\n<filename>{frame.name}.png</filename>\n{size}\n{objects}</annotation>\n"


def kitti_text(frame):
    return "".join(
        f"{name} 0.00 0 -1.50 {x1:.2f} {y1:.2f} {x2:.2f} {y2:.2f} 1.5 1.6 3.9 1 2 9 0.1\n"
        for each in (frame.objects, frame.crowds)
        for name, (x1, y1, x2, y2) in named_boxes(frame, each)
    )


def write_labels(frames, folder, text_of, suffix=".txt"):
    for frame in frames:
        write(folder / f"{frame.name}{suffix}", text_of(frame))


def as_coco(root, frames):
    write_pictures(frames, root / "images", root / "depth")
    write(root / "annotations.json", json.dumps(coco_of(frames), indent=1))


def as_yolo(root, frames):
    write_pictures(frames, root / "images/val", root / "depth/val")
    write_labels(frames, root / "labels/val", yolo_text)
    names = "".join(f"  {at}: {name}\n" for at, name in enumerate(frames[0].classes.values()))
    write(root / "data.yaml", f"path: .\nval: images/val\nnames:\n{names}")


def as_voc(root, frames):
    write_pictures(frames, root / "JPEGImages", root / "depth")
    write_labels(frames, root / "Annotations", voc_text, ".xml")


def as_kitti(root, frames):
    write_pictures(frames, root / "image_2", root / "depth")
    write_labels(frames, root / "label_2", kitti_text)


FORMATS = {"coco": as_coco, "yolo": as_yolo, "voc": as_voc, "kitti": as_kitti}
