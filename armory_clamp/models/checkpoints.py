"""Other people's weights files, loaded without running any code in them."""

import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import reading


def load_checkpoint(model: nn.Module, path: Path) -> None:
    """Put the weights of the file at `path` into `model`."""
    load_state(model, read_state(path), path)


def read_state(path: Path) -> dict[str, Any]:
    """A state dict, bare or under the key that training scripts use, in torch's or safetensors."""
    try:
        with reading(path, "weights file"):
            if path.suffix == ".safetensors":
                state: Any = load_file(path)
            else:
                state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError, SafetensorError, RuntimeError:
        raise InputError(
            f"{path}: not a file of plain tensors; save the model's `state_dict()` instead"
        ) from None
    if not isinstance(state, dict):
        raise InputError(f"{path}: holds a {type(state).__name__}, not a state dict")
    nested = (state.get(key) for key in ("model", "state_dict", "model_state_dict"))
    state = next((inner for inner in nested if isinstance(inner, dict)), state)
    nn.modules.utils.consume_prefix_in_state_dict_if_present(state, "module.")
    return state


def load_state(model: nn.Module, state: dict[str, Any], path: Path) -> None:
    """`model.load_state_dict`, with an error of one line that names the file."""
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        cause = " ".join(str(error).split("\n", 1)[-1].split())
        raise InputError(f"{path}: does not fit this detector ({cause:.300})") from None
