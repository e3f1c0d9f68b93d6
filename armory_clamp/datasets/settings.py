"""How the files of a data set are to be read. `docs/data.md` explains each setting."""

import math
import re
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from armory_clamp._support.settings import Settings
from armory_clamp.classes import ClassMap

BoxFormat = Literal["xywh", "xyxy", "cxcywh"]
BoxUnits = Literal["pixels", "fractions"]


class CameraSettings(Settings):
    """The focal length in pixels, or the horizontal field of view in degrees."""

    focal: float | None = Field(default=None, ge=20)  # less is millimetres, or a share of the width
    fov: float | None = Field(default=None, gt=math.pi, lt=180)  # less is radians

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.focal and self.fov:
            raise ValueError("give focal or fov, not both")
        return self

    def focal_length(self, width: int) -> float | None:
        """In pixels of a frame of this width, or None if neither setting is given."""
        return width / 2 / math.tan(math.radians(self.fov) / 2) if self.fov else self.focal


class FolderSettings(CameraSettings):
    """With "auto", a format's own convention is used, and files that contradict it are refused."""

    label_format: Literal["auto", "coco", "yolo", "voc", "kitti"] = "auto"
    subset: str | None = None
    class_map: ClassMap = Field(default={})
    box_format: BoxFormat | Literal["auto"] = "auto"
    box_units: BoxUnits | Literal["auto"] = "auto"
    crowds: Literal["ignore", "objects"] = "ignore"
    exif: Literal["apply", "ignore"] = "apply"
    depth_folder: str | None = None
    depth_encoding: Literal["auto", "log", "packed", "metres"] = "auto"
    depth_scale: PositiveFloat | None = None
    depth_range: tuple[NonNegativeFloat, NonNegativeFloat] | None = None
    view_pattern: re.Pattern[str] = re.compile(r"(?i)[_-](left|right)$")
    scene_tolerance: float = Field(default=0.5, ge=0, le=1)
    placements: Path | None = None

    @model_validator(mode="after")
    def _one_depth_unit(self) -> Self:
        if self.depth_scale not in (None, 1) and self.depth_encoding != "metres":
            raise ValueError("depth_scale applies only to the depth encoding 'metres'")
        if self.depth_range and self.depth_encoding != "auto":
            raise ValueError("give depth_range or depth_encoding, not both")
        if self.depth_range and self.depth_range[0] == self.depth_range[1]:
            raise ValueError("depth_range needs two different distances")
        return self


def option(key: str, value: object) -> str:
    """How a message names a setting: for the command line, and for a config or `load_data`."""
    return f"`--{key.replace('_', '-')} {value}` (`{key}` in a config)"
