"""The layer that stands for each torch function. A rule takes that function's arguments.

Rules also fold as they go: batch norm into the convolution before it, and streams that never
change into a constant. What is not local to a window is computed on whole tensors.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree as pytree

from armory_clamp.models.windowed import layers
from armory_clamp.models.windowed.kernel import Kernel, Pair
from armory_clamp.models.windowed.layers import Layer, Operand
from armory_clamp.models.windowed.window import is_map

Function = Callable[..., Tensor]
_MARK = "_armory_clamp_layer"


class NotWindowable(Exception):
    """The model does something that windows cannot follow exactly. The message says what."""

    @property
    def path(self) -> str:
        """As a detector's `gradient_path`."""
        return f"dense (the model cannot be windowed: {self})"


class _NotLocal(Exception):
    """A rule does not hold for these arguments."""


def layers_for(
    function: Function, args: Sequence[Any], kwargs: dict[str, Any]
) -> Layer | Sequence[Layer] | None:
    """For `function` of arguments that change: the layer of its result, or one for each result."""
    name = function.__name__.strip("_")
    leaves, structure = pytree.tree_flatten((args, kwargs))
    places = [at for at, leaf in enumerate(leaves) if layer_of(leaf)]
    if name in _RULES and all(is_map(leaves[at]) for at in places):
        with suppress(_NotLocal, TypeError, KeyError):
            return _RULES[name](function, *args, **kwargs)
    if name not in _RULES and name not in _GLOBAL.split():
        raise NotWindowable(f"it calls {name}")
    if name in ("batch_norm", "dropout") and kwargs.get("training"):
        raise NotWindowable(f"its {name} is in training mode")
    operands = [_operand(leaves[at]) for at in places]
    writes = kwargs.get("inplace") or function.__name__ in (f"{name}_", *_IN_PLACE)
    fixed: list[Any] = [None if at in places else leaf for at, leaf in enumerate(leaves)]
    if writes and places[0]:  # it is about to overwrite one that does not change
        fixed[0] = leaves[0].clone()

    def dense(*values: Tensor) -> Any:
        filled = list(fixed)
        for at, value in zip(places, values, strict=True):
            filled[at] = value
        filled[0] = filled[0].clone() if writes else filled[0]
        positional, named = pytree.tree_unflatten(filled, structure)
        return function(*positional, **named)

    if name not in _SPLITS:
        return layers.Dense(operands, dense)
    count = len(function(*args, **kwargs))
    return [layers.Dense(operands, lambda x, at=at: dense(x)[at]) for at in range(count)]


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
        raise _NotLocal
    return layer


def _pair(value: int | Sequence[int]) -> Pair:
    if isinstance(value, str):
        raise _NotLocal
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
        raise _NotLocal
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    return _affine(_source(x, weight, bias), scale, (0 if bias is None else bias) - mean * scale)


def _arithmetic(operation: Function) -> Callable[..., Layer]:
    def rule(_: Function, a: Tensor, b: Tensor) -> Layer:
        x = a if layer_of(a) else b
        a, b = (t if layer_of(t) else torch.as_tensor(t, dtype=x.dtype).to(x) for t in (a, b))
        if torch.broadcast_shapes(a.shape, b.shape) != x.shape:
            raise _NotLocal
        if layer_of(a) and not layer_of(b) and all(length == 1 for length in b.shape[-2:]):
            # FrozenBatchNorm2d is a product and a sum of this kind.
            one, zero = x.new_ones(()), x.new_zeros(())
            scales = operation in (torch.mul, torch.div)
            scale, shift = (operation(one, b), zero) if scales else (one, operation(zero, b))
            return _affine(_source(a), scale, shift)
        if any(layer_of(term) and term.shape != x.shape for term in (a, b)):
            raise _NotLocal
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
        raise _NotLocal
    # Resizing the coordinates themselves shows where each output comes from.
    grid = torch.meshgrid(torch.arange(x.shape[2]), torch.arange(x.shape[3]), indexing="ij")
    rows, columns = function(torch.stack(grid)[None].float(), **settings)[0].long()
    return layers.Resampled(_source(x), rows[:, 0], columns[0])


def _concatenate(_: Function, parts: Sequence[Tensor], dim: int = 0) -> Layer:
    if dim not in (1, -3):
        raise _NotLocal
    return layers.Stacked(list(map(_operand, parts))) if len(parts) > 1 else _source(parts[0])


def _index(_: Function, x: Tensor, index: Any) -> Layer | None:
    if not (
        isinstance(index, tuple)
        and len(index) > 1
        and all(isinstance(part, slice) for part in index)
        and all(part == slice(None) for part in (index[0], *index[2:]))
    ):
        raise _NotLocal
    source, wanted = _source(x), range(x.shape[1])[index[1]]
    if isinstance(source, layers.Stacked):
        start = 0
        for stream in source.operands:
            if wanted == range(start, start := start + stream.clean.shape[1]):
                return stream.layer  # None for a stream that never changes
    return layers.Pointwise(source, lambda values: values[:, index[1]])


def _split(function: Function, x: Tensor, parts: Any, dim: int = 0) -> list[Layer | None]:
    if dim not in (1, -3):
        raise _NotLocal
    ends = list(accumulate(part.shape[1] for part in function(x, parts, dim)))
    return [_index(function, x, (slice(None), slice(*each))) for each in pairwise([0, *ends])]


def _pad(_: Function, x: Tensor, pad: Sequence[int], mode: str = "constant", **fill: Any) -> Layer:
    if mode != "constant" or len(pad) != 4 or min(pad) < 0:
        raise _NotLocal
    return layers.Padded(_source(x), pad[2], pad[0])


def _dropout(_: Function, x: Tensor, training: bool = True, **settings: Any) -> Layer:
    if training:
        raise _NotLocal
    return _source(x)


_ACTIVATIONS = (
    "elu gelu hardsigmoid hardswish hardtanh leaky_relu mish relu relu6 selu sigmoid silu tanh"
)
_SPLITS = {"chunk", "split", "unbind"}
_IN_PLACE = "__iadd__", "__isub__", "__imul__", "__itruediv__"
# Functions with the gradient that autograd gives them, whose results' shapes are fixed.
_GLOBAL = (
    "adaptive_avg_pool2d adaptive_max_pool2d amax bmm clamp einsum exp expand expand_as flatten "
    "flip float group_norm instance_norm layer_norm linear matmul mean neg normalize permute pow "
    "reshape rsub scaled_dot_product_attention softmax sqrt squeeze stack sum to transpose unbind "
    "unflatten unsqueeze view"
)

# By name without underscores at the ends: `add` also stands for `add_` and `__add__`.
_RULES: dict[str, Callable[..., Any]] = {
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
    **dict.fromkeys(("chunk", "split"), _split),
    "pad": _pad,
    "dropout": _dropout,
    "getitem": _index,
}
