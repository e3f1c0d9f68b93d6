"""What several commands share."""

import inspect
from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from armory_clamp._support.errors import InputError
from armory_clamp._support.imports import parameters_of, quick_imports

if TYPE_CHECKING:
    from rich.progress import Progress

    from armory_clamp.datasets import FolderSettings, FrameFolder

LABELLED = "A COCO, YOLO, Pascal VOC or KITTI folder, a COCO file, or YOLO's YAML."
ANY_DATA = "Labelled data, a folder with rgb/ and perhaps depth/, a folder of images, or an image."

LabelFormat = StrEnum("LabelFormat", "coco yolo voc kitti")
BoxFormat = StrEnum("BoxFormat", "xywh xyxy cxcywh")
BoxUnits = StrEnum("BoxUnits", "pixels fractions")
Crowds = StrEnum("Crowds", "ignore objects")
Exif = StrEnum("Exif", "apply ignore")
DepthEncoding = StrEnum("DepthEncoding", "auto log packed metres")


def with_data_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options about reading data, as its parameter `reading: FolderSettings`."""
    return with_options(command, _data_options, "reading", _folder_settings)


def with_options(
    command: Callable[..., None],
    declared: Callable[..., None],
    parameter: str,
    gather: Callable[[dict[str, Any]], Any],
) -> Callable[..., None]:
    """Add the options of `declared` to a command. Its `parameter` gets them, through `gather`."""
    own, added = (parameters_of(each) for each in (command, declared))

    @wraps(command)
    def run(**given: Any) -> None:
        with quick_imports():
            gathered = gather({name: given.pop(name) for name in added})
        command(**given, **{parameter: gathered})

    parameters = [
        each.replace(kind=each.KEYWORD_ONLY)
        for name, each in {**own, **added}.items()
        if name != parameter
    ]
    # Typer reads both of these.
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def _data_options(
    class_map: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=CLASS",
            help="Count a category as another class, drop it with `none`, or make its boxes "
            "ignored regions with `ignore`. Repeatable.",
        ),
    ] = None,
    label_format: Annotated[
        LabelFormat | None, typer.Option(help="Which labels to read, if a folder holds several.")
    ] = None,
    subset: Annotated[
        str | None,
        typer.Option(
            "--subset",
            "--split",
            metavar="NAME",
            help="The data's own split to read. Default: val to score, and train to fit.",
        ),
    ] = None,
    box_format: Annotated[
        BoxFormat | None, typer.Option(help="A box's four numbers. Default: the format's own.")
    ] = None,
    box_units: Annotated[
        BoxUnits | None, typer.Option(help="Fractions are 0-1. Default: the format's own.")
    ] = None,
    crowds: Annotated[
        Crowds | None, typer.Option(help="What crowds and difficult boxes are. Default: ignore.")
    ] = None,
    exif: Annotated[
        Exif | None,
        typer.Option(help="Ignore EXIF rotation if labels are on raw pixels. Default: apply."),
    ] = None,
    depth_folder: Annotated[
        str | None, typer.Option(metavar="NAME", help="The folder of depth files. Default: depth.")
    ] = None,
    depth_encoding: Annotated[
        DepthEncoding | None, typer.Option(help="How the depth files are encoded. Default: auto.")
    ] = None,
    depth_scale: Annotated[
        float | None, typer.Option(help="Metres per unit, for the encoding 'metres'.")
    ] = None,
    depth_range: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="BLACK WHITE", help="For linear grey depth: the metres of its ends."),
    ] = None,
    fov: Annotated[
        float | None, typer.Option(help="The camera's horizontal field of view, in degrees.")
    ] = None,
    focal: Annotated[
        float | None, typer.Option(help="The camera's focal length, in pixels.")
    ] = None,
    scene_tolerance: Annotated[
        float | None,
        typer.Option(help="How much frames of one scene may differ; 0 keeps all apart."),
    ] = None,
) -> None:
    """Declares the options. Each is named as its field of `FolderSettings`."""


def _folder_settings(options: dict[str, Any]) -> FolderSettings:
    from armory_clamp._support.settings import parse
    from armory_clamp.classes import IGNORE
    from armory_clamp.datasets import FolderSettings

    class_map: dict[str, str | None] = {}
    for entry in options.pop("class_map") or ():
        name, _, new = (part.strip() for part in entry.rpartition("="))
        if not (name and new):
            raise InputError(f"--class-map: expected NAME=CLASS, such as rider=pedestrian: {entry}")
        class_map[name] = {"none": None, IGNORE: IGNORE}.get(new.lower(), new)
    given = {
        name: str(value) if isinstance(value, StrEnum) else value
        for name, value in options.items()
        if value is not None
    }
    return parse(FolderSettings, given | {"class_map": class_map}, "options")


def open_folders(
    paths: Sequence[Path], settings: FolderSettings, to_fit: bool = False
) -> list[FrameFolder]:
    """Each path's frames, checked. With `to_fit`, those of its train split if it has one."""
    from armory_clamp.classes import check_class_map
    from armory_clamp.datasets import FrameFolder

    folders = [FrameFolder(path, settings, to_fit) for path in paths]
    categories = [name for folder in folders for name in folder.categories]
    check_class_map(categories, settings.class_map, "the data")
    for folder in folders:
        folder.check()
    return folders


def named_detector(
    name: str, weights: Path | None = None, classes: str | None = None, class_map: Any = None
) -> Any:
    """The detector that `--detector`, `--weights` and `--classes` describe."""
    from armory_clamp.evaluation.config import PLUGIN
    from armory_clamp.evaluation.loading import Host, load_model
    from armory_clamp.models.sections import model_section

    section = model_section(name, weights, classes, class_map or {}, depth=False)
    return load_model({"module": PLUGIN} | section, Host())


def progress_bar() -> Progress:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not console.is_terminal)
