"""Recording a convolutional network on the clean input, to replay it on windows."""

from collections.abc import Callable, Sequence
from graphlib import TopologicalSorter
from math import ceil, floor
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from armory_clamp.models.windowed.kernel import Pair
from armory_clamp.models.windowed.layers import Convolution, Layer, Operand, Pointwise, Stacked
from armory_clamp.models.windowed.rules import NotWindowable, layer_of, layers_for, mark
from armory_clamp.models.windowed.window import EVERYWHERE, Box, Window, extent

MAX_SHARE = 0.5  # past this share of the frame, recording anew is cheaper
# Recomputed and clean values round differently. With this margin, the max pooling of a ResNet's
# stem never compares the two where the gradient matters, and so breaks ties as the model does.
TIE_MARGIN = 4
CUT_PIXELS, CUT_CELLS = 16, 1  # how far past its focus a cut window reaches: the sum of both

# These tell of a tensor's shape and type, not of its values. `get` reads an attribute.
_METADATA = {"get", "size", "dim", "len", "numel", "is_floating_point", "is_contiguous"}
_MAKERS = {"new_full", "new_ones", "new_zeros", "full_like", "ones_like", "zeros_like"}


class Tape:
    """`network` as run on `clean` (1xCxHxW), of which only the first `channels` may change.

    The run is watched rather than traced, so any Python code can be in it. `NotWindowable` is
    raised as soon as a function that is not known touches a value that depends on those channels.
    """

    def __init__(
        self, network: Callable[[Tensor], Sequence[Tensor]], clean: Tensor, channels: int
    ) -> None:
        self.channels, self._size = channels, clean.shape[2:]
        self._known_limits: dict[object, dict[Layer | None, Box]] = {}
        self._input = Pointwise(None, lambda values: values)
        x = clean.detach().clone(memory_format=torch.channels_last)
        streams = [Operand(self._input, clean[:, :channels]), Operand(None, clean[:, channels:])]
        mark(x, self._input if channels == x.shape[1] else Stacked(streams))
        with torch.no_grad(), _Recorder():
            outputs = network(x)
        self.clean_outputs = [output.detach() for output in outputs]
        self._outputs = [layer_of(output) for output in outputs]
        self._order = _in_order([layer for layer in self._outputs if layer])

    def replay(
        self, window: Window, reads: Sequence[Box | None] | None = None, focus: Box | None = None
    ) -> list[Window | None]:
        """Each output's window, differentiable in the input's. None where it does not change.

        With `reads`, only that part of each output is computed, and only what it depends on.
        With a `focus` in the input, every convolution is taken to change only near that.
        """
        asked = tuple(reads or map(extent, self.clean_outputs)), focus
        if (limits := self._known_limits.get(asked)) is None:
            self._known_limits = {asked: (limits := self._limits(*asked))}
        windows: dict[Layer | None, Window | None] = {self._input: window}
        for layer in self._order:
            inputs = [windows.get(source) for source in layer.inputs]
            if layer in limits and any(inputs):
                windows[layer] = layer.push_within(limits[layer], *inputs)
        return [windows.get(layer) for layer in self._outputs]

    def _limits(self, reads: Sequence[Box | None], focus: Box | None) -> dict[Layer | None, Box]:
        limits: dict[Layer | None, Box] = {}
        for output, box in zip(self._outputs, reads, strict=True):
            if box:
                limits[output] = box.union(limits.get(output))
        for layer in reversed(self._order):
            if focus and layer in limits and isinstance(layer, Convolution):
                limits[layer] = limits[layer].intersection(self._near(focus, layer.size))
            if layer in limits and not limits[layer].area:
                del limits[layer]
            for source in layer.inputs if layer in limits else ():
                limits[source] = layer.needs(limits[layer]).union(limits.get(source))
        return limits

    def _near(self, focus: Box, size: Pair) -> Box:
        """The cells of a map of this size around `focus`; all, if it is no picture of the input."""
        down, across = (cells / pixels for cells, pixels in zip(size, self._size, strict=True))
        if abs(down * self._size[1] - size[1]) > 2 + size[1] / size[0]:
            return EVERYWHERE
        top, left, bottom, right = focus.grown(CUT_PIXELS)
        near = Box(
            floor(top * down), floor(left * across), ceil(bottom * down), ceil(right * across)
        )
        return near.grown(CUT_CELLS)


class _Recorder(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        arguments = [
            item
            for value in (*args, *kwargs.values())
            for item in (value if isinstance(value, list | tuple) else [value])
        ]
        if not any(map(layer_of, arguments)):
            return function(*args, **kwargs)
        name = function.__name__.strip("_")
        if name in _MAKERS or (name == "type_as" and not layer_of(args[0])):
            return function(*args, **kwargs)
        if name in _METADATA and not isinstance(answer := function(*args, **kwargs), Tensor):
            return answer
        was_changing = layer_of(arguments[0])
        made = layers_for(function, args, kwargs)  # first, as the function may overwrite its input
        result = function(*args, **kwargs)
        if result is arguments[0] and result._is_view() and not was_changing:
            raise NotWindowable("it writes to a feature map through a view")
        for each, layer in zip(*map(pytree.tree_leaves, (result, made)), strict=True):
            if layer:
                layer.size = extent(each)[2:]
                mark(each, layer)
        return result


def _in_order(outputs: list[Layer]) -> list[Layer]:
    """The layers that the outputs need, inputs first. Those that were folded away drop out."""
    needs, pending = {}, list(outputs)
    while pending:
        if (layer := pending.pop()) not in needs:
            needs[layer] = [source for source in layer.inputs if source]
            pending += needs[layer]
    return list(TopologicalSorter(needs).static_order())
