"""The one interface between every detector and the attacks, defenses and scoring."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import batched_nms, clip_boxes_to_image

from armory_clamp._support.devices import device_of
from armory_clamp.classes import Classes
from armory_clamp.frame import Detections, Objects
from armory_clamp.models.windowed.window import Box, Windowing


@dataclass(frozen=True, eq=False)
class Candidates:
    """What a detector might report in one frame, before thresholds and suppression.

    boxes: Nx4 (x1, y1, x2, y2), in the frame's pixels.
    logits: NxK, with a column for each of the detector's `classes`, in their order. The sigmoid
        of a logit is the score that the box would get for that class.
    proposals, objectness: for a two-stage detector, the Nx4 boxes and N logits of its first stage.

    All are differentiable in the frame.
    """

    boxes: Tensor
    logits: Tensor
    proposals: Tensor | None = None
    objectness: Tensor | None = None

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: Any) -> Candidates:
        parts = {name: part[index] for name, part in vars(self).items() if part is not None}
        return Candidates(**parts)

    def transformed(self, scale: Tensor, shift: Tensor) -> Self:
        """With box coordinates times `scale`, plus `shift`: four values each."""
        proposals = None if self.proposals is None else self.proposals * scale + shift
        return replace(self, boxes=self.boxes * scale + shift, proposals=proposals)


class Detector:
    """An object detector. A subclass needs only `classes` and `candidates`.

    Every method takes one frame `x`: a 1x3xHxW tensor in 0-1, of any size, on `device`. It has
    three more channels of depth if `reads_depth` is set and the frame has any. A detector does its
    own resizing and normalising, and answers in the pixels of `x`.
    """

    classes: Classes
    """Names by label."""

    reads_depth = False
    has_names = True  # false if `classes` are only numbers, since nobody said what they are
    has_candidates = True
    has_training_loss = False
    is_deterministic = False  # if false, the global random generators are seeded for each call
    runs_in_batches = False  # whether `candidates` works under `torch.vmap`
    trained_on = ""  # hashes of the pictures with depth that it was trained on, if they are known
    gradient_path = "dense"  # for the log

    min_score = 0.05
    nms_iou = 0.5
    max_detections = 100

    @property
    def device(self) -> torch.device:
        """Where its weights are, and so where it wants its frames."""
        return device_of(self)

    def input_of(self, x: Tensor) -> Tensor:
        """The channels of a 1x3xHxW or 1x6xHxW frame that it takes."""
        return x if self.reads_depth else x[:, :3]

    def candidates(self, x: Tensor) -> Candidates:
        """Every box that it considers in `x`, with its class logits."""
        raise NotImplementedError

    def candidates_near(self, x: Tensor, boxes: Tensor, count: int) -> Candidates:
        """Candidates that include the `count` likeliest to report each of Mx4 `boxes`.

        A two-stage detector overrides this, since it considers only what it first proposes.
        """
        return self.candidates(x)

    @torch.no_grad()
    def detect(self, x: Tensor) -> Detections:
        """The final detections: by default, candidates over `min_score` after per-class NMS."""
        found = self.candidates(x)
        scores = found.logits.sigmoid()
        rows, columns = (scores > self.min_score).nonzero().T
        boxes, scores = found.boxes[rows], scores[rows, columns]
        kept = batched_nms(boxes, scores, columns, self.nms_iou)[: self.max_detections]
        labels = columns.new_tensor(list(self.classes))[columns[kept]]
        boxes = clip_boxes_to_image(boxes[kept], x.shape[2:])
        return Detections.of(
            {"boxes": boxes, "labels": labels, "scores": scores[kept]}, self.classes
        )

    def training_loss(self, x: Tensor, objects: Objects) -> Tensor:
        """The scalar that it was trained to lower, if `has_training_loss` is set."""
        raise NotImplementedError

    def for_attack(
        self, clean: Tensor, region: Box, rng: np.random.Generator, windowed: Windowing = True
    ) -> Detector:
        """This detector, for one attack on frames that differ from `clean` mostly in `region`.

        Whatever it samples, it draws from `rng`. With `windowed`, it may reuse work on `clean`:
        its answers stay the same, but its gradients are then filled in only within `region`.
        With "cut", a pass that has a gradient may also ignore what changes far from there.
        """
        return self

    def moved_to(self, clean: Tensor, region: Box, rng: np.random.Generator) -> Detector | None:
        """For what `for_attack` gave: the same for another region, if it can reuse its work."""
        return None


def copy_traits(inner: Detector, wrapper: Detector) -> None:
    """Give `wrapper` the classes of `inner`, and what that says it needs and can do."""
    wrapper.classes, wrapper.has_names = inner.classes, inner.has_names
    wrapper.reads_depth, wrapper.is_deterministic = inner.reads_depth, inner.is_deterministic
    wrapper.has_candidates, wrapper.trained_on = inner.has_candidates, inner.trained_on
    wrapper.has_training_loss = inner.has_training_loss
    wrapper.runs_in_batches = inner.runs_in_batches


def softmax_log_odds(logits: Tensor) -> Tensor:
    """NxK softmax logits as `Candidates` wants them: each against all the others together."""
    best, first = logits.max(dim=1, keepdim=True)
    is_best = torch.zeros_like(logits, dtype=torch.bool).scatter(1, first, True)
    # The best class is taken apart, since taking its share from the sum would leave no precision.
    rest = logits.masked_fill(is_best, -torch.inf).logsumexp(dim=1, keepdim=True)
    log_shares = (logits - torch.logaddexp(best, rest)).masked_fill(is_best, -1)
    return torch.where(is_best, best - rest, log_shares - torch.log1p(-log_shares.exp()))


def product_log_odds(first: Tensor, second: Tensor) -> Tensor:
    """The logit of `sigmoid(first) * sigmoid(second)`, such as objectness times a class score."""
    terms = torch.broadcast_tensors(-first, -second, -first - second)
    return -torch.stack(terms).logsumexp(dim=0)


def log_odds(log_scores: Tensor) -> Tensor:
    """The logits of scores in 0-1 that are given as their logarithms."""
    return log_scores - torch.log(-torch.expm1(log_scores.clamp(max=-1e-12)))
