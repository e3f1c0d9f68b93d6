"""Hashes of everything that can affect a result: objects, their code, files and the machine."""

import ast
import copyreg
import functools
import hashlib
import importlib.metadata
import importlib.util
import logging
import os
import platform
import secrets
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from pydantic import BaseModel

from armory_clamp._support.files import reading
from armory_clamp.frame import Frame

_OURS = "armory_clamp"
_PRESENTATION = ("report", "cli")  # no record depends on these
_LIBRARIES = ("art", "cv2", "numba", "numpy", "PIL", "scipy", "torch", "torchvision")
_STATELESS = (
    logging.Logger,
    type(threading.Lock()),
    type(threading.RLock()),
    types.BuiltinFunctionType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    weakref.ref,
)


def digest(*values: Any) -> str:
    """A hash of the values' content, as deep as it goes."""
    return _Walk().of(values)


def identity(built: Any, settings: Any = None, files: Sequence[str | Path] = ()) -> tuple[str, str]:
    """A hash of an object, of the code behind it, and of the files that it depends on.

    Those are `files`, the ones that `settings` name, and the ones that the user's own objects
    name. If some of its state cannot be read, the hash never repeats, and the second value is the
    name of that part's type.
    """
    walk = _Walk()
    state = walk.of(built)
    paths = {*walk.paths, *_paths_in(settings), *(Path(file).expanduser() for file in files)}
    contents = sorted({_file_digest(path) for path in paths})
    salt = secrets.token_hex() if walk.opaque else ""
    return digest(state, contents, _code_of(walk.packages), salt), walk.opaque


def frame_digest(frame: Frame) -> str:
    """A hash of all of a frame that a record can depend on."""
    return digest(replace(frame, scene=None))  # the name seeds the choice of a site


def data_digest(frame: Frame) -> str:
    """A hash that tells one frame from another, but not one machine's rounding from another's.

    Baselines store it, so it must stay as it is.
    """
    pictures = [frame.rgb, *([] if frame.depth is None else [frame.depth.log_grey()])]
    looks = [
        [*cv2.resize(p, (2, 2), interpolation=cv2.INTER_AREA).ravel().tolist(), *p.shape]
        for p in pictures
    ]
    roughness = [round(float(cv2.absdiff(p[1:], p[:-1]).mean())) for p in pictures if len(p) > 1]
    boxes = [np.rint(each.boxes).astype(int).tolist() for each in (frame.objects, frame.crowds)]
    names = [frame.classes[label] for label in frame.objects.labels.tolist()]
    corners = np.rint(frame.site.corners).astype(int).tolist() if frame.site else None
    text = ascii([frame.name, looks, roughness, boxes, names, corners])
    return hashlib.sha256(text.encode()).hexdigest()


def environment(device: torch.device) -> dict[str, str]:
    """Our source, the libraries and the device. Another thread count rounds otherwise."""
    root = Path(__file__).parents[1]
    sources = [f for f in _sources(_OURS) if f.relative_to(root).parts[0] not in _PRESENTATION]
    hardware = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"
    hardware += f", {torch.get_num_threads()} threads"
    versions = {name: _version(name) for name in _LIBRARIES}
    return {
        "source": _source_digest(sources),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else hardware,
        "python": platform.python_version(),
    } | versions


def local_packages_of(value: Any) -> set[str]:
    """The packages behind `value`, and those they import, that are someone's work in progress."""
    walk = _Walk()
    walk.of(value)
    return {name for name in _closure(walk.packages) if _is_local(name)}


