"""The arguments of ART's `generate`, as frames and targets."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from armory_clamp._support.errors import InputError
from armory_clamp.classes import Classes
from armory_clamp.constraints.arrays import check_layout, split_frame
from armory_clamp.datasets.releases import PATCH_CLASS
from armory_clamp.defenses.art import Layout
from armory_clamp.frame import Frame, Objects
from armory_clamp.site import PatchSite

Entries = Sequence[Mapping[str, Any]]


def frames_of(x: Any, layout: Layout, y_patch_metadata: Entries | None) -> list[Frame]:
    """Each picture of a batch, or of a list of pictures in `layout`, with its site."""
    if isinstance(x, np.ndarray) and x.ndim != 4:
        check_layout(x)
    if y_patch_metadata is None or len(y_patch_metadata) != len(x):
        raise InputError(f"y_patch_metadata: expected one entry for each of {len(x)} frames")
    frames = []
    for index, (picture, metadata) in enumerate(zip(x, y_patch_metadata, strict=True)):
        picture = np.moveaxis(picture, 0, -1) if layout.channels_first else np.asarray(picture)
        check_layout(picture[None])
        if picture.dtype != np.uint8:
            picture = np.ascontiguousarray(picture / np.float32(layout.white))
            np.nan_to_num(picture[..., 3:], copy=False, nan=1)  # a hole is the far plane
        rgb, depth = split_frame(np.ascontiguousarray(picture), f"x[{index}]")
        site = PatchSite.from_metadata(metadata, rgb.shape[:2])
        frames.append(Frame(f"x[{index}]", rgb, depth, site=site))
    return frames


def targets_of(
    y: Entries | None, count: int, classes: Classes, required: bool
) -> list[Objects | None]:
    """The objects in `y` for each of `count` frames, or None for each if there is no `y`."""
    if (y is None and required) or (y is not None and len(y) != count):
        raise InputError(f"y: expected target boxes for each of {count} frames")
    return [None] * count if y is None else [objects_of(entry, classes) for entry in y]


def objects_of(entry: Mapping[str, Any], classes: Classes) -> Objects:
    """One frame's `boxes` and `labels`, as far as a detector with these classes knows them."""
    if "boxes" not in entry or "labels" not in entry:
        raise InputError("y: each frame's entry needs 'boxes' and 'labels'")
    objects = Objects.of(entry["boxes"], entry["labels"])
    if len(objects.boxes) != len(objects.labels):
        raise InputError(f"y: {len(objects.boxes)} boxes, but {len(objects.labels)} labels")
    if not classes:
        return objects
    # Armory's releases label the green screen, and a detector may lack one of CARLA's classes.
    if unknown := set(objects.labels.tolist()) - {*classes, *range(PATCH_CLASS + 1)}:
        raise InputError(f"y: the detector has no class {max(unknown)}")
    return objects.relabelled({label: label for label in classes})
