"""Private copies of other people's models, on any device."""

import copy
import types
from collections.abc import Iterator
from typing import Any, Literal

import torch
from llvmlite.binding import get_host_cpu_features
from torch import Tensor, nn

DeviceType = Literal["cpu", "gpu"]


def chosen_device(device_type: DeviceType) -> torch.device:
    """As in ART, "gpu" means the GPU if one can be used, and the CPU otherwise."""
    if device_type == "gpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def has_fast_bfloat16() -> bool:
    """Whether this CPU has instructions for it. Without them, it is slower than float32."""
    return bool(get_host_cpu_features().get("avx512bf16"))


def fast_precision(device: torch.device) -> torch.autocast:
    """A context that computes in bfloat16 where that is faster."""
    return torch.autocast(device.type, torch.bfloat16, device.type != "cpu" or has_fast_bfloat16())


def device_of(value: Any) -> torch.device:
    """That of the first tensor that `value` holds, or the CPU."""
    tensors = (part for part in _parts(value, set()) if isinstance(part, Tensor))
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def private_copy[Value](value: Value, device: torch.device | None = None) -> Value:
    """A deep copy with frozen weights and its modules in evaluation mode, perhaps on `device`.

    Weights that stay on their device share their memory with the original's. Every tensor and
    every `torch.device` that the value holds moves, so a defense moves with its tables.
    """
    replacements: dict[int, Any] = {}
    for part in _parts(value, set()):
        if isinstance(part, nn.Parameter):
            replacements[id(part)] = nn.Parameter(part.detach().to(device), requires_grad=False)
        elif isinstance(part, Tensor):
            replacements[id(part)] = part.detach().to(device, copy=True)
        elif isinstance(part, torch.device) and device:
            replacements[id(part)] = device
    try:
        twin = copy.deepcopy(value, dict(replacements))
    except TypeError:  # locks, open files and the like are shared
        shared = {id(part): part for part in _parts(value, set()) if not _can_be_copied(part)}
        twin = copy.deepcopy(value, replacements | shared)
    for part in _parts(twin, set()):
        if isinstance(part, nn.Module):
            part.training = False
    return twin


def _can_be_copied(part: Any) -> bool:
    try:
        return hasattr(part, "__deepcopy__") or bool(part.__reduce_ex__(4))
    except TypeError:
        return False


def _parts(value: Any, seen: set[int]) -> Iterator[Any]:
    """`value` and all that it holds in attributes and containers."""
    if id(value) in seen or isinstance(value, type | types.FunctionType):
        return
    seen.add(id(value))
    yield value
    if not isinstance(value, Tensor | types.ModuleType):
        held = list(getattr(value, "__dict__", {}).values())
        if isinstance(value, dict | list | tuple):
            held += value.values() if isinstance(value, dict) else value
        for part in held:
            if not isinstance(part, str | int | float | None):
                yield from _parts(part, seen)
