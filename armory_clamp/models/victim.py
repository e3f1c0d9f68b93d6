"""A defended detector on variations of one frame: its gradients and its detections."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from art.estimators.estimator import BaseEstimator
from art.estimators.object_detection import PyTorchFasterRCNN, PyTorchObjectDetector
from torch import Tensor
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

from armory_clamp.errors import InputError
from armory_clamp.frame import PATCH_CLASS
from armory_clamp.models import dense
from armory_clamp.models.adapted import AdaptedDetector, Detections, relabelled
from armory_clamp.models.chain import DefenseChain, Moved
from armory_clamp.models.private import bare_private_copy
from armory_clamp.models.windowed.losses import LOSSES, TrainingLoss
from armory_clamp.models.windowed.rcnn import Loss, WindowedRCNN
from armory_clamp.models.windowed.rules import NotWindowable
from armory_clamp.models.windowed.window import Box
from armory_clamp.randomness import child_seed


@dataclass(eq=False)
class _Draw:
    """One draw of the defenses' randomness, and what is known of the model under it."""

    seed: int
    windows: WindowedRCNN | None = None
    loss: Loss | None = None
    reach: Box | None = None


class Victim:
    """`estimator` around the frame `clean`. Frames here are 1xCxHxW tensors in 0-1.

    `paths` counts how the gradients were computed.
    """

    def __init__(
        self,
        estimator: BaseEstimator,
        clean: Tensor,
        rng: np.random.Generator,
        windowed: bool = True,
    ) -> None:
        self.chain, self.clean, self.rng = DefenseChain(estimator), clean, rng
        self.bare = bare_private_copy(self.chain.detector, rng)
        self.paths: Counter[str] = Counter()
        self._why_dense = self._prepare_windows() if windowed else "windows are switched off"
        self._draws = {0: _Draw(child_seed(rng))}
        with torch.no_grad():
            self._defended, self._moved = self.chain(clean, self._draws[0].seed)
            self.is_random = not self.chain.is_ours and not torch.equal(
                self._defended, self.chain(clean, child_seed(rng))[0]
            )
        self._record(self._draws[0], self._defended)

    def aim(self, target: Mapping[str, Any] | None) -> None:
        """Take the loss against `target` or, without one, the detections in the clean frame."""
        if target is None:
            found = self._detect(self._draws[0], self._defended)
            target = found | {"boxes": self._moved.back(found["boxes"])}
        elif self.chain.adapted:
            target = relabelled(_checked(target), self.chain.adapted.own_label)
        self._target = _usable(_checked(target), self.bare.model)
        for draw in self._draws.values():
            draw.loss = None

    def redraw(self, sample: int) -> None:
        """Let a random defense draw afresh for this sample."""
        if self.is_random:
            self._draws[sample] = _Draw(child_seed(self.rng))

    def gradient(self, x: Tensor, wanted: Box, sample: int = 0) -> tuple[Tensor, float]:
        """The loss's gradient at `x` and its value. Only `wanted` is sure to be filled."""
        draw = self._draw(sample)
        x = x.detach().requires_grad_()
        defended, moved = self.chain(x, draw.seed if self.is_random else child_seed(self.rng))
        if not defended.requires_grad:
            raise InputError("the defense passes no gradient; give its `forward` a BPDA backward")
        target = self._target | {"boxes": moved.forward(self._target["boxes"])}
        answer = None
        if not self._why_dense:
            draw.reach = draw.reach or self._reach(x, defended, wanted, moved)
            answer = self._windowed_gradient(draw, defended, draw.reach, target)
        if answer is None:
            self.paths[f"dense ({self._why_dense})"] += 1
            answer = dense.gradient(self.bare, defended, target, child_seed(self.rng))
        return torch.autograd.grad(defended, x, answer[0])[0], answer[1]

    def _draw(self, sample: int) -> _Draw:
        if sample not in self._draws:
            self.redraw(sample)
        return self._draws[sample if self.is_random else 0]

    def _prepare_windows(self) -> str:
        """Why that cannot be done, if so."""
        bare = self.bare
        if type(bare) not in (PyTorchFasterRCNN, PyTorchObjectDetector) or bare.criterion:
            return f"the model cannot be windowed: its estimator is a {type(bare).__name__}"
        bare.model.train()
        bare.set_dropout(False)
        bare.set_batchnorm(False)
        return ""

    def _record(self, draw: _Draw, defended: Tensor) -> None:
        draw.windows = draw.loss = None
        if not self._why_dense:
            try:
                draw.windows = WindowedRCNN(self.bare.model, defended.detach())
            except NotWindowable as reason:
                self._why_dense = f"the model cannot be windowed: {reason}"

    def _detect(self, draw: _Draw, defended: Tensor) -> Detections:
        if draw.windows and (found := draw.windows.detect(defended)):
            return {key: value.cpu().numpy() for key, value in found.items()}
        return dense.detect(self.bare, defended, draw.seed)

    def _windowed_gradient(
        self, draw: _Draw, defended: Tensor, reach: Box, target: Detections
    ) -> tuple[Tensor, float] | None:
        for path in ("windowed", "windowed (recorded anew, as most of the frame changed)"):
            if path != "windowed":
                self._record(draw, defended)
            if draw.windows is None:
                continue
            if draw.loss is None:
                tensors = {k: torch.from_numpy(v).to(defended.device) for k, v in target.items()}
                draw.loss = TrainingLoss(draw.windows, tensors, self.bare.attack_losses)
            try:
                answer = draw.windows.gradient(defended, reach, draw.loss)
            except NotWindowable as reason:
                self._why_dense, draw.windows = f"the model cannot be windowed: {reason}", None
                return None
            if answer:
                self.paths[path] += 1
                return answer
        return None

    def _reach(self, x: Tensor, defended: Tensor, wanted: Box, moved: Moved) -> Box:
        """The defended pixels whose gradient flows back into `wanted`."""
        if self.chain.is_ours:
            return wanted
        # Another defense may mix pixels. Noise sent back from outside a box shows if it does.
        noise = torch.rand(defended.shape, generator=torch.Generator().manual_seed(0)).to(defended)
        for margin in (0, 4, 16):
            box = _moved_box(wanted, moved).grown(margin).intersection(Box.whole(defended))
            box.crop(noise).zero_()
            if not wanted.crop(torch.autograd.grad(defended, x, noise, retain_graph=True)[0]).any():
                return box
        return Box.whole(defended)


