"""What one defense made of one frame under one attack, and where that is kept."""

import hashlib
import logging
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import ConfigDict, Field, ValidationError

from armory_clamp._support.files import decoded, encoded, write_atomically
from armory_clamp._support.settings import Settings
from armory_clamp.attacks.places import Place
from armory_clamp.attacks.trace import Trace
from armory_clamp.certificate import Certificate
from armory_clamp.classes import Classes
from armory_clamp.evaluation.pixels import PixelsChanged
from armory_clamp.frame import Detections

log = logging.getLogger(__name__)


class Patch(Settings):
    """The rectangle in which an attack changed a frame: a PNG of RGB, and perhaps one of depth."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    top: int = 0
    left: int = 0
    pictures: list[bytes] = Field(default=[], repr=False)

    @classmethod
    def between(cls, clean: np.ndarray, attacked: np.ndarray) -> Self:
        """From two HxWx3 or HxWx6 uint8 frames."""
        differs = clean != attacked
        rows, columns = np.nonzero(differs.any(axis=2))
        if not len(rows):
            return cls()
        crop = attacked[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
        parts = [crop[..., :3], crop[..., 3:]] if differs[..., 3:].any() else [crop[..., :3]]
        return cls(top=rows.min(), left=columns.min(), pictures=list(map(encoded, parts)))

    def on(self, clean: np.ndarray) -> np.ndarray:
        """A copy of the clean frame's levels, with the patch in it."""
        attacked = clean.copy()
        if self.pictures:
            crop = np.dstack(list(map(decoded, self.pictures)))
            height, width, channels = crop.shape
            attacked[self.top : self.top + height, self.left : self.left + width, :channels] = crop
        return attacked


class Record(Settings):
    """A stored format; `docs/formats.md` describes it."""

    format: Literal["armory-clamp record"] = "armory-clamp record"
    version: Literal[1, 2, 3] = 3  # each only added keys
    key: str
    patch: Patch = Patch()
    place: Place | None = None
    trace: Trace | None = None
    boxes: list[tuple[float, float, float, float]] = Field(default=[])
    labels: list[int] = Field(default=[])
    scores: list[float] = Field(default=[])
    patch_pixels: int = 0
    pixels_changed: dict[str, PixelsChanged] = Field(default={})
    certified: bool | None = None
    certificate: Certificate | None = None
    alarm: float | None = None
    defense_ms: float = 0

    def detections(self, classes: Classes) -> Detections:
        """What the defended detector reported. `classes` are those of the study."""
        return Detections.of(dict(self), classes)


class RecordStore:
    """One file per record: a line of JSON, and a line with that line's SHA-256."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def load(self, key: str) -> Record | None:
        """None for a record that is absent or damaged."""
        path = self._path(key)
        if not path.is_file():
            return None
        try:
            text, _, checksum = path.read_bytes().partition(b"\n")
            if checksum == _checksum(text):
                record = Record.model_validate_json(text)
                if record.key == key:
                    return record
        except OSError, ValidationError:
            pass
        log.warning("%s is damaged, and will be computed again", path)
        return None

    def save(self, record: Record) -> None:
        """Write it whole, or not at all."""
        text = record.model_dump_json().encode()
        write_atomically(self._path(record.key), text + b"\n" + _checksum(text))

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key}.jsonl"


def _checksum(text: bytes) -> bytes:
    return f'"{hashlib.sha256(text).hexdigest()}"\n'.encode()
