"""The convolutional part of any detector, computed only where a frame has changed."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from armory_clamp.models.windowed.rules import NotWindowable
from armory_clamp.models.windowed.tape import MAX_SHARE, TIE_MARGIN, Tape
from armory_clamp.models.windowed.window import Box, Window, whole


class WindowedNetwork(nn.Module):
    """Stands in for `network`, which turns a 1xCxHxW input into tensors in any containers.

    It records its first input, and any with a gradient that differs widely from that. Its gradient
    is exact within `region` of the input. With `cuts`, a pass that has a gradient follows changes
    only near that and `also`. `path` says how the last answer was computed.
    """

    def __init__(self, network: Callable[..., Any], region: Box, cuts: bool = False) -> None:
        super().__init__()
        self.network, self.region, self.cuts, self.path = network, region, cuts, "windowed"
        self.also: Box | None = None
        self._tape: Tape | None = None

    def forward(self, x: Tensor, **options: Any) -> Any:
        if self.path != "windowed" or _is_wide(self._wanted(x), x):
            return self.network(x, **options)
        if self._tape is None or (box := self._window(x)) is None:
            if self._tape and not x.requires_grad:  # such as a wrapper's masked copy
                return self.network(x, **options)
            try:
                self._tape, box = self._record(x.detach(), options), self._wanted(x)
            except NotWindowable as reason:
                self.path = reason.path
                return self.network(x, **options)
        values = box.crop(x).contiguous(memory_format=torch.channels_last)
        focus = box.union(self.also) if self.cuts and values.requires_grad else None
        windows = self._tape.replay(Window(values, box), focus=focus)
        outputs = map(whole, self._tape.clean_outputs, windows, strict=True)
        leaves = [next(outputs) if each is Tensor else each for each in self._leaves]
        return pytree.tree_unflatten(leaves, self._containers)

    def moved_to(self, region: Box) -> WindowedNetwork:
        """With the same recording, and its gradient exact within another region."""
        twin = copy.copy(self)
        twin.region = region
        return twin

    def _wanted(self, x: Tensor) -> Box:
        box = self.region.grown(TIE_MARGIN).intersection(Box.whole(x))
        return box if box.area else Box(0, 0, 1, 1)

    def _window(self, x: Tensor) -> Box | None:
        """A box that holds the region and all that differs, if the recording is of use."""
        if x.shape != self._clean.shape:
            return None
        changed = Box.around_differences(x.detach(), self._clean)
        return None if changed and _is_wide(changed, x) else self._wanted(x).union(changed)

    def _record(self, clean: Tensor, options: dict[str, Any]) -> Tape:
        def flat(x: Tensor) -> list[Tensor]:
            leaves, self._containers = pytree.tree_flatten(self.network(x, **options))
            if not all(isinstance(each, Tensor | int | None) for each in leaves):
                raise NotWindowable("it returns more than tensors")
            self._leaves = [Tensor if isinstance(each, Tensor) else each for each in leaves]
            return [each for each in leaves if isinstance(each, Tensor)]

        self._clean = clean.clone()
        return Tape(flat, self._clean, clean.shape[1])


def _is_wide(box: Box, x: Tensor) -> bool:
    return box.area > MAX_SHARE * Box.whole(x).area