def _moved_box(box: Box, moved: Moved) -> Box:
    edges = moved.forward(np.array([box.left, box.top, box.right, box.bottom]))
    left, top, right, bottom = np.rint(edges).astype(int).tolist()
    return Box(top, left, bottom, right)


def _checked(target: Mapping[str, Any]) -> Detections:
    if "boxes" not in target or "labels" not in target:
        raise InputError("y: each frame's entry needs 'boxes' and 'labels'")
    boxes = np.array(target["boxes"], np.float32).reshape(-1, 4)
    labels = np.array(target["labels"], np.int64).ravel()
    if len(boxes) != len(labels):
        raise InputError(f"y: {len(boxes)} boxes, but {len(labels)} labels")
    return {"boxes": boxes, "labels": labels}


def _usable(target: Detections, model: Any) -> Detections:
    """The target as torchvision takes it: no empty box, and no label for the green screen."""
    boxes, labels = target["boxes"], target["labels"]
    kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    if count := class_count(model):
        unknown = (labels < 0) | (labels >= count)
        if (unknown & (labels != PATCH_CLASS)).any():
            raise InputError(f"y: the detector has no class {labels[unknown].max()}")
        kept &= ~unknown
    return {"boxes": boxes[kept], "labels": labels[kept], "scores": np.ones(kept.sum(), np.float32)}


def class_count(model: Any) -> int | None:
    """How many labels an R-CNN has, background included."""
    predictor = getattr(getattr(model, "roi_heads", None), "box_predictor", None)
    return getattr(getattr(predictor, "cls_score", None), "out_features", None)


def check_losses(estimator: BaseEstimator) -> None:
    """ART drops a misspelt loss silently, which would weaken the attack."""
    estimator = estimator.inner if isinstance(estimator, AdaptedDetector) else estimator
    if isinstance(estimator.model, GeneralizedRCNN):
        known = (*LOSSES, "loss_mask", "loss_keypoint")
        if unknown := [name for name in estimator.attack_losses if name not in known]:
            raise InputError(f"attack_losses: unknown loss {unknown[0]!r}; choose from {LOSSES}")
