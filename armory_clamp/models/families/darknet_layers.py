"""Darknet's layers as torch modules."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import box_convert

from armory_clamp.models.detector import log_odds
from armory_clamp.models.families.darknet_files import Section, Weights
from armory_clamp.models.families.resizing import Size, size_of, xyxy

_BATCH_NORM_EPS = 1e-5
_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "elu": nn.ELU,
    "leaky": partial(nn.LeakyReLU, 0.1),
    "linear": nn.Identity,
    "logistic": nn.Sigmoid,
    "mish": nn.Mish,
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "selu": nn.SELU,
    "swish": nn.SiLU,
    "tanh": nn.Tanh,
}
# Options that change what a layer computes, in ways that these do not follow.
_REFUSED = (
    "antialiasing background binary flipped maxpool_depth reverse scale_wh share_index tree "
    "weights_type xnor"
)


class Network(nn.Module):
    """The layers of a `.cfg`, with the batch norms folded into the convolutions."""

    def __init__(self, sections: Sequence[Section], weights: Weights, size: Size) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        self.sources: list[list[int]] = []  # for each layer, its inputs; 0 is the picture
        # Maps that have a shape but no values tell each layer its channels, and find misfits.
        maps = [torch.empty(1, 3, *size, device="meta")]
        for section in sections:
            sources = _sources(section, len(maps))
            inputs = [maps[source] for source in sources]
            layer = _layer(section, inputs[0].shape[1], weights, size)
            shapes = {name: part.to("meta") for name, part in layer.state_dict().items()}
            try:
                maps.append(torch.func.functional_call(layer, shapes, tuple(inputs)))
            except RuntimeError:
                found = " and ".join("x".join(map(str, each.shape[1:])) for each in inputs)
                raise section.error(f"does not fit its input of {found}") from None
            self.layers.append(layer)
            self.sources.append(sources)
        weights.check_all_taken()

    def forward(self, x: Tensor) -> list[Tensor]:
        """For a 1x3xHxW picture: the map that each head reads."""
        maps, read = [x], []
        for layer, sources in zip(self.layers, self.sources, strict=True):
            inputs = [maps[source] for source in sources]
            read += inputs if isinstance(layer, Head) else []
            maps.append(inputs[0] if isinstance(layer, Head) else layer(*inputs))
        return read

    def decoded(self, maps: Sequence[Tensor]) -> Tensor:
        """Nx(4+K) from those maps: the boxes and class logits of all the heads."""
        heads = (layer for layer in self.layers if isinstance(layer, Head))
        return torch.cat([head(x) for head, x in zip(heads, maps, strict=True)])


class Head(nn.Module):
    """`[yolo]`, or YOLOv2's `[region]`: a box, an objectness and class scores for each anchor."""

    def __init__(self, section: Section, size: Size) -> None:
        super().__init__()
        self.size, self.class_count = size, section.whole("classes", 20)
        self.is_region = section.kind == "region"
        self.has_softmax = self.is_region and section.flag("softmax")
        self.new_coords = section.flag("new_coords")  # the layer before ends in a sigmoid
        self.spread = section.numbers("scale_x_y", [1.0])[0]
        sides = section.numbers("anchors")
        mask = [int(each) for each in section.numbers("mask", list(range(len(sides) // 2)))]
        if len(sides) % 2 or not all(0 <= each < len(sides) // 2 for each in mask):
            raise section.error("needs a width and a height for each anchor in its mask")
        self.anchors = nn.Buffer(torch.tensor(sides).reshape(-1, 2)[mask])

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = size_of(x)
        # As rows x columns x anchors x values.
        x = x[0].unflatten(0, (len(self.anchors), 5 + self.class_count)).permute(2, 3, 0, 1)
        if self.new_coords:
            offsets, sizes = x[..., :2], (2 * x[..., 2:4]) ** 2
            log_scores = x[..., 4:].clamp(min=torch.finfo(x.dtype).tiny).log()
        else:
            offsets, sizes = x[..., :2].sigmoid(), x[..., 2:4].clamp(max=20).exp()
            log_scores = functional.logsigmoid(x[..., 4:])
        by_class = x[..., 5:].log_softmax(dim=-1) if self.has_softmax else log_scores[..., 1:]
        steps = (torch.arange(count, device=x.device) for count in (columns, rows))
        cells = torch.stack(torch.meshgrid(*steps, indexing="xy"), dim=-1)[:, :, None]
        cell_size = (xyxy(self.size, x) / xyxy((rows, columns), x))[:2]
        centres = (cells + 0.5 + (offsets - 0.5) * self.spread) * cell_size
        sizes = sizes * self.anchors * (cell_size if self.is_region else 1)
        boxes = box_convert(torch.cat([centres, sizes], dim=-1), "cxcywh", "xyxy")
        return torch.cat([boxes, log_odds(log_scores[..., :1] + by_class)], dim=-1).flatten(0, 2)


class _Route(nn.Module):
    def __init__(self, section: Section) -> None:
        super().__init__()
        self.groups, self.group = section.whole("groups", 1), section.whole("group_id", 0, least=0)
        if self.group >= self.groups:
            raise section.error("group_id must be less than groups")

    def forward(self, *maps: Tensor) -> Tensor:
        return torch.cat([x.chunk(self.groups, 1)[self.group] for x in maps], dim=1)


class _Merge(nn.Module):
    """`[shortcut]` adds maps, over the channels that both have. The others multiply them."""

    def __init__(self, section: Section) -> None:
        super().__init__()
        self.adds, self.activation = section.kind == "shortcut", _activation(section, "linear")

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        for other in others:
            if self.adds and (missing := x.shape[1] - other.shape[1]):
                other = functional.pad(other, (0, 0, 0, 0, 0, missing))  # negative cuts off
            x = x + other if self.adds else x * other
        return self.activation(x)


class _Reorg(nn.Module):
    """Not `pixel_unshuffle`: Darknet reads the map as if it had fewer and larger planes."""

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        (height, width), stride = size_of(x), self.stride
        phases = x.reshape(-1, height, stride, width, stride).permute(2, 4, 0, 1, 3)
        return phases.reshape(1, x.shape[1] * stride**2, height // stride, width // stride)


def _sources(section: Section, own: int) -> list[int]:
    """Where the inputs of the layer whose output is map `own` are. Negative numbers count back."""
    if section.kind == "route":
        named = section.numbers("layers")
    elif section.kind in ("shortcut", "scale_channels", "sam"):
        named = [-1, *section.numbers("from")]
    else:
        named = [-1]
    sources = [int(own + layer if layer < 0 else layer + 1) for layer in named]
    if not all(0 <= source < own for source in sources):
        raise section.error("names a layer that does not come before it")
    return sources


def _layer(section: Section, channels: int, weights: Weights, size: Size) -> nn.Module:
    for option in filter(section.flag, _REFUSED.split()):
        raise section.error(f"{option} is not supported")
    match section.kind:
        case "convolutional" | "conv":
            return _convolution(section, channels, weights)
        case "maxpool" | "max":
            return _max_pool(section)
        case "avgpool" | "avg":
            return nn.AdaptiveAvgPool2d(1)
        case "upsample":
            return nn.Upsample(scale_factor=section.whole("stride", 2))
        case "dropout":
            return nn.Identity()
        case "route":
            return _Route(section)
        case "shortcut" | "scale_channels" | "sam":
            return _Merge(section)
        case "reorg":
            return _Reorg(section.whole("stride", 1))
        case "yolo" | "region":
            return Head(section, size)
    raise section.error("layers are not supported")


def _convolution(section: Section, channels: int, weights: Weights) -> nn.Module:
    filters, size = section.whole("filters", 1), section.whole("size", 1)
    groups, dilation = section.whole("groups", 1), section.whole("dilation", 1)
    if channels % groups or filters % groups:
        raise section.error(f"{groups} groups do not divide {channels} channels and its filters")
    padding = size // 2 if section.flag("pad") else section.whole("padding", 0, least=0)
    bias, gain = weights.take(filters), torch.ones(filters)
    if section.flag("batch_normalize"):
        scale, mean, variance = weights.take(3, filters)
        gain = scale / (variance + _BATCH_NORM_EPS).sqrt()
        bias = bias - mean * gain
    kernels = weights.take(filters, channels // groups, size, size) * gain[:, None, None, None]
    strides = _strides(section)
    layer = nn.Conv2d(
        channels, filters, size, strides, padding * dilation, dilation, groups, device="meta"
    )
    layer.load_state_dict({"weight": kernels, "bias": bias}, assign=True)
    return nn.Sequential(layer, _activation(section, "logistic"))


def _max_pool(section: Section) -> nn.Module:
    size = section.whole("size", section.whole("stride", 1))
    padding = section.whole("padding", size - 1, least=0)  # of both sides together
    sides = (padding // 2, padding - padding // 2)
    return nn.Sequential(
        nn.ConstantPad2d((*sides, *sides), -torch.inf), nn.MaxPool2d(size, _strides(section))
    )


def _strides(section: Section) -> tuple[int, int]:
    stride = section.whole("stride", 1)
    return section.whole("stride_y", stride), section.whole("stride_x", stride)


def _activation(section: Section, default: str) -> nn.Module:
    name = section.options.get("activation", default)
    if name not in _ACTIVATIONS:
        raise section.error(f"activation {name!r} is not supported")
    return _ACTIVATIONS[name]()
