"""The layer that stands for each torch function. A rule takes that function's arguments.

Rules also fold as they go: batch norm into the convolution before it, and streams that never
change into a constant.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from armory_clamp.models.windowed import layers
from armory_clamp.models.windowed.kernel import Kernel, Pair
from armory_clamp.models.windowed.layers import Layer, Operand

Function = Callable[..., Tensor]
_MARK = "_armory_clamp_layer"


class NotWindowable(Exception):
    """The model does something that windows cannot follow exactly. The message says what."""

    @property
    def path(self) -> str:
        """As a detector's `gradient_path`."""
        return f"dense (the model cannot be windowed: {self})"


def mark(tensor: Tensor, layer: Layer) -> None:
    setattr(tensor, _MARK, (layer, tensor._version))


def layer_of(value: Any) -> Layer | None:
    """The layer that made `value`, or None if it does not depend on the changing input."""
    if not isinstance(value, Tensor) or not hasattr(value, _MARK):
        return None
    layer, version = getattr(value, _MARK)
    if version != value._version:
        raise NotWindowable("it writes to a feature map through a view")
    return layer


def _source(x: Tensor, *parameters: Any) -> Layer:
    layer = layer_of(x)
    if layer is None or any(map(layer_of, parameters)):
        raise NotWindowable("a layer's parameters depend on the input")
    return layer


def _pair(value: int | Sequence[int]) -> Pair:
    if isinstance(value, str):
        raise NotWindowable(f"it pads by {value!r}")
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _operand(x: Tensor) -> Operand:
    return Operand(layer_of(x), x.clone())  # the model may go on to overwrite `x`


def _convolution(
    _: Function,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    groups: int = 1,
) -> Layer:
    source = _source(x, weight, bias)
    kernel = Kernel(_pair(weight.shape[2:]), _pair(stride), _pair(padding), _pair(dilation))
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    if kernel != Kernel():
        return layers.Convolution(source, x.clone(), weight, bias, kernel, groups)
    if groups == 1 and isinstance(source, layers.Stacked) and sum(map(bool, source.inputs)) == 1:
        return _fuse_streams(source, weight, bias)
    return layers.Convolution(source, None, weight, bias, kernel, groups)


def _fuse_streams(streams: layers.Stacked, weight: Tensor, bias: Tensor) -> Layer:
    """A 1x1 convolution over streams of which one changes: the others' share is computed once."""
    weights = weight.split([stream.clean.shape[1] for stream in streams.operands], dim=1)
    shares = dict(zip(streams.operands, weights, strict=True))
    changing = next(stream for stream in shares if stream.layer)
    before, own = changing.layer, shares.pop(changing)
    mixed = layers.Convolution(before, None, own, bias, Kernel())
    if isinstance(before, layers.Convolution) and before.groups == 1 and len(own) <= own.shape[1]:
        mixing = own[:, :, 0, 0]
        merged = torch.einsum("om,mihw->oihw", mixing, before.weight)
        mixed = before.with_weights(merged, mixing @ before.bias + bias)
    mixed.size = _pair(changing.clean.shape[2:])
    fixed = sum(functional.conv2d(stream.clean, share) for stream, share in shares.items())
    return layers.Offset(mixed, torch.as_tensor(fixed))


def _affine(source: Layer, scale: Tensor, shift: Tensor) -> Layer:
    """Each channel scaled and shifted."""
    if not isinstance(source, layers.Convolution):
        scale, shift = scale.reshape(-1, 1, 1), shift.reshape(-1, 1, 1)
        return layers.Pointwise(source, lambda x: torch.addcmul(shift, x, scale))
    weight = source.weight * scale.reshape(-1, 1, 1, 1)
    return source.with_weights(weight, source.bias * scale.ravel() + shift.ravel())


