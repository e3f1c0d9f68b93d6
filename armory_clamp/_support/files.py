"""Reading and writing files, with errors that name the file."""

import hashlib
import json
import math
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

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
    except UnicodeDecodeError:
        raise InputError(f"{path}: not a readable {kind}; save it as UTF-8 text") from None
    except MemoryError:
        raise InputError(f"{path}: too large for the memory that is free") from None
    except _DECODING_FAULTS as error:
        raise InputError(f"{path}: not a readable {kind} ({error})") from None


def inside(name: str, listed_in: Path) -> Path:
    """A path that an annotation or archive gives, which must not lead out of its folder."""
    path = Path(name)
    if path.is_absolute() or ".." in path.parts:
        raise InputError(f"{listed_in}: {name!r} lies outside the folder")
    return path


def read_bytes(path: Path) -> bytes:
    with reading(path, "file"):
        _check_size(path)
        return path.read_bytes()


def read_text(path: Path) -> str:
    """A text file in UTF-8 or UTF-16, with or without a byte order mark."""
    with reading(path, "text file"):
        content = read_bytes(path)
        return content.decode(json.detect_encoding(content))


def read_json(path: Path) -> Any:
    with reading(path, "JSON file"):
        return json.loads(read_bytes(path))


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


def read_header(path: Path) -> tuple[int, int, int]:
    """An image's stored width and height, and its EXIF orientation: 1 is upright, up to 8."""
    with reading(path, "image"), Image.open(path) as image:
        check_pixels(image.size, path)
        # The base class's method reads the header alone; PNG's own would decode the pixels.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        is_pending = orientation in range(2, 9) and image.format != "TIFF"  # Pillow turns a TIFF
        return *image.size, int(orientation or 1) if is_pending else 1


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Stored pixels as a viewer displays them under an EXIF orientation."""
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(pixels[::rows, ::columns])


def read_rgb(path: Path, exif: bool = True) -> np.ndarray:
    """An image as HxWx3 uint8: as a viewer displays it or, without `exif`, as it is stored."""
    pixels = read_array(path)
    if exif and path.suffix.lower() != ".npy":
        pixels = upright(pixels, read_header(path)[2])
    if pixels.dtype.kind == "u" and pixels.dtype.itemsize == 2:
        pixels = (pixels >> 8).astype(np.uint8)
    if pixels.dtype != np.uint8:
        raise InputError(f"{path}: RGB must be an 8- or 16-bit image, not {pixels.dtype}")
    return pixels if pixels.ndim == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)


def read_reduced(path: Path) -> np.ndarray:
    """An image as it is stored, in HxWx3 uint8. A JPEG is decoded small, which is much faster."""
    with reading(path, "image"), Image.open(path) as image:
        check_pixels(image.size, path)
        if image.draft("RGB", (160, 120)):
            return np.asarray(image.convert("RGB"))
    return read_rgb(path, exif=False)


def files_digest(paths: Iterable[Path]) -> str:
    """A hash of the files' content."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(read_bytes(path))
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


def cache_folder() -> Path:
    """Where fitted profiles, and the records of `audit`, are kept."""
    return Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "armory-clamp")
