"""The raw outputs that ART's YOLO and DETR estimators expect of their models."""

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from armory_clamp.classes import Classes
from armory_clamp.frame import Detections
from armory_clamp.models.detector import Candidates, Detector, log_odds, softmax_log_odds
from armory_clamp.models.families.heads import best_per_box, named_columns
from armory_clamp.models.families.resizing import size_of, xyxy


class RawYolo(Detector):
    """A frozen `model` that gives 1xNx(5+K): centre and size in pixels, objectness, class scores.

    A box's score is its objectness times its class score.
    """

    is_deterministic = True

    def __init__(self, model: nn.Module, classes: Classes) -> None:
        self.model, self.classes = model, classes

    def candidates(self, x: Tensor) -> Candidates:
        (rows,) = self.model(x)
        log_scores = rows[:, 4:].clamp(min=torch.finfo(rows.dtype).tiny).log()
        logits = log_odds(log_scores[:, :1] + log_scores[:, 1:])
        boxes = box_convert(rows[:, :4], "cxcywh", "xyxy")
        return Candidates(boxes, named_columns(logits, self.classes))


class RawDetr(Detector):
    """A frozen `model` that gives `pred_logits`, with "no object" last, and `pred_boxes` in 0-1."""

    is_deterministic = True

    def __init__(self, model: nn.Module, classes: Classes) -> None:
        self.model, self.classes = model, classes

    def candidates(self, x: Tensor) -> Candidates:
        outputs = self.model(x)
        boxes = box_convert(outputs["pred_boxes"][0], "cxcywh", "xyxy") * xyxy(size_of(x), x)
        logits = softmax_log_odds(outputs["pred_logits"][0])[:, :-1]
        return Candidates(boxes, named_columns(logits, self.classes))

    @torch.no_grad()
    def detect(self, x: Tensor) -> Detections:
        return best_per_box(self.candidates(x), self.classes, self.min_score)
