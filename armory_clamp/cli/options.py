"""What several commands share."""

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from armory_clamp._support.errors import InputError

if TYPE_CHECKING:
    from rich.progress import Progress

    from armory_clamp.datasets import FolderSettings, FrameFolder


class DepthEncoding(StrEnum):
    auto = "auto"
    log = "log"
    packed = "packed"
    metres = "metres"


LABELLED = "A COCO folder, or its annotation file."
ANY_DATA = (
    "A COCO folder or file, a folder with rgb/ and perhaps depth/, a folder of images, or an image."
)
EncodingOption = Annotated[DepthEncoding, typer.Option(help="How the depth files are encoded.")]
ScaleOption = Annotated[float, typer.Option(help="Metres per unit, for the encoding 'metres'.")]
ClassMapOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=CLASS",
        help="Count a category as pedestrian, vehicle or traffic_light, or as none. Repeatable.",
    ),
]


def folder_settings(encoding: str, scale: float, class_map: list[str] | None) -> "FolderSettings":
    from armory_clamp._support.settings import parse
    from armory_clamp.classes import our_class
    from armory_clamp.datasets import FolderSettings

    classes: dict[str, str | None] = {}
    for entry in class_map or ():
        name, _, ours = (part.strip() for part in entry.rpartition("="))
        if not name:
            raise InputError(f"--class-map: expected NAME=CLASS, such as rider=pedestrian: {entry}")
        classes[name] = None if ours.lower() == "none" else our_class(ours) or ours
    settings = {"depth_encoding": str(encoding), "depth_scale": scale, "class_map": classes}
    return parse(FolderSettings, settings, "options")


def open_folders(paths: Sequence[Path], settings: "FolderSettings") -> list["FrameFolder"]:
    from armory_clamp.classes import check_class_map
    from armory_clamp.datasets import FrameFolder

    folders = [FrameFolder(path, settings) for path in paths]
    categories = (name for folder in folders for name in folder.categories)
    check_class_map(categories, settings.class_map, "the data")
    return folders


def progress_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not console.is_terminal)