def _batch_norm(
    _: Function,
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Layer:
    if training:
        raise NotWindowable("its batch norm uses the statistics of the frame")
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    return _affine(_source(x, weight, bias), scale, (0 if bias is None else bias) - mean * scale)


def _arithmetic(operation: Function) -> Callable[..., Layer]:
    def rule(_: Function, a: Tensor, b: Tensor) -> Layer:
        x = a if layer_of(a) else b
        a, b = (t if layer_of(t) else torch.as_tensor(t, dtype=x.dtype).to(x) for t in (a, b))
        if torch.broadcast_shapes(a.shape, b.shape) != x.shape:
            raise NotWindowable("it broadcasts a feature map")
        if layer_of(a) and not layer_of(b) and all(length == 1 for length in b.shape[-2:]):
            # FrozenBatchNorm2d is a product and a sum of this kind.
            one, zero = x.new_ones(()), x.new_zeros(())
            scales = operation in (torch.mul, torch.div)
            scale, shift = (operation(one, b), zero) if scales else (one, operation(zero, b))
            return _affine(_source(a), scale, shift)
        if any(layer_of(term) and term.shape != x.shape for term in (a, b)):
            raise NotWindowable("it broadcasts a feature map")
        terms = [_operand(term if layer_of(term) else term.expand_as(x)) for term in (a, b)]
        return layers.Joined(terms, operation)

    return rule


def _activation(function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Layer:
    source = _source(x, *args, *kwargs.values())
    if function.__name__.endswith("_"):
        return layers.Pointwise(source, lambda values: function(values.clone(), *args, **kwargs))
    kwargs.pop("inplace", None)
    return layers.Pointwise(source, lambda values: function(values, *args, **kwargs))


def _pooling(function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Layer:
    given = dict(zip(("kernel_size", "stride", "padding"), args, strict=False)) | kwargs
    size = given["kernel_size"]
    geometry = size, given.get("stride") or size, given.get("padding", 0), given.get("dilation", 1)
    kernel = Kernel(*map(_pair, geometry))
    return layers.Pooling(_operand(x), lambda crop: function(crop, *args, **kwargs), kernel)


def _interpolate(function: Function, x: Tensor, **settings: Any) -> Layer:
    if not settings["mode"].startswith("nearest"):
        raise NotWindowable(f"it resizes feature maps in mode {settings['mode']!r}")
    # Resizing the coordinates themselves shows where each output comes from.
    grid = torch.meshgrid(torch.arange(x.shape[2]), torch.arange(x.shape[3]), indexing="ij")
    rows, columns = function(torch.stack(grid)[None].float(), **settings)[0].long()
    return layers.Resampled(_source(x), rows[:, 0], columns[0])


def _concatenate(_: Function, parts: Sequence[Tensor], dim: int = 0) -> Layer:
    if dim not in (1, -3):
        raise NotWindowable("it joins feature maps other than by channel")
    return layers.Stacked(list(map(_operand, parts))) if len(parts) > 1 else _source(parts[0])


def _index(_: Function, x: Tensor, index: Any) -> Layer | None:
    if not (
        isinstance(index, tuple)
        and len(index) > 1
        and all(isinstance(part, slice) for part in index)
        and all(part == slice(None) for part in (index[0], *index[2:]))
    ):
        raise NotWindowable("it indexes a feature map other than by channel")
    source, wanted = _source(x), range(x.shape[1])[index[1]]
    if isinstance(source, layers.Stacked):
        start = 0
        for stream in source.operands:
            if wanted == range(start, start := start + stream.clean.shape[1]):
                return stream.layer  # None for a stream that never changes
    return layers.Pointwise(source, lambda values: values[:, index[1]])


_ACTIVATIONS = "relu relu6 leaky_relu hardtanh hardswish hardsigmoid silu gelu elu sigmoid tanh"

# By name without underscores at the ends: `add` also stands for `add_` and `__add__`.
RULES: dict[str, Callable[..., Layer | None]] = {
    "conv2d": _convolution,
    "batch_norm": _batch_norm,
    **dict.fromkeys(("add", "iadd", "radd"), _arithmetic(torch.add)),
    **dict.fromkeys(("sub", "isub"), _arithmetic(torch.sub)),
    **dict.fromkeys(("mul", "imul", "rmul"), _arithmetic(torch.mul)),
    **dict.fromkeys(("div", "truediv"), _arithmetic(torch.div)),
    **dict.fromkeys(_ACTIVATIONS.split(), _activation),
    **dict.fromkeys(("max_pool2d", "avg_pool2d"), _pooling),
    **dict.fromkeys(("contiguous", "clone"), lambda _, x, **layout: _source(x)),
    "detach": lambda _, x: layers.Pointwise(_source(x), Tensor.detach),
    "interpolate": _interpolate,
    "cat": _concatenate,
    "getitem": _index,
}
