"""COCO annotations, with categories mapped to the three classes by name."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import pydantic.dataclasses

from armory_clamp._support.errors import InputError
from armory_clamp._support.settings import parse_file
from armory_clamp.classes import ClassMap, number_categories
from armory_clamp.frame import Objects

# Slots, since a file can hold millions of these.
_entry = pydantic.dataclasses.dataclass(
    slots=True, config=pydantic.ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)
)


@_entry
class _Image:
    id: str
    file_name: str
    width: int | None = None
    height: int | None = None


@_entry
class _Annotation:
    image_id: str
    category_id: str
    bbox: tuple[float, float, float, float]
    iscrowd: bool = False


@_entry
class _Category:
    id: str
    name: str


@_entry
class _CocoFile:
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


@dataclass(frozen=True, slots=True)
class LabelledImage:
    file_name: str
    size: tuple[int | None, int | None]
    objects: Objects
    crowds: Objects


def read_coco(path: Path, class_map: ClassMap) -> tuple[list[LabelledImage], list[str]]:
    """A COCO file's images in order, and the names of its categories."""
    coco = parse_file(_CocoFile, path)
    _, known = number_categories((category.name for category in coco.categories), class_map)
    labels = {category.id: known.get(category.name) for category in coco.categories}
    image_ids = {image.id for image in coco.images}
    if len(image_ids) < len(coco.images):
        raise InputError(f"{path}: two images have the same id")
    found = defaultdict(list)
    for index, annotation in enumerate(coco.annotations):
        if annotation.image_id not in image_ids:
            raise InputError(f"{path}: annotations.{index}: no image has id {annotation.image_id}")
        if annotation.category_id not in labels:
            raise InputError(
                f"{path}: annotations.{index}: no category has id {annotation.category_id}"
            )
        x, y, width, height = annotation.bbox
        if width < 0 or height < 0:
            raise InputError(f"{path}: annotations.{index}: bbox has a negative width or height")
        if label := labels[annotation.category_id]:
            box = (x, y, x + width, y + height)
            found[annotation.image_id, annotation.iscrowd].append((box, label))

    def objects(image: _Image, crowd: bool) -> Objects:
        rows = found.get((image.id, crowd), [])
        return Objects.of([box for box, _ in rows], [label for _, label in rows])

    images = [
        LabelledImage(
            image.file_name.replace("\\", "/"),
            (image.width, image.height),
            objects(image, crowd=False),
            objects(image, crowd=True),
        )
        for image in coco.images
    ]
    return images, [c.name for c in coco.categories]