class _Walk:
    """Hashes an object's state, and notes the `packages` and `paths` that it meets."""

    def __init__(self) -> None:
        self.packages: set[str] = set()
        self.paths: set[Path] = set()
        self.opaque = ""
        self._hash = hashlib.sha256()
        # The values are kept alive, or a new one could take the id of an old.
        self._seen: dict[int, tuple[int, Any]] = {}

    def of(self, value: Any) -> str:
        self._add(value, is_users=False)
        return self._hash.hexdigest()

    def _write(self, text: object) -> None:
        self._hash.update(f"{text!a};".encode())

    def _add(self, value: Any, is_users: bool) -> None:
        """`is_users` is set for what an object of the user's own holds."""
        if value is None or isinstance(value, str | bytes | int | float | np.generic | Path):
            self.paths.update(_paths_in(value) if is_users else ())
            return self._write(value)
        if isinstance(value, torch.Tensor):
            self._write((value.dtype, value.shape))
            value = value.dequantize() if value.is_quantized else value.detach().to_dense()
            value = value.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        if isinstance(value, np.ndarray) and value.dtype != object:
            self._write((value.dtype.str, value.shape))
            return self._hash.update(np.ascontiguousarray(value).view(np.uint8).data)
        if not isinstance(value, tuple | BaseModel):  # whether equal ones are one is no matter
            if id(value) in self._seen:
                return self._write(("again", self._seen[id(value)][0]))
            self._seen[id(value)] = len(self._seen), value
        is_code = isinstance(value, type | types.FunctionType)
        if _package_of(type(value)) != "builtins" or is_code:
            is_users = self._note(value if is_code else type(value))
        parts = self._code(value, is_users) if is_code else self._state(value)
        if is_users and not is_code:
            parts = [*parts, type(value)]
        self._write((type(value).__qualname__, len(parts)))
        for part in parts:
            self._add(part, is_users)
        return None

    def _state(self, value: Any) -> list[Any]:
        if isinstance(value, BaseModel):
            return [dict(value), value.__pydantic_private__]
        if isinstance(value, Mapping):
            items = sorted(value.items(), key=lambda item: repr(item[0]))
            return [part for key, each in items for part in (_name(key), each)]
        if isinstance(value, set | frozenset):
            return sorted(map(digest, value))
        if isinstance(value, list | tuple | np.ndarray):
            return list(value)
        if isinstance(value, torch.Generator):
            return [value.get_state()]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, types.CodeType):
            return [value.co_code, *map(_name, value.co_names), *value.co_consts]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, types.ModuleType):
            self._note(value)
            return [_name(value.__name__)]
        if isinstance(value, _STATELESS):
            return [_name(getattr(value, "__qualname__", ""))]
        return self._pickled_state(value)

    def _pickled_state(self, value: Any) -> list[Any]:
        """What pickling would keep, which covers slots and the types of C extensions."""
        try:
            registered = copyreg.dispatch_table.get(type(value))  # as for a compiled pattern
            reduced = registered(value) if registered else value.__reduce_ex__(4)
        except Exception:  # any library may refuse in its own way
            self.opaque = self.opaque or type(value).__qualname__
            return []
        if isinstance(reduced, str):
            return [_name(reduced)]
        _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        if isinstance(state, dict):
            cached = functools.cached_property
            kind = type(value)
            state = {k: v for k, v in state.items() if not isinstance(getattr(kind, k, 0), cached)}
        return [arguments, state, list(items or ()), dict(pairs or ())]

    def _code(self, definition: Any, is_users: bool) -> list[Any]:
        """A library's code is known by its version. A user's may live in no file at all."""
        name = _name(definition.__qualname__)
        if isinstance(definition, type):
            if not is_users:
                return [name]
            own = {k: v for k, v in vars(definition).items() if _is_written_by_hand(k, v)}
            return [name, own, *definition.__bases__]
        cells = [cell.cell_contents for cell in definition.__closure__ or ()]
        if not is_users:
            return [name, *cells]
        used = {key: definition.__globals__.get(key) for key in _names_in(definition.__code__)}
        defaults = definition.__defaults__, definition.__kwdefaults__
        return [name, definition.__code__, used, defaults, *cells]

    def _note(self, definition: Any) -> bool:
        """Remember the package that defines it. Returns whether that is the user's own."""
        package = _package_of(definition)
        self.packages.add(package)
        return package == "__main__" or (package != _OURS and _is_local(package))


def _name(key: Any) -> Any:
    """A name as bytes, so that it is not taken for a file's."""
    return key.encode(errors="backslashreplace") if isinstance(key, str) else key


def _package_of(definition: Any) -> str:
    module = getattr(definition, "__module__", None) or definition.__name__
    return str(module).partition(".")[0]


def _names_in(code: types.CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def _is_written_by_hand(name: str, value: Any) -> bool:
    """Of a class's attributes, which leaves out what Python and pydantic add."""
    is_generated = name.startswith(("__", "_abc_", "model_"))
    is_a_method = isinstance(value, types.FunctionType) and not name.startswith("__annotate")
    return is_a_method or not is_generated


def _code_of(packages: Iterable[str]) -> dict[str, Any]:
    return {
        name: _source_digest(_sources(name)) if _is_local(name) else _version(name)
        for name in _closure(packages)
    }


def _closure(packages: Iterable[str]) -> set[str]:
    found: set[str] = set()
    pending = list(packages)
    while pending:
        name = pending.pop()
        if name not in found | sys.stdlib_module_names | {_OURS, "__main__"}:
            found.add(name)
            pending += _imports(name) if _is_local(name) else ()
    return found


def _imports(package: str) -> Iterator[str]:
    for file in _sources(package):
        yield from _imported_by(file.read_bytes())


@functools.lru_cache(maxsize=1024)
def _imported_by(source: bytes) -> frozenset[str]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return frozenset()  # then nothing imports it
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [n.module for n in nodes if isinstance(n, ast.ImportFrom) and n.module and not n.level]
    return frozenset(name.partition(".")[0] for name in names)


def _places(package: str) -> list[Path]:
    try:
        spec = importlib.util.find_spec(package)
    except ImportError, ValueError:  # a module made at run time
        return []
    if spec and spec.submodule_search_locations:
        return list(map(Path, spec.submodule_search_locations))
    return [Path(spec.origin)] if spec and spec.origin and spec.has_location else []


def _is_local(package: str) -> bool:
    if package in sys.stdlib_module_names:
        return False
    return any(not {"site-packages", "dist-packages"} & set(p.parts) for p in _places(package))


def _sources(package: str) -> list[Path]:
    places = _places(package)
    return sorted(f for p in places for f in (p.rglob("*.py") if p.is_dir() else [p]))


def _source_digest(files: list[Path]) -> str:
    return digest([(file.name, _file_digest(file)) for file in files if file.is_file()])


def _file_digest(path: Path) -> str:
    with reading(path, "file"), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _paths_in(value: Any) -> Iterator[Path]:
    """The files that settings name, themselves or by their folder."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(item)
    elif isinstance(value, str | Path) and str(value).strip("./~"):
        path = os.path.expanduser(value)  # noqa: PTH111
        if os.path.isfile(path):  # noqa: PTH113  (Path's raises for text that is no file name)
            yield Path(path)
        elif os.path.isdir(path):  # noqa: PTH112
            yield from filter(Path.is_file, Path(path).rglob("*"))


def _version(package: str) -> str:
    if version := getattr(sys.modules.get(package), "__version__", None):
        return str(version)
    return " ".join(sorted(set(map(importlib.metadata.version, _distributions().get(package, ())))))


_distributions = functools.cache(importlib.metadata.packages_distributions)  # takes a second
