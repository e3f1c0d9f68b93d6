"""Pascal VOC's XML files, also as LabelImg, Roboflow, CVAT and FiftyOne write them."""

from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import read_bytes, reading
from armory_clamp.datasets.formats.base import (
    Labels,
    Picture,
    Splits,
    Subset,
    label_files,
    numbers_in,
    paired,
    subsets,
)
from armory_clamp.datasets.paths import PICTURE_FOLDERS, PictureFinder, subfolder

_LABEL_FOLDERS = ("annotations", "labels", "xml", "xmls")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def find(path: Path) -> Splits:
    """XML files in Annotations/ or beside the pictures, and the splits in ImageSets/Main/."""
    pictures = subfolder(path, PICTURE_FOLDERS) or path
    for folder in filter(None, (subfolder(path, _LABEL_FOLDERS), pictures)):
        files = label_files(folder, ".xml", recursive=folder != path)
        if files and (folder != pictures or any(map(_looks_like_voc, files.values()))):
            lists = subsets(files, path / "ImageSets/Main")
            read = partial(_read, path, pictures, folder, files)
            return {name: partial(read, subset) for name, subset in lists.items()}
    return {}


def _looks_like_voc(path: Path) -> bool:
    return b"<annotation" in read_bytes(path).replace(b"\0", b"")  # UTF-16 has zeros between


def _read(
    root: Path, pictures: Path, source: Path, files: dict[str, Path], subset: Subset
) -> Labels:
    labels, finder = Labels("Pascal VOC", root, source), PictureFinder(root, source)
    for index, (name, file, xml) in enumerate(paired(pictures, files, subset, pictures != root)):
        annotation = _parse(xml)
        if file:
            file = (pictures / file).relative_to(root).as_posix()
        else:  # files get renamed while <filename> stays, so it is the second choice
            file = finder.find(_text(annotation, "filename") or f"{name}.jpg")
        sides = [_text(annotation, f"size/{side}") or "0" for side in ("width", "height")]
        width, height = map(round, numbers_in(sides, f"{xml}: size"))
        size = (width, height) if width and height else None
        labels.pictures.append(Picture(name, file, xml, size))
        # The challenge counts pixels from 1 and includes both ends. Labelling tools do not.
        first = 1 if "VOC20" in _text(annotation, "source/database") else 0
        for number, each in enumerate(annotation.findall("object"), start=1):
            where = f"{xml}: object {number}"
            corners = [_text(each, f"bndbox/{corner}") for corner in _CORNERS]
            if not (_text(each, "name") and all(corners)):
                raise InputError(
                    f"{where}: expected a name, and a bndbox with {', '.join(_CORNERS)}"
                )
            rotation = _text(each, "attributes/attribute[name='rotation']/value") or "0"
            x1, y1, x2, y2, degrees = numbers_in([*corners, rotation], where)
            is_difficult = _text(each, "difficult").lower() in ("1", "1.0", "true", "yes")
            box = (x1 - first, y1 - first, x2, y2)
            labels.add_box(index, labels.category(_text(each, "name")), box, is_difficult, degrees)
    return labels


def _parse(path: Path) -> Element:
    from defusedxml.ElementTree import fromstring

    with reading(path, "XML file"):
        annotation: Element = fromstring(read_bytes(path))
    for element in annotation.iter():
        element.tag = element.tag.rpartition("}")[2]  # without any namespace
    if annotation.tag != "annotation":
        raise InputError(
            f"{path}: starts with <{annotation.tag}>, and not Pascal VOC's <annotation>; "
            "export the labels as Pascal VOC, COCO, YOLO or KITTI"
        )
    return annotation


def _text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()
