"""Reading Darknet's `.cfg` and `.weights` files."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import reading


@dataclass(frozen=True)
class Section:
    """One `[kind]` of a `.cfg`, with its `key=value` lines. `place` is its file and line."""

    kind: str
    place: str
    options: dict[str, str] = field(default_factory=dict)

    def error(self, cause: str) -> InputError:
        """An error to raise, which names this section."""
        return InputError(f"{self.place}: [{self.kind}] {cause}")

    def numbers(self, key: str, default: list[float] | None = None) -> list[float]:
        """A list with commas between. Without a `default`, it must be there."""
        if key not in self.options and default is not None:
            return default
        try:
            numbers = [float(part) for part in self.options.get(key, "").strip(",").split(",")]
        except ValueError:
            numbers = [math.nan]
        if not all(map(math.isfinite, numbers)):
            raise self.error(f"needs numbers for {key}")
        return numbers

    def whole(self, key: str, default: int | None = None, least: int = 1) -> int:
        """One whole number."""
        number = int(self.numbers(key, None if default is None else [default])[0])
        if number < least:
            raise self.error(f"{key} must be at least {least}")
        return number

    def flag(self, key: str) -> bool:
        """Whether an option is there, and is not 0."""
        return self.options.get(key, "0") not in ("0", "none")


def read_sections(path: Path) -> list[Section]:
    """The sections of a `.cfg`, of which `[net]` is the first."""
    with reading(path, "Darknet .cfg"):
        lines = path.read_text("utf-8-sig", errors="replace").splitlines()
    sections: list[Section] = []
    for number, line in enumerate(lines, start=1):
        text = re.sub(r"\s|[#;].*", "", line)
        if text.startswith("["):
            sections.append(Section(text.strip("[]"), f"{path}:{number}"))
        elif "=" in text and sections:
            sections[-1].options.setdefault(*text.split("=", 1))
        elif text:
            raise InputError(f"{path}:{number}: expected [section] or key=value")
    if not sections or sections[0].kind not in ("net", "network"):
        raise InputError(f"{path}: not a Darknet .cfg, which starts with [net]")
    return sections


class Weights:
    """The float32 values of a `.weights` file, to be taken in the order of the layers."""

    def __init__(self, path: Path) -> None:
        with reading(path, "Darknet .weights file"):
            major, minor, _ = np.fromfile(path, "<i4", 3).tolist()
            # The count of pictures seen follows the version, and is 64 bits wide from 0.2 on.
            self._rest = np.fromfile(path, "<f4", offset=20 if (major, minor) >= (0, 2) else 16)
        self._path = path

    def take(self, *shape: int) -> Tensor:
        """The next values, in this shape."""
        count = math.prod(shape)
        if count > len(self._rest):
            raise InputError(f"{self._path}: too short for its .cfg; is it another model's?")
        taken, self._rest = self._rest[:count], self._rest[count:]
        return torch.tensor(taken).reshape(shape)

    def check_all_taken(self) -> None:
        """Darknet itself would ignore the rest, and detect nonsense."""
        if len(self._rest):
            raise InputError(f"{self._path}: too long for its .cfg; is it another model's?")
