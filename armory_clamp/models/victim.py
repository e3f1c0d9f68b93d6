"""A defended detector on variations of one frame: its gradients and its detections."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from art.estimators.estimator import BaseEstimator
from art.estimators.object_detection import PyTorchFasterRCNN, PyTorchObjectDetector
from torch import Tensor
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

from armory_clamp._support.errors import InputError
from armory_clamp._support.seeds import child_seed
from armory_clamp.frame import CLASSES, PATCH_CLASS, Detections
from armory_clamp.models import dense
from armory_clamp.models.adapted import AdaptedDetector, relabelled
from armory_clamp.models.chain import DefenseChain, Moved
from armory_clamp.models.defended import class_count
from armory_clamp.models.private import bare_private_copy
from armory_clamp.models.windowed.losses import LOSSES, MarginLoss, TrainingLoss
from armory_clamp.models.windowed.rcnn import Loss, WindowedRCNN
from armory_clamp.models.windowed.rules import NotWindowable
from armory_clamp.models.windowed.window import Box


@dataclass(eq=False)
class _Draw:
    """One draw of the defenses' randomness, and what is known of the model under it."""

    seed: int
    windows: WindowedRCNN | None = None
    loss: Loss | None = None
    reach: dict[bool, Box] = field(default_factory=dict)  # by whether the identity is used


@dataclass(frozen=True, eq=False)
class Gradient:
    """`values` is sure to be filled only in the wanted box, which the model saw as `seen`."""

    values: Tensor
    loss: float
    seen: Tensor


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

    def known_labels(self) -> list[int]:
        """Those of our labels that the detector can give."""
        if self.chain.adapted:
            return sorted(self.chain.adapted.own_label)
        count = class_count(self.bare.model)
        return [label for label in CLASSES.values() if count is None or label < count]

    def aim(
        self,
        target: Mapping[str, Any] | None,
        goal: Mapping[str, Any] | None = None,
        **margin: Any,
    ) -> None:
        """Take the training loss against `target`, by default the clean frame's detections.

        A model that can be windowed takes a `MarginLoss` on `goal` instead, if one is given, with
        the settings in `margin`.
        """
        if target is None:
            found = self._detect(self._draws[0], self._defended)
            self._target = _usable(found | {"boxes": self._moved.back(found["boxes"])})
        else:
            self._target = self._in_own_labels(target)
        self._goal, self._margin = None if goal is None else self._in_own_labels(goal, 0), margin
        for draw in self._draws.values():
            draw.loss = None

    @torch.no_grad()
    def detect(self, x: Tensor, sample: int = 0) -> Detections:
        """What the defended detector reports."""
        draw = self._draw(sample)
        defended, moved = self.chain(x, draw.seed)
        return self.chain.reported(x, self._detect(draw, defended), moved)

    def redraw(self, sample: int) -> None:
        """Let a random defense draw afresh for this sample."""
        if self.is_random:
            self._draws[sample] = _Draw(child_seed(self.rng))

    def gradient(self, x: Tensor, wanted: Box, sample: int = 0) -> Gradient:
        draw = self._draw(sample)
        x = x.detach().requires_grad_()
        defended, moved = self.chain(x, draw.seed if self.is_random else child_seed(self.rng))
        if not defended.requires_grad:
            raise InputError("the defense passes no gradient; give its `forward` a BPDA backward")
        answer = None
        if not self._why_dense:
            identity = self.chain.identity
            if identity not in draw.reach:
                draw.reach[identity] = self._reach(x, defended, wanted, moved)
            answer = self._windowed_gradient(draw, defended, draw.reach[identity], moved)
        if answer is None:
            self.paths[f"dense ({self._why_dense})"] += 1
            target = _moved_target(self._target, moved)
            answer = dense.gradient(self.bare, defended, target, child_seed(self.rng))
        seen = _moved_box(wanted, moved).intersection(Box.whole(defended)).crop(defended.detach())
        return Gradient(torch.autograd.grad(defended, x, answer[0])[0], answer[1], seen)

    def _in_own_labels(self, target: Mapping[str, Any], *unchanged: int) -> Detections:
        found = _checked(target)
        if self.chain.adapted:
            labels = self.chain.adapted.own_label | {label: label for label in unchanged}
            return _usable(relabelled(found, labels))
        if count := class_count(self.bare.model):
            # Armory's releases label the green screen, and a detector may lack one of our classes.
            absent = range(count, PATCH_CLASS + 1)
            if unknown := set(found["labels"].tolist()) - {*range(count), *absent}:
                raise InputError(f"y: the detector has no class {max(unknown)}")
            found = relabelled(found, {label: label for label in range(count)})
        return _usable(found)

    def _loss(self, windows: WindowedRCNN, moved: Moved) -> Loss:
        has_goal = self._goal is not None and len(self._goal["labels"]) > 0
        target = _moved_target(self._goal if self._goal and has_goal else self._target, moved)
        tensors = {key: torch.from_numpy(v).to(self.clean.device) for key, v in target.items()}
        if has_goal:
            return MarginLoss(windows, tensors, **self._margin)
        return TrainingLoss(windows, tensors, self.bare.attack_losses)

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
        self, draw: _Draw, defended: Tensor, reach: Box, moved: Moved
    ) -> tuple[Tensor, float] | None:
        for path in ("windowed", "windowed (recorded anew, as most of the frame changed)"):
            if path != "windowed":
                self._record(draw, defended)
            if draw.windows is None:
                continue
            draw.loss = draw.loss or self._loss(draw.windows, moved)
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


def _usable(target: Detections) -> Detections:
    """The target as torchvision takes it: with scores, and no empty box."""
    boxes, labels = target["boxes"], target["labels"]
    kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    return {"boxes": boxes[kept], "labels": labels[kept], "scores": np.ones(kept.sum(), np.float32)}


def _moved_target(target: Detections, moved: Moved) -> Detections:
    return target | {"boxes": moved.forward(target["boxes"])}


def check_losses(estimator: BaseEstimator) -> None:
    """ART drops a misspelt loss silently, which would weaken the attack."""
    estimator = estimator.inner if isinstance(estimator, AdaptedDetector) else estimator
    if isinstance(estimator.model, GeneralizedRCNN):
        known = (*LOSSES, "loss_mask", "loss_keypoint")
        if unknown := [name for name in estimator.attack_losses if name not in known]:
            raise InputError(f"attack_losses: unknown loss {unknown[0]!r}; choose from {LOSSES}")
