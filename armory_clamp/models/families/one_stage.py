"""torchvision's one-stage detectors: RetinaNet, FCOS, SSD and SSDlite."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.ssd import SSD

from armory_clamp._support.devices import device_of, private_copy
from armory_clamp._support.errors import InputError
from armory_clamp._support.settings import unknown_setting
from armory_clamp.frame import Detections, Objects
from armory_clamp.models.detector import Candidates, log_odds, softmax_log_odds
from armory_clamp.models.families.heads import Names, head_classes, named_columns, named_only
from armory_clamp.models.families.resizing import Resize, size_of
from armory_clamp.models.families.windowable import Windowable, with_part

MODELS = (RetinaNet, FCOS, SSD)
_LOSSES = ("classification", "bbox_regression", "bbox_ctrness")  # the last is FCOS's alone


class _Matched(NamedTuple):
    """What a head's loss takes besides its outputs. `key` stands for the objects and frame size."""

    key: tuple[object, ...]
    targets: list[dict[str, Tensor]]
    anchors: list[Tensor]
    indices: list[Tensor]


class OneStage(Windowable):
    """A private copy of a torchvision RetinaNet, FCOS or SSD. Its candidates are its anchors.

    classes: names by label. torchvision counts the background as label 0.
    attack_losses: the terms of `training_loss`; all of them by default.
    reads_depth: by default, whether its transform normalises six channels.
    """

    has_training_loss = True
    is_deterministic = True
    _matched: _Matched | None = None

    def __init__(
        self,
        model: RetinaNet | FCOS | SSD,
        classes: Names | None = None,
        attack_losses: Sequence[str] | None = None,
        reads_depth: bool | None = None,
    ) -> None:
        self.model = private_copy(model)
        self.reads_depth = (
            len(model.transform.image_mean) == 6 if reads_depth is None else reads_depth
        )
        self.attack_losses = tuple(attack_losses or _LOSSES)
        for name in set(self.attack_losses) - set(_LOSSES):
            raise InputError(f"attack_losses: {unknown_setting(name, _LOSSES, 'loss')}")
        head = self.model.head.classification_head
        if isinstance(model, SSD):
            self.model.anchor_generator = _FixedAnchors(self.model)
            self.classes = head_classes(classes, head.num_columns, background=True)
        else:  # a sigmoid head can be trained to report label 0 too
            background = classes is None and head.num_classes > 1
            self.classes = head_classes(classes, head.num_classes, background)
        self.has_names = classes is not None

    def candidates(self, x: Tensor) -> Candidates:
        model = self.model
        images, _ = model.transform(x)
        features, batches = self.network(images.tensors)
        outputs = {name: batch[0] for name, batch in batches.items()}
        (anchors,) = model.anchor_generator(images, _levels(features))
        logits, offsets = outputs["cls_logits"], outputs["bbox_regression"]
        if isinstance(model, FCOS):
            boxes = model.box_coder.decode(offsets, anchors)
            # Its score is the geometric mean of the class's and of the centre-ness.
            centred = functional.logsigmoid(outputs["bbox_ctrness"])
            logits = log_odds((functional.logsigmoid(logits) + centred) / 2)
        else:
            boxes = model.box_coder.decode_single(offsets, anchors)
            logits = softmax_log_odds(logits) if isinstance(model, SSD) else logits
        resize = Resize.stretch(size_of(x), images.image_sizes[0])
        return Candidates(resize.to_frame(boxes), named_columns(logits, self.classes))

    @torch.no_grad()
    def detect(self, x: Tensor) -> Detections:
        return named_only(Detections.of(self._for_one_call()(x)[0], self.classes))

    def training_loss(self, x: Tensor, objects: Objects) -> Tensor:
        key = x.shape, objects.boxes.tobytes(), objects.labels.tobytes()
        if (known := self._matched) and known.key == key:
            _, outputs = self.network(self.model.transform(x)[0].tensors)
            losses = self.model.head.compute_loss(
                known.targets, outputs, known.anchors, known.indices
            )
        else:
            losses = self._match_and_train(x, objects, key)
        return torch.stack([losses[name] for name in losses if name in self.attack_losses]).sum()

    def resize_for(self, x: Tensor) -> Resize:
        blank = torch.empty(x.shape[1:], device="meta")
        return Resize.stretch(size_of(x), self.model.transform.resize(blank)[0].shape[1:])

    def dense_network(self) -> Callable[[Tensor], tuple[Any, dict[str, Tensor]]]:
        return self._features_and_outputs

    def _features_and_outputs(self, canvas: Tensor) -> tuple[Any, dict[str, Tensor]]:
        features = self.model.backbone(canvas)
        return features, self.model.head(_levels(features))

    def _match_and_train(
        self, x: Tensor, objects: Objects, key: tuple[object, ...]
    ) -> dict[str, Tensor]:
        """The model's own losses. An attack keeps the anchors' matches, which are slow to find."""

        def head_losses(targets: Any, outputs: Any, anchors: Any, indices: Any) -> Any:
            if self._windows:
                self._matched = _Matched(key, targets, anchors, indices)
            return self.model.head.compute_loss(targets, outputs, anchors, indices)

        # Only the outermost module trains, and only in this call: batch norms stay frozen, and
        # other threads go on detecting.
        model = self._for_one_call()
        model.training, model.head.compute_loss = True, head_losses
        boxes, labels = x.new_tensor(objects.boxes), torch.tensor(objects.labels, device=x.device)
        return model(x, [{"boxes": boxes, "labels": labels}])

    def _for_one_call(self) -> Any:
        """A shallow copy of the model, whose backbone and head answer from `network`."""
        backbone: Any = nn.Module()
        head: Any = nn.Module()

        def run(canvas: Tensor) -> Any:
            features, outputs = self.network(canvas)
            head.forward = lambda _: outputs
            return features

        backbone.forward = run
        return with_part(with_part(self.model, "backbone", backbone), "head", head)


class _FixedAnchors(nn.Module):
    """An SSD's anchors, made once. Its own generator keeps tensors that must stay on the CPU."""

    def __init__(self, model: SSD) -> None:
        super().__init__()
        channels = len(model.transform.image_mean)
        images, _ = model.transform(torch.zeros(1, channels, 8, 8, device=device_of(model)))
        (anchors,) = model.anchor_generator(images, _levels(model.backbone(images.tensors)))
        self.anchors = nn.Buffer(anchors, persistent=False)

    def forward(self, images: Any, features: list[Tensor]) -> list[Tensor]:
        return [self.anchors]


def _levels(features: Tensor | dict[str, Tensor]) -> list[Tensor]:
    return [features] if isinstance(features, Tensor) else list(features.values())
