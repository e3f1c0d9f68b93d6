"""The convolutional part of any detector, computed only where a frame has changed."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from armory_clamp.models.windowed.rules import NotWindowable
from armory_clamp.models.windowed.tape import MAX_SHARE, TIE_MARGIN, Tape
from armory_clamp.models.windowed.window import Box, Window, read

Model = TypeVar("Model", bound=nn.Module)


class WindowedNetwork(nn.Module):
    """Stands in for `network`, which turns a 1xCxHxW input into feature maps in any containers.

    It records its first input, and any that differs widely from the recorded one. Its gradient is
    exact within `region` of the input. `path` says how the last answer was computed.
    """

    def __init__(self, network: nn.Module, region: Box) -> None:
        super().__init__()
        self.network, self.region, self.path = network, region, "windowed"
        self._tape: Tape | None = None

    def forward(self, x: Tensor, **options: Any) -> Any:
        if self.path != "windowed":
            return self.network(x, **options)
        if self._tape is None or (box := self._window(x)) is None:
            try:
                self._tape, box = self._record(x.detach(), options), self._wanted(x)
            except NotWindowable as reason:
                self.path = reason.path
                return self.network(x, **options)
        values = box.crop(x).contiguous(memory_format=torch.channels_last)
        changes = zip(self._tape.clean_outputs, self._tape.replay(Window(values, box)), strict=True)
        maps = [read(clean, window, Box.whole(clean)) for clean, window in changes]
        return pytree.tree_unflatten(maps, self._containers)

    def moved_to(self, region: Box) -> "WindowedNetwork":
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
        if changed and changed.area > MAX_SHARE * Box.whole(x).area:
            return None
        return self._wanted(x).union(changed)

    def _record(self, clean: Tensor, options: dict[str, Any]) -> Tape:
        def flat(x: Tensor) -> list[Tensor]:
            maps, self._containers = pytree.tree_flatten(self.network(x, **options))
            if not all(isinstance(each, Tensor) and each.ndim == 4 for each in maps):
                raise NotWindowable("it returns more than feature maps")
            return maps

        self._clean = clean.clone()
        return Tape(flat, self._clean, clean.shape[1])


def on_windows(model: Model, part: str, region: Box) -> Model:
    """A shallow copy of `model` whose submodule at the dotted path `part` is windowed.

    If it already is, the copy shares its recording.
    """
    name, _, rest = part.partition(".")
    child, twin = model.get_submodule(name), copy.copy(model)
    if rest:
        replacement = on_windows(child, rest, region)
    elif isinstance(child, WindowedNetwork):
        replacement = child.moved_to(region)
    else:
        replacement = WindowedNetwork(child, region)
    twin._modules = model._modules | {name: replacement}
    return twin
