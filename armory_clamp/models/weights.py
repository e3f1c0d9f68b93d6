"""The bundled models' weights files: fp16 safetensors that carry a version and their classes."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import reading, write_atomically
from armory_clamp._support.settings import parse
from armory_clamp.classes import CARLA, Classes

BUNDLED = Path(__file__).with_name("compact.safetensors")
BUNDLED_DEPTH = Path(__file__).with_name("depth.safetensors")
BUNDLED_SAC = Path(__file__).with_name("sac.safetensors")
BUNDLED_NUTNET = Path(__file__).with_name("nutnet.safetensors")
COMPACT, DEPTH = "armory-clamp compact detector", "armory-clamp depth model"
_VERSIONS = defaultdict(lambda: ["1"], {COMPACT: ["1", "2"]})


def save_weights(
    model: nn.Module,
    classes: Classes | None,
    path: Path,
    notes: dict[str, str],
    kind: str = COMPACT,
) -> None:
    """Write a model's weights and classes, with `notes` on how it was trained."""
    tensors = {
        name: (tensor.half() if tensor.is_floating_point() else tensor).cpu().contiguous()
        for name, tensor in model.state_dict().items()
    }
    about = {"format": kind, "version": _VERSIONS[kind][-1]}
    about |= {"classes": json.dumps(classes)} if classes else {}
    write_atomically(path, save(tensors, notes | about))


def stored_classes(path: Path, kind: str = COMPACT) -> dict[int, str]:
    """The names by label that the weights were trained on. The first files had CARLA's."""
    with _opened(path, kind) as file:
        if (kind, file.metadata()["version"]) == (COMPACT, "1"):
            return dict(CARLA)
        return parse(dict[int, str], json.loads(file.metadata()["classes"]), path)


def stored_pictures(path: Path) -> str:
    """A hash of each picture with depth that a compact detector was trained on."""
    with _opened(path, COMPACT) as file:
        return file.metadata().get("pictures", "")


def load_weights(model: nn.Module, path: Path, kind: str = COMPACT) -> None:
    """Fill a model that was built for the file's `stored_classes`."""
    with _opened(path, kind) as file:
        model.load_state_dict({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118


def restored[Network: nn.Module](build: Callable[[], Network], path: Path, kind: str) -> Network:
    """What `build` makes, with the file's weights."""
    with torch.random.fork_rng(devices=[]):  # its random start must not move the caller's draws
        network = build()
    load_weights(network, path, kind)
    return network


def file_state(path: Path) -> tuple[Path, int]:
    """A key under which to cache what a weights file holds."""
    with reading(path, "weights file"):
        return path.resolve(), path.stat().st_mtime_ns


@contextmanager
def _opened(path: Path, kind: str) -> Iterator[Any]:
    try:
        with reading(path, "weights file"), safe_open(path, "pt") as file:
            about = file.metadata() or {}
            if about.get("format") != kind or about.get("version") not in _VERSIONS[kind]:
                found = {key: about.get(key) for key in ("format", "version")}
                raise InputError(
                    f"{path}: expected weights marked {kind!r}, up to version "
                    f"{_VERSIONS[kind][-1]}, found {found}"
                )
            yield file
    except SafetensorError as error:
        raise InputError(f"{path}: not a readable weights file ({error})") from None
