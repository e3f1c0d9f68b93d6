"""Naming the outputs of a detector's head."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights
from torchvision.ops import batched_nms

from armory_clamp._support.errors import InputError
from armory_clamp.classes import Classes, by_label
from armory_clamp.frame import Detections
from armory_clamp.models.detector import Candidates

# A list whose positions are the labels, names by label, or "coco".
Names = Sequence[str] | Classes

# COCO's own numbering has gaps, and starts at 1. YOLOs number its 80 classes from 0.
COCO_91: list[str] = FasterRCNN_ResNet50_FPN_Weights.DEFAULT.meta["categories"]
COCO_80 = list(by_label(COCO_91).values())
_COCO_BY_SIZE = {80: COCO_80, 81: ["background", *COCO_80], 91: COCO_91}


def head_classes(names: Names | None, size: int, background: bool = False) -> dict[int, str]:
    """Names by label for a head with `size` labels, of which 0 may be the `background`.

    A list must name every label. Without `names`, they are called "class 1", "class 2" and so on.
    """
    first = 1 if background else 0
    if names is None:
        return {label: f"class {label}" for label in range(first, size)}
    if isinstance(names, str):
        if size not in _COCO_BY_SIZE:
            raise InputError(f"classes: the detector has {size} labels, not COCO's; list them")
        names = _COCO_BY_SIZE[size]
    if isinstance(names, Sequence) and len(names) != size:
        advice = "one for each, with the background first" if background else "one for each"
        raise InputError(
            f"classes: {len(names)} names for a detector with {size} labels; give {advice}"
        )
    classes = by_label(names)
    if beyond := [label for label in classes if not 0 <= label < size]:
        raise InputError(f"classes: the detector's labels are 0-{size - 1}, without {beyond[0]}")
    classes = {label: classes[label] for label in sorted(classes) if label >= first}
    if not classes:
        raise InputError("classes: none of the detector's labels has a name")
    return classes


def named_columns(logits: Tensor, classes: Classes) -> Tensor:
    """Of NxK logits with a column for each label, the columns of `classes`."""
    return logits if len(classes) == logits.shape[1] else logits[:, list(classes)]


def named_only(found: Detections) -> Detections:
    """Without the boxes whose label has no name, such as the gaps in COCO's numbering."""
    return found[np.isin(found.labels, list(found.classes))]


def best_per_box(
    found: Candidates, classes: Classes, min_score: float, nms_iou: float | None = None
) -> Detections:
    """Each candidate under its likeliest class, if that scores over `min_score`; the best first.

    With `nms_iou`, non-maximum suppression within each class follows.
    """
    logits, columns = found.logits.max(dim=1)
    order = logits.argsort(descending=True, stable=True)
    kept = order[logits[order].sigmoid() > min_score]
    if nms_iou is not None:
        kept = kept[batched_nms(found.boxes[kept], logits[kept], columns[kept], nms_iou)]
    return detections_at(found, kept, columns[kept], classes)


def detections_at(found: Candidates, rows: Tensor, columns: Tensor, classes: Classes) -> Detections:
    """The candidates in `rows`, each under the class in its entry of `columns`."""
    labels = columns.new_tensor(list(classes))[columns]
    scores = found.logits[rows, columns].sigmoid()
    return Detections.of({"boxes": found.boxes[rows], "labels": labels, "scores": scores}, classes)
