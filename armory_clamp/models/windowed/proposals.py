"""A Faster R-CNN's proposals from its head's maps, as it would make them but sooner."""

import numpy as np
from numba import njit
from torch import Tensor
from torchvision.models.detection.rpn import RegionProposalNetwork, concat_box_prediction_layers
from torchvision.ops import clip_boxes_to_image

_FEW_BOXES = 1000  # up to here torchvision is quick, and takes another route that rounds otherwise


def propose(
    rpn: RegionProposalNetwork, head: list[Tensor], anchors: Tensor, size: tuple[int, int]
) -> Tensor:
    """`head` is each level's scores, then each level's offsets."""
    levels = len(head) // 2
    level_sizes = [scores.numel() for scores in head[:levels]]
    scores, offsets = concat_box_prediction_layers(head[:levels], head[levels:])
    best = rpn._get_top_n_idx(scores.T, level_sizes)[0]
    boxes = rpn.box_coder.decode(offsets[best], [anchors[best]]).view(-1, 4)
    counts = [min(rpn.pre_nms_top_n(), count) for count in level_sizes]
    if boxes.is_cuda or len(boxes) <= _FEW_BOXES:
        return rpn.filter_proposals(boxes[None], scores[best], [size], counts)[0][0]
    boxes, chances = clip_boxes_to_image(boxes, size), scores[best].ravel().sigmoid()
    large = (boxes[:, 2:] - boxes[:, :2] >= rpn.min_size).all(dim=1)
    kept = large & (chances >= rpn.score_thresh)
    for level, alive in zip(boxes.split(counts), kept.split(counts), strict=True):
        _suppress(level.T.contiguous().numpy(), alive.numpy(), rpn.nms_thresh)
    order = chances[kept].sort(descending=True).indices
    return boxes[kept][order[: rpn.post_nms_top_n()]]


@njit(cache=True, nogil=True, error_model="numpy")
def _suppress(edges: np.ndarray, alive: np.ndarray, threshold: float) -> None:
    """Greedy suppression of 4xN boxes, best first. Unlike torchvision's, it vectorises."""
    x1, y1, x2, y2 = edges[0], edges[1], edges[2], edges[3]
    areas, zero = (x2 - x1) * (y2 - y1), edges.dtype.type(0)
    for i in range(len(alive)):
        if alive[i]:
            left, top, right, bottom, area = x1[i], y1[i], x2[i], y2[i], areas[i]
            for j in range(np.uint64(i + 1), np.uint64(len(alive))):
                width = max(zero, min(right, x2[j]) - max(left, x1[j]))
                shared = width * max(zero, min(bottom, y2[j]) - max(top, y1[j]))
                alive[j] &= not shared / (area + areas[j] - shared) > threshold
