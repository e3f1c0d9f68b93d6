"""YOLOs in Darknet's format: a `.cfg` and its `.weights`."""

from pathlib import Path
from typing import Any

from pydantic import Field
from torch import Tensor

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import check_pixels
from armory_clamp._support.settings import Settings, parse
from armory_clamp.models.detector import Candidates, Detector
from armory_clamp.models.families.darknet_files import Weights, read_sections
from armory_clamp.models.families.darknet_layers import Head, Network
from armory_clamp.models.families.heads import COCO_80, Names, head_classes, named_columns
from armory_clamp.models.families.resizing import Resize, size_of
from armory_clamp.models.families.windowable import Windowable
from armory_clamp.models.names_file import read_names

_GREY = 0.5  # of its letterbox


class DarknetSettings(Settings):
    """The thresholds are those with which Darknet measures mAP.

    cfg: by default, the file beside the weights that has their name.
    letterbox: whether frames keep their proportions. By default, as `letter_box` in the `.cfg`.
    """

    cfg: Path | None = None
    letterbox: bool | None = None
    min_score: float = Field(default=0.005, ge=0, lt=1)
    nms_iou: float = Field(default=0.45, gt=0, le=1)


class DarknetYolo(Windowable):
    """YOLOv2 to YOLOv4 and their kin. A box's score is its objectness times its class score."""

    is_deterministic = runs_in_batches = True
    max_detections = 300

    def __init__(self, weights: Path, classes: Names | None, settings: DarknetSettings) -> None:
        cfg = settings.cfg.expanduser() if settings.cfg else weights.with_suffix(".cfg")
        net, *sections = read_sections(cfg)
        if net.whole("channels", 3) != 3:
            raise net.error("must take three channels")
        self.size = net.whole("height"), net.whole("width")
        check_pixels(self.size, cfg)
        self.model = Network(sections, Weights(weights), self.size).eval().requires_grad_(False)
        counts = {layer.class_count for layer in self.model.layers if isinstance(layer, Head)}
        if len(counts) != 1:
            raise InputError(f"{cfg}: needs [yolo] or [region] layers with one number of classes")
        (count,) = counts
        self.classes = head_classes(classes or _names_beside(cfg, count), count)
        self.letterbox = (
            net.flag("letter_box") if settings.letterbox is None else settings.letterbox
        )
        self.min_score, self.nms_iou = settings.min_score, settings.nms_iou

    def candidates(self, x: Tensor) -> Candidates:
        resize = self.resize_for(x)
        rows = self.model.decoded(self.network(resize.pad(resize.scale(x), _GREY)))
        return Candidates(resize.to_frame(rows[:, :4]), named_columns(rows[:, 4:], self.classes))

    def dense_network(self) -> Network:
        return self.model

    def resize_for(self, x: Tensor) -> Resize:
        if not self.letterbox:
            return Resize.stretch(size_of(x), self.size)
        (height, width), (tall, wide) = size_of(x), self.size
        scaled = (
            min(tall, max(1, height * wide // width)),
            min(wide, max(1, width * tall // height)),
        )
        return Resize.centred(size_of(x), scaled, self.size)


def load_darknet(weights: Path | None, classes: Names | None, **settings: Any) -> Detector:
    """The model in the `.weights` file `weights`. `DarknetSettings` lists the settings.

    Without `classes`, they come from a `.names` file beside the `.cfg`, or are COCO's 80.
    """
    chosen = parse(DarknetSettings, settings, "detector")
    if not (weights := weights or (chosen.cfg and chosen.cfg.with_suffix(".weights"))):
        raise InputError("weights_file: a Darknet detector needs its .weights file")
    return DarknetYolo(weights.expanduser(), classes, chosen)


def _names_beside(cfg: Path, count: int) -> list[str]:
    if (own := cfg.with_suffix(".names")).is_file():
        return read_names(own)
    listed = map(read_names, sorted(cfg.parent.glob("*.names")))
    fitting = [names for names in listed if len(names) == count]
    if len(fitting) == 1:
        return fitting[0]
    if not fitting and count == len(COCO_80):
        return COCO_80
    raise InputError(f"classes: name the {count} of {cfg}, or list them in {own.name} beside it")
