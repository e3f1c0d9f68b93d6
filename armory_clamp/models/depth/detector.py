"""The depth network as a `Detector`."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_iou, clip_boxes_to_image, nms

from armory_clamp._support.devices import has_fast_bfloat16
from armory_clamp._support.errors import InputError
from armory_clamp.classes import Classes
from armory_clamp.depth import Depth, working_size
from armory_clamp.frame import Detections
from armory_clamp.ground import find_ground
from armory_clamp.holes import hole_sources
from armory_clamp.models.depth.features import features
from armory_clamp.models.depth.network import DepthNetwork
from armory_clamp.models.detector import Candidates, Detector
from armory_clamp.models.weights import BUNDLED_DEPTH, DEPTH, file_state, restored, stored_classes

_MOST_CANDIDATES = 1000  # of each class, before suppression
_SAME_BOX = 0.6  # IoU


class DepthDetector(Detector):
    """Finds objects in the depth channels alone. It answers in the pixels of the frame."""

    reads_depth = is_deterministic = True
    min_score, nms_iou = 0.018, 0.45

    def __init__(self, network: DepthNetwork, classes: Classes) -> None:
        self.network, self.classes = network, dict(classes)

    @classmethod
    def load(cls, weights: str | Path | None = None) -> DepthDetector:
        """On the CPU, from a file that `armory-clamp train --depth` wrote, or the bundled one."""
        network, classes = read_network(Path(weights or BUNDLED_DEPTH))
        dtype = torch.bfloat16 if has_fast_bfloat16() else torch.float32
        return cls(network.for_inference(dtype), classes)

    def candidates(self, x: Tensor) -> Candidates:
        return self._candidates(_depth_of(x), x[0, 3])

    def detect(self, x: Tensor) -> Detections:
        return self.detect_in(_depth_of(x))

    @torch.no_grad()
    def detect_in(self, depth: Depth) -> Detections:
        """`detect`, on depth at its full precision, with the best score first."""
        found, parts = self._candidates(depth), []
        scores = found.logits.sigmoid()
        for label, own in zip(self.classes, scores.T, strict=True):
            (rows,) = (own > self.min_score).nonzero().T
            rows = rows[own[rows].argsort(descending=True, stable=True)[:_MOST_CANDIDATES]]
            boxes, own = clip_boxes_to_image(found.boxes[rows], depth.values.shape[:2]), own[rows]
            kept = nms(boxes, own, self.nms_iou)
            # Each cell that saw the same box has a vote on its edges.
            votes = (box_iou(boxes[kept], boxes) > _SAME_BOX) * own**2
            votes[range(len(kept)), kept] = own[kept] ** 2
            boxes = votes @ boxes / votes.sum(dim=1, keepdim=True)
            answer = {"boxes": boxes, "labels": [label] * len(kept), "scores": own[kept]}
            parts.append(Detections.of(answer, self.classes))
        joined = Detections.joined(parts)
        return joined[np.argsort(-joined.scores, kind="stable")[: self.max_detections]]

    def _candidates(self, depth: Depth, channel: Tensor | None = None) -> Candidates:
        """The gradient flows to `channel`, as if that were the HxW log depth in 0-1."""
        values = depth.log_levels()
        levels = torch.from_numpy(values).to(self.device)
        if channel is not None and channel.requires_grad:
            levels = levels + 255 * (channel - channel.detach())
        if (sources := hole_sources(depth, values)) is not None:
            levels = levels.take(torch.from_numpy(sources).to(self.device))
        size = working_size(depth)
        if size != values.shape:
            levels = functional.interpolate(levels[None, None], size, mode="nearest-exact")[0, 0]
        ground = find_ground(levels.detach().cpu().numpy())
        boxes, logits = self.network(features(levels[None], [ground], self.network.dtype))
        back = boxes.new_tensor(np.tile(np.divide(values.shape, size)[::-1], 2))
        return Candidates(boxes[0] * back, logits[0])


def read_network(path: Path) -> tuple[DepthNetwork, dict[int, str]]:
    """As it was trained, with its classes."""
    classes = stored_classes(path, DEPTH)
    return restored(lambda: DepthNetwork(len(classes)), path, DEPTH), classes


def shared_detector(weights: Path | None = None) -> DepthDetector:
    """`DepthDetector.load`, done once for each state of the file. Do not change or move it."""
    return _loaded(*file_state(weights or BUNDLED_DEPTH))


@lru_cache(4)
def _loaded(path: Path, modified: int) -> DepthDetector:
    return DepthDetector.load(path)


def _depth_of(x: Tensor) -> Depth:
    if x.shape[1] != 6:
        raise InputError("the depth model needs frames with depth")
    return Depth.of_channels(x[0, 3:].detach().permute(1, 2, 0).cpu().numpy())
