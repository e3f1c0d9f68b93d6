"""The compact detector's weights file: fp16 safetensors that carry a format version."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import reading, write_atomically

BUNDLED = Path(__file__).with_name("compact.safetensors")
_FORMAT = {"format": "armory-clamp compact detector", "version": "1"}


def save_weights(model: nn.Module, path: Path, notes: dict[str, str]) -> None:
    tensors = {
        name: (tensor.half() if tensor.is_floating_point() else tensor).cpu().contiguous()
        for name, tensor in model.state_dict().items()
    }
    write_atomically(path, save(tensors, notes | _FORMAT))


def load_weights(model: nn.Module, path: Path) -> None:
    try:
        with reading(path, "weights file"), safe_open(path, "pt") as file:
            found = {key: (file.metadata() or {}).get(key) for key in _FORMAT}
            if found != _FORMAT:
                raise InputError(f"{path}: expected weights marked {_FORMAT}, found {found}")
            model.load_state_dict({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{path}: not a readable weights file ({error})") from None
