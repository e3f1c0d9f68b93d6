"""The bundled detector: a small Faster R-CNN with a narrow, optional depth stream."""

import warnings
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import resnet18
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from armory_clamp.classes import CARLA, Classes
from armory_clamp.depth import Depth

_STAGE_CHANNELS = (64, 128, 256)
_PYRAMID_CHANNELS = 64
_HEAD_FEATURES = 256


class DepthStream(nn.Module):
    """Features of local relief at strides 4, 8 and 16.

    No layer has a bias, so level depth adds nothing and one set of weights serves with depth
    and without it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.halve = nn.AvgPool2d(2)
        self.surround = nn.AvgPool2d(7, 1, 3, count_include_pad=False)
        self.stem = nn.Conv2d(1, 8, 3, padding=1, bias=False)
        widths = ((8, 16), (16, 24), (24, 32))
        self.stages = nn.ModuleList(nn.Conv2d(*pair, 3, 2, 1, bias=False) for pair in widths)
        self.outputs = nn.ModuleList(
            nn.Conv2d(width, channels, 1, bias=False)
            for (_, width), channels in zip(widths, _STAGE_CHANNELS, strict=True)
        )

    def forward(self, log_depth: Tensor) -> list[Tensor]:
        halved = self.halve(log_depth)
        relief = torch.tanh((halved - self.surround(halved)) * 24)
        features = torch.relu(self.stem(relief))
        outputs = []
        for stage, output in zip(self.stages, self.outputs, strict=True):
            features = torch.relu(stage(features))
            outputs.append(output(features))
        return outputs


class Backbone(nn.Module):
    """ResNet-18 up to `layer3` under a feature pyramid. Takes RGB, then log depth if it uses it."""

    out_channels = _PYRAMID_CHANNELS

    def __init__(self, use_depth: bool) -> None:
        super().__init__()
        self.use_depth = use_depth
        self.rgb = nn.ModuleDict(dict(list(resnet18().named_children())[:7]))
        self.depth = DepthStream()
        self.pyramid = FeaturePyramidNetwork(
            list(_STAGE_CHANNELS), _PYRAMID_CHANNELS, LastLevelMaxPool()
        )

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        features, stages = x[:, :3], []
        for name, layer in self.rgb.items():
            features = layer(features)
            if name.startswith("layer"):
                stages.append(features)
        if self.use_depth:
            stages = [rgb + depth for rgb, depth in zip(stages, self.depth(x[:, 3:]), strict=True)]
        return self.pyramid(OrderedDict((str(level), stage) for level, stage in enumerate(stages)))


class NativeSize(GeneralizedRCNNTransform):
    """Normalises three- or six-channel frames without resizing, which would blur small lights."""

    def __init__(self, use_depth: bool) -> None:
        super().__init__(1, 1, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225], size_divisible=16)
        self.use_depth = use_depth

    def normalize(self, image: Tensor) -> Tensor:
        rgb = super().normalize(image[:3])
        return torch.cat([rgb, _log_depth(image)]) if self.use_depth else rgb

    def resize(self, image: Tensor, target: Any = None) -> tuple[Tensor, Any]:
        return image, target


def _log_depth(image: Tensor) -> Tensor:
    if len(image) == 3:
        warnings.warn("these frames have no depth, so the detector runs RGB-only", stacklevel=1)
        return torch.zeros_like(image[:1])
    channels = image[3:].nan_to_num(1.0)  # a hole reads as the far plane
    depth = Depth.of((channels.detach() * 255).round().byte().permute(1, 2, 0).cpu().numpy())
    if depth.encoding == "log":
        return channels[:1]
    return torch.from_numpy(depth.log_grey()).to(image)[None] / 255


def compact_faster_rcnn(
    use_depth: bool, classes: Classes = CARLA, **head_settings: Any
) -> FasterRCNN:
    """An untrained detector. `head_settings` override torchvision's `FasterRCNN` arguments."""
    settings = {
        "rpn_pre_nms_top_n_test": 300,
        "rpn_post_nms_top_n_test": 300,
        "rpn_fg_iou_thresh": 0.5,  # few anchors reach 0.7 on a light that is 4 px wide
        "box_nms_thresh": 0.4,  # at 0.5, two boxes on one small light both survive
        # Attacks ascend the training loss. A small sample of many proposals lets new objects
        # grow in a patch, where always taking the best few only feeds those already there.
        "box_batch_size_per_image": 128,
    }
    sizes = ((8, 16), (28, 48), (80, 128), (200, 320))
    model = FasterRCNN(
        Backbone(use_depth),
        rpn_anchor_generator=AnchorGenerator(sizes, ((0.6, 1.3, 2.6),) * len(sizes)),
        box_roi_pool=MultiScaleRoIAlign(["0", "1", "2"], 7, 2, canonical_scale=128),
        box_head=TwoMLPHead(_PYRAMID_CHANNELS * 7 * 7, _HEAD_FEATURES),
        box_predictor=FastRCNNPredictor(_HEAD_FEATURES, max(classes) + 1),
        **settings | head_settings,
    )
    model.transform, model.classes = NativeSize(use_depth), dict(classes)
    return model
