"""Recording a convolutional network on the clean input, to replay it on windows."""

from collections.abc import Callable, Sequence
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from armory_clamp.models.windowed.layers import Layer, Operand, Pointwise, Stacked
from armory_clamp.models.windowed.rules import RULES, NotWindowable, layer_of, mark
from armory_clamp.models.windowed.window import Box, Window

MAX_SHARE = 0.5  # past this share of the frame, recording anew is cheaper
# Recomputed and clean values round differently. With this margin, the max pooling of a ResNet's
# stem never compares the two where the gradient matters, and so breaks ties as the model does.
TIE_MARGIN = 4

# These tell of a tensor's shape and type, not of its values. `get` reads an attribute.
_METADATA = {"get", "size", "dim", "len", "numel", "is_floating_point", "is_contiguous"}


class Tape:
    """`network` as run on `clean` (1xCxHxW), of which only the first `channels` may change.

    The run is watched rather than traced, so any Python code can be in it. `NotWindowable` is
    raised as soon as something without a rule touches a value that depends on those channels.
    """

    def __init__(
        self, network: Callable[[Tensor], Sequence[Tensor]], clean: Tensor, channels: int
    ) -> None:
        self.channels = channels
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
        self, window: Window, reads: Sequence[Box | None] | None = None
    ) -> list[Window | None]:
        """Each output's window, differentiable in the input's. None where it does not change.

        With `reads`, only that part of each output is computed, and only what it depends on.
        """
        limits = self._limits(reads or [Box.whole(output) for output in self.clean_outputs])
        windows: dict[Layer | None, Window | None] = {self._input: window}
        for layer in self._order:
            inputs = [windows.get(source) for source in layer.inputs]
            if layer in limits and any(inputs):
                windows[layer] = layer.push_within(limits[layer], *inputs)
        return [windows.get(layer) for layer in self._outputs]

    def _limits(self, reads: Sequence[Box | None]) -> dict[Layer | None, Box]:
        limits: dict[Layer | None, Box] = {}
        for output, box in zip(self._outputs, reads, strict=True):
            if box:
                limits[output] = box.union(limits.get(output))
        for layer in reversed(self._order):
            for source in layer.inputs if layer in limits else ():
                limits[source] = layer.needs(limits[layer]).union(limits.get(source))
        return limits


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
        if name in _METADATA and not isinstance(answer := function(*args, **kwargs), Tensor):
            return answer
        if name not in RULES:
            raise NotWindowable(f"it calls {name}")
        was_changing = layer_of(arguments[0])
        try:
            # First, since the function may overwrite its input.
            layer = RULES[name](function, *args, **kwargs)
        except (TypeError, KeyError) as error:
            raise NotWindowable(f"it calls {name} with unusual arguments") from error
        result = function(*args, **kwargs)
        if result is arguments[0] and result._is_view() and not was_changing:
            raise NotWindowable("it writes to a feature map through a view")
        if layer:
            layer.size = result.shape[2:]
            mark(result, layer)
        return result


def _in_order(outputs: list[Layer]) -> list[Layer]:
    """The layers that the outputs need, inputs first. Those that were folded away drop out."""
    needs, pending = {}, list(outputs)
    while pending:
        if (layer := pending.pop()) not in needs:
            needs[layer] = [source for source in layer.inputs if source]
            pending += needs[layer]
    return list(TopologicalSorter(needs).static_order())
