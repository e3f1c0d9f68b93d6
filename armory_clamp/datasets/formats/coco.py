"""COCO's JSON, also as Roboflow, CVAT, Label Studio and FiftyOne export it."""

import json
import os
import re
from functools import partial
from pathlib import Path

import msgspec

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import read_bytes, reading
from armory_clamp.datasets.formats.base import WHOLE, Labels, Picture, Splits
from armory_clamp.datasets.paths import (
    PictureFinder,
    frame_name,
    list_files,
    split_named,
    subfolder,
)

_HEAD_BYTES = 1_000_000
_Id = int | float | str
_Flag = bool | float | None


class _Image(msgspec.Struct, gc=False):
    id: _Id
    file_name: str
    width: float | None = None
    height: float | None = None


class _Attributes(msgspec.Struct, gc=False):
    rotation: float | str | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: _Id
    category_id: _Id
    bbox: tuple[float, ...] | None = None
    # Left undecoded: polygons are most of a file, and matter only where there is no box.
    segmentation: msgspec.Raw = msgspec.Raw(b"[]")
    area: float | None = None
    iscrowd: _Flag = None
    ignore: _Flag = None
    difficult: _Flag = None
    attributes: _Attributes | list[object] | None = None


class _Category(msgspec.Struct):
    id: _Id
    name: str | int
    supercategory: object = None


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def find(path: Path) -> Splits:
    """A JSON file, or those in a folder or its annotations/ that hold COCO's lists."""
    if path.is_file():
        if path.suffix.lower() != ".json":
            return {}
        is_nested = path.absolute().parent.name.lower() == "annotations"  # COCO's own layout
        root = Path(os.path.normpath(path.parent / "..")) if is_nested else path.parent
        return {WHOLE: partial(_read, path, root)}
    if (path / "annotations.json").is_file():
        return {WHOLE: partial(_read, path / "annotations.json", path)}
    files = [
        folder / file
        for folder in filter(None, (path, subfolder(path, ["annotations"])))
        for file in list_files(folder, {".json"}, recursive=False)
        if _looks_like_coco(folder / file)
    ]
    # COCO's captions and keypoints lie beside its instances.
    files = [file for file in files if file.name.startswith("instances_")] or files
    names = [split_named(file.stem) or file.stem for file in files]
    if len(set(names)) < len(names):
        names = [file.stem for file in files]
    elif len(files) == 1 and not split_named(names[0]):
        names = [WHOLE]
    return {name: partial(_read, file, path) for name, file in zip(names, files, strict=True)}


def _looks_like_coco(path: Path) -> bool:
    with reading(path, "JSON file"), path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    text = head.decode(json.detect_encoding(head), errors="replace")
    return bool(re.search(r'"images"\s*:\s*\[|"category_id"', text)) and text.lstrip()[0] == "{"


def _read(path: Path, root: Path) -> Labels:
    labels = Labels("COCO", root, path, box_format="xywh")
    with reading(path, "COCO file"):
        coco = _decode(path)
        categories = _without_unused_parents(coco)
        labels.categories = [str(category.name) for category in categories]
        image_index = _indices([image.id for image in coco.images], "images", path)
        category_index = _indices([category.id for category in categories], "categories", path)
        for index, each in enumerate(coco.annotations):
            picture = image_index.get(_key(each.image_id))
            category = category_index.get(_key(each.category_id))
            box = each.bbox or _polygons_box(each.segmentation)
            if picture is None or category is None or len(box) != 4:
                fault = ".bbox: expected four numbers"
                if picture is None:
                    fault = f": no image has id {each.image_id}"
                elif category is None:
                    fault = f": no category has id {each.category_id}"
                raise InputError(f"{path}: annotations.{index}{fault}")
            is_crowd = bool(each.iscrowd or each.ignore or each.difficult)
            degrees = float(getattr(each.attributes, "rotation", 0) or 0)
            labels.add_box(picture, category, box, is_crowd, degrees, each.area or 0)
        coco.annotations.clear()  # they hold the file's bytes in memory
        finder = PictureFinder(root, path)
        labels.pictures = [_picture(image, finder) for image in coco.images]
    return labels


def _decode(path: Path) -> _File:
    content = read_bytes(path)
    if (encoding := json.detect_encoding(content)) != "utf-8":  # all that msgspec reads
        content = content.decode(encoding).encode()
    if b"NaN" in content:  # not JSON, but Python writes it for a missing value
        content = re.sub(rb":\s*NaN\b", b":null", content)
    try:
        return msgspec.json.decode(content, type=_File, strict=False)
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: not a readable COCO file ({error})") from None


def _without_unused_parents(coco: _File) -> list[_Category]:
    """Roboflow lists the project itself as a category, the parent of the others."""
    used = {_key(category) for category in {each.category_id for each in coco.annotations}}
    parents = [each.supercategory for each in coco.categories if _key(each.id) in used]
    return [each for each in coco.categories if _key(each.id) in used or each.name not in parents]


def _key(id_: _Id) -> str:
    """One tool writes an id as 1, another as "1" or 1.0."""
    return str(id_).removesuffix(".0")


def _indices(ids: list[_Id], section: str, path: Path) -> dict[str, int]:
    indices = {_key(id_): index for index, id_ in enumerate(ids)}
    if len(indices) < len(ids):
        raise InputError(f"{path}: two {section} have the same id")
    return indices


def _polygons_box(segmentation: msgspec.Raw) -> tuple[float, ...]:
    polygons = msgspec.json.decode(segmentation)
    points = [n for polygon in polygons for n in polygon] if isinstance(polygons, list) else []
    if not points:
        return ()
    x, y = points[::2], points[1::2]
    return min(x), min(y), max(x) - min(x), max(y) - min(y)


def _picture(image: _Image, finder: PictureFinder) -> Picture:
    file = finder.find(image.file_name)
    name = file.removeprefix("rgb/").removeprefix("images/")
    if not image.file_name.startswith("data"):  # FiftyOne's folder, unless the file says it too
        name = name.removeprefix("data/")
    size = (round(image.width), round(image.height)) if image.width and image.height else None
    return Picture(frame_name(name), file, finder.listed_in, size)
