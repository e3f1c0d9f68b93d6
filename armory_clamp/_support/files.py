"""Reading and writing files, with errors that name the file."""

import hashlib
import json
import math
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, UnidentifiedImageError

from armory_clamp._support.errors import InputError

MAX_PIXELS = 64_000_000
MAX_BYTES = 1_000_000_000
_DECODING_FAULTS = (
    OSError,
    ValueError,
    KeyError,
    TypeError,
    RecursionError,
    SyntaxError,
    EOFError,
    Image.DecompressionBombError,
)


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Turn whatever goes wrong while decoding `path` into one line."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except UnidentifiedImageError:
        raise InputError(f"{path}: not a readable {kind} (unknown format)") from None
    except _DECODING_FAULTS as error:
        raise InputError(f"{path}: not a readable {kind} ({error})") from None


def inside(name: str, listed_in: Path) -> Path:
    """A path that an annotation or archive gives, which must not lead out of its folder."""
    path = Path(name)
    if path.is_absolute() or ".." in path.parts:
        raise InputError(f"{listed_in}: {name!r} lies outside the folder")
    return path


def read_json(path: Path) -> Any:
    with reading(path, "JSON file"):
        _check_size(path)
        return json.loads(path.read_bytes())


def read_array(path: Path) -> np.ndarray:
    """An image or `.npy` file at its stored precision: HxW or HxWx3, without alpha."""
    if path.suffix.lower() == ".npy":
        with reading(path, "NumPy array"):
            _check_size(path)
            mapped = np.load(path, mmap_mode="r")
            check_pixels(mapped.shape[:2], path)
            return np.array(mapped)
    with reading(path, "image"):
        _check_size(path)
        with Image.open(path) as image:
            check_pixels(image.size, path)
            if image.mode.startswith(("RGB", "LA")) and ";16" in str(image.tile):
                # Pillow would keep only the high byte.
                deep = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
                return deep[..., 2::-1]
            as_stored = image.mode in ("RGB", "L", "F") or image.mode.startswith("I")
            return np.asarray(image if as_stored else image.convert("RGB"))


def check_pixels(shape: tuple[int, ...], source: object) -> None:
    if math.prod(shape) > MAX_PIXELS:
        raise InputError(f"{source}: larger than the limit of {MAX_PIXELS:,} pixels")


def _check_size(path: Path) -> None:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_BYTES:,} bytes")


def read_rgb(path: Path) -> np.ndarray:
    """An image as HxWx3 uint8."""
    pixels = read_array(path)
    if pixels.dtype.kind == "u" and pixels.dtype.itemsize == 2:
        pixels = (pixels >> 8).astype(np.uint8)
    if pixels.dtype != np.uint8:
        raise InputError(f"{path}: RGB must be an 8- or 16-bit image, not {pixels.dtype}")
    return pixels if pixels.ndim == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)


def files_digest(paths: Iterable[Path]) -> str:
    """A hash of the files' content."""
    digest = hashlib.sha256()
    for path in paths:
        with reading(path, "file"):
            _check_size(path)
            digest.update(path.read_bytes())
    return digest.hexdigest()


def write_atomically(path: Path, content: bytes) -> None:
    """Leave either the whole new file or whatever was there before."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        raise InputError(f"{path}: cannot write ({error.strerror})") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def encoded(rgb: np.ndarray, suffix: str = ".png", quality: int | None = None) -> bytes:
    options = [cv2.IMWRITE_JPEG_QUALITY, quality] if quality else []
    return cv2.imencode(suffix, cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), options)[1].tobytes()


def decoded(picture: bytes) -> np.ndarray:
    return cv2.imdecode(np.frombuffer(picture, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]


def write_png(path: Path, rgb: np.ndarray) -> None:
    write_atomically(path, encoded(rgb))
