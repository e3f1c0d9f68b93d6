"""How each kind of layer turns the windows of its inputs into that of its output.

Windows hold values, not differences from the clean map. Differences would round unevenly across
a flat region, such as a blacked-out patch, and max pooling would then break its ties otherwise.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from armory_clamp.models.windowed.kernel import Kernel, Pair
from armory_clamp.models.windowed.window import EVERYWHERE, Box, Window, read, whole
from armory_clamp.models.windowed.winograd import Winograd


class Layer(ABC):
    """A step of the computation. `size` is the height and width of its whole output."""

    size: Pair

    def __init__(self, *inputs: Layer | None) -> None:
        self.inputs = inputs

    @abstractmethod
    def push(self, *windows: Any) -> Window | None:
        """The output's window from the inputs', of which at least one is not None."""

    def push_within(self, limit: Box, *windows: Any) -> Window | None:
        """The part of the output's window that lies in `limit`."""
        window = self.push(*windows)
        return window and window.cropped(limit)

    def needs(self, box: Box) -> Box:
        """The inputs that the outputs in `box` read."""
        return box


@dataclass(frozen=True, eq=False)
class Operand:
    """A clean map, and the layer that changes it, if any does."""

    layer: Layer | None
    clean: Tensor


class Pointwise(Layer):
    """A function of each pixel alone. It must not write to its argument."""

    def __init__(self, source: Layer | None, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__(source)
        self.function = function

    def push(self, *windows: Window) -> Window:
        return Window(self.function(windows[0].values), windows[0].box)


class Offset(Layer):
    """Adds a constant map."""

    def __init__(self, source: Layer, constant: Tensor) -> None:
        super().__init__(source)
        self.constant = constant

    def push(self, *windows: Window) -> Window:
        return Window(windows[0].values + windows[0].box.crop(self.constant), windows[0].box)


class Joined(Layer):
    """A function of the same pixel in several maps."""

    def __init__(self, operands: list[Operand], function: Callable[..., Tensor]) -> None:
        super().__init__(*(operand.layer for operand in operands))
        self.operands, self.function = operands, function

    def push(self, *windows: Window | None) -> Window:
        box = reduce(Box.union, (window.box for window in windows if window))
        parts = (read(o.clean, w, box) for o, w in zip(self.operands, windows, strict=True))
        return Window(self.function(*parts), box)


class Dense(Layer):
    """Any function of whole tensors, such as attention, a group norm or a pooling of the map."""

    def __init__(self, operands: list[Operand], function: Callable[..., Tensor]) -> None:
        super().__init__(*(operand.layer for operand in operands))
        self.operands, self.function = operands, function

    def needs(self, box: Box) -> Box:
        return EVERYWHERE

    def push(self, *windows: Window | None) -> Window:
        parts = (whole(o.clean, w) for o, w in zip(self.operands, windows, strict=True))
        return Window(self.function(*parts), Box(0, 0, *self.size))


class Padded(Layer):
    """A constant border, which moves the map down and across."""

    def __init__(self, source: Layer, down: int, across: int) -> None:
        super().__init__(source)
        self.down, self.across = down, across

    def needs(self, box: Box) -> Box:
        return box.within(Box(self.down, self.across, 0, 0))

    def push(self, *windows: Window) -> Window:
        return Window(windows[0].values, windows[0].box.within(Box(-self.down, -self.across, 0, 0)))


class Stacked(Joined):
    """Maps joined by channel."""

    def __init__(self, operands: list[Operand]) -> None:
        super().__init__(operands, lambda *parts: torch.cat(parts, dim=1))


class Convolution(Layer):
    """`clean` is its clean input, which a plain 1x1 kernel does not need."""

    def __init__(
        self,
        source: Layer | None,
        clean: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        kernel: Kernel,
        groups: int = 1,
    ) -> None:
        super().__init__(source)
        self.clean, self.weight, self.bias = clean, weight, bias
        self.kernel, self.groups = kernel, groups

    def with_weights(self, weight: Tensor, bias: Tensor) -> Convolution:
        return Convolution(self.inputs[0], self.clean, weight, bias, self.kernel, self.groups)

    def needs(self, box: Box) -> Box:
        return self.kernel.read_by(box)

    def push(self, *windows: Window) -> Window | None:
        return self.push_within(Box(0, 0, *self.size), *windows)

    def push_within(self, limit: Box, *windows: Window) -> Window | None:
        window, kernel = windows[0], self.kernel
        reached = kernel.reached(window.box, self.size).intersection(limit)
        if not reached.area:
            return None
        if self.clean is None:
            x = reached.within(window.box).crop(window.values)
        else:
            x = read(self.clean, window, kernel.read_by(reached))
        if self.clean is None and self.groups == 1:  # as a product, it starts far sooner
            mixed = functional.linear(x.permute(0, 2, 3, 1), self.weight.flatten(1), self.bias)
            return Window(mixed.permute(0, 3, 1, 2), reached)
        if Winograd.suits(x, self.weight, kernel, self.groups):
            return Window(self._winograd(x), reached)
        self.weight = self.weight.contiguous(memory_format=torch.channels_last)
        geometry = kernel.stride, 0, kernel.dilation, self.groups
        return Window(functional.conv2d(x, self.weight, self.bias, *geometry), reached)

    @cached_property
    def _winograd(self) -> Winograd:
        return Winograd(self.weight, self.bias)


class Pooling(Layer):
    def __init__(
        self, source: Operand, function: Callable[[Tensor], Tensor], kernel: Kernel
    ) -> None:
        super().__init__(source.layer)
        self.clean, self.function, self.kernel = source.clean, function, kernel

    def needs(self, box: Box) -> Box:
        return self.kernel.read_by(box)

    def push(self, *windows: Window) -> Window | None:
        reached = self.kernel.reached(windows[0].box, self.size)
        if not reached.area:
            return None
        # A crop that starts on the stride's grid gives a crop of the whole output. Its own
        # padding spoils only outputs beyond `reached`, or is the map's real padding.
        needed = self.kernel.read_by(reached).intersection(Box.whole(self.clean))
        down, across = self.kernel.stride
        row, column = needed.top // down, needed.left // across
        crop = needed._replace(top=row * down, left=column * across)
        pooled = self.function(read(self.clean, windows[0], crop))
        return Window(reached.within(Box(row, column, row, column)).crop(pooled), reached)


class Resampled(Layer):
    """Nearest-neighbour resizing: output row `i` is input row `rows[i]`, and so for columns."""

    def __init__(self, source: Layer, rows: Tensor, columns: Tensor) -> None:
        super().__init__(source)
        self.sources = rows, columns

    def needs(self, box: Box) -> Box:
        top, left, bottom, right = box.intersection(Box(0, 0, *self.size))
        rows, columns = self.sources
        last = int(rows[bottom - 1]) + 1, int(columns[right - 1]) + 1
        return Box(int(rows[top]), int(columns[left]), *last)

    def push(self, *windows: Window) -> Window | None:
        window = windows[0]
        starts, ends, picks = [], [], []
        for axis, sources in enumerate(self.sources):
            start, end = (int((sources < window.box[edge]).sum()) for edge in (axis, axis + 2))
            starts.append(start)
            ends.append(end)
            picks.append(sources[start:end] - window.box[axis])
        box = Box(*starts, *ends)
        if not box.area:
            return None
        height, width = window.values.shape[2:]
        pixels = window.values[0].permute(1, 2, 0).reshape(height * width, -1)
        picked = functional.embedding(
            (picks[0][:, None] * width + picks[1]).to(pixels.device), pixels
        )
        return Window(picked[None].permute(0, 3, 1, 2), box)
