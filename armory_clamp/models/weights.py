"""The compact detector's weights file: fp16 safetensors that carry a version and their classes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import reading, write_atomically
from armory_clamp._support.settings import parse
from armory_clamp.classes import CARLA

BUNDLED = Path(__file__).with_name("compact.safetensors")
_FORMAT = "armory-clamp compact detector"
_VERSIONS = ("1", "2")


def save_weights(model: nn.Module, path: Path, notes: dict[str, str]) -> None:
    """Write a compact detector's weights and `classes`, with `notes` on how it was trained."""
    tensors = {
        name: (tensor.half() if tensor.is_floating_point() else tensor).cpu().contiguous()
        for name, tensor in model.state_dict().items()
    }
    about = {"format": _FORMAT, "version": _VERSIONS[-1], "classes": json.dumps(model.classes)}
    write_atomically(path, save(tensors, notes | about))


def stored_classes(path: Path) -> dict[int, str]:
    """The names by label that the weights were trained on. Version 1 knew only CARLA's."""
    with _opened(path) as file:
        if file.metadata()["version"] == "1":
            return dict(CARLA)
        return parse(dict[int, str], json.loads(file.metadata()["classes"]), path)


def load_weights(model: nn.Module, path: Path) -> None:
    """Fill a compact detector that was built for the file's `stored_classes`."""
    with _opened(path) as file:
        model.load_state_dict({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with reading(path, "weights file"), safe_open(path, "pt") as file:
            about = file.metadata() or {}
            if about.get("format") != _FORMAT or about.get("version") not in _VERSIONS:
                found = {key: about.get(key) for key in ("format", "version")}
                raise InputError(
                    f"{path}: expected weights marked {_FORMAT!r}, up to version "
                    f"{_VERSIONS[-1]}, found {found}"
                )
            yield file
    except SafetensorError as error:
        raise InputError(f"{path}: not a readable weights file ({error})") from None
