"""Hashes of everything that can affect a result: objects, their code, files and the machine."""

import ast
import functools
import hashlib
import importlib.metadata
import importlib.util
import platform
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from armory_clamp._support.components import Component
from armory_clamp.depth import Depth

_OURS = "armory_clamp"
_PRESENTATION = ("report", "cli")  # no record depends on these
_LIBRARIES = ("art", "cv2", "numba", "numpy", "PIL", "scipy", "torch", "torchvision")


def digest(*values: Any) -> str:
    """A hash of the values' content, as deep as it goes."""
    return _Walk().of(values)


def identity(component: Component, built: Any, without: Any = None) -> str:
    """A hash of `built`, but for its part `without`, and of the code and files behind it."""
    walk = _Walk(without)
    state = walk.of(built)
    if component.is_ours:
        named = []  # ours keep all that they read, so moving a file changes nothing
    else:
        package = component.module.partition(".")[0]
        walk.packages.add(package)
        files = [_file_digest(path) for path in _paths_in(component.kwargs)]
        named = [component.name, component.kwargs, files, _source_digest(_sources(package))]
    return digest(state, named, _code_of(walk.packages))


def environment(device: torch.device) -> dict[str, str]:
    """Our source, the libraries and the device. Another thread count rounds otherwise."""
    root = Path(__file__).parents[1]
    sources = [f for f in _sources(_OURS) if f.relative_to(root).parts[0] not in _PRESENTATION]
    hardware = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"
    hardware += f", {torch.get_num_threads()} threads"
    versions = {name: version for each in _LIBRARIES for name, version in _versions(each).items()}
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
    def __init__(self, without: Any = None) -> None:
        self.packages: set[str] = set()
        self._hash = hashlib.sha256()
        # The values are kept alive, or a new one could take the id of an old.
        self._seen = {id(without): (0, without)}

    def of(self, value: Any) -> str:
        self._add(value)
        return self._hash.hexdigest()

    def _write(self, text: object) -> None:
        self._hash.update(f"{text!a};".encode())

    def _add(self, value: Any) -> None:
        if value is None or isinstance(value, str | bytes | int | float | np.generic | Path):
            return self._write(value)
        if isinstance(value, torch.Tensor):
            self._write((value.dtype, value.shape))
            value = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        if isinstance(value, np.ndarray) and value.dtype != object:
            self._write((value.dtype.str, value.shape))
            return self._hash.update(np.ascontiguousarray(value).data)
        if not isinstance(value, tuple | BaseModel):  # whether equal ones are one is no matter
            if id(value) in self._seen:
                return self._write(("again", self._seen[id(value)][0]))
            self._seen[id(value)] = len(self._seen), value
        parts = self._parts(value)
        self._write((type(value).__qualname__, len(parts)))
        for part in parts:
            self._add(part)
        return None

    def _parts(self, value: Any) -> list[Any]:
        self._note(type(value))
        if isinstance(value, BaseModel):
            return list(value)
        if isinstance(value, Depth):  # without what it has cached
            return [value.values, value.encoding]
        if isinstance(value, Mapping):
            return sorted(value.items(), key=lambda item: repr(item[0]))
        if isinstance(value, set | frozenset):
            return sorted(map(digest, value))
        if isinstance(value, list | tuple | np.ndarray):
            return list(value)
        if isinstance(value, np.random.Generator):
            return [value.bit_generator.state]
        if isinstance(value, np.random.RandomState | torch.Generator):
            return [value.get_state()]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, type | types.FunctionType | types.ModuleType):
            self._note(value)
            cells = getattr(value, "__closure__", None) or ()
            return [value.__name__, *(cell.cell_contents for cell in cells)]
        plumbing = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
        keeps_settings = isinstance(value, types.SimpleNamespace) or not plumbing
        return sorted(getattr(value, "__dict__", {}).items()) if keeps_settings else []

    def _note(self, definition: Any) -> None:
        module = getattr(definition, "__module__", None) or definition.__name__
        self.packages.add(str(module).partition(".")[0])


def _code_of(packages: Iterable[str]) -> dict[str, Any]:
    return {
        name: _source_digest(_sources(name)) if _is_local(name) else _versions(name)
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
        try:
            nodes = list(ast.walk(ast.parse(file.read_bytes())))
        except SyntaxError:
            continue  # then nothing imports it
        for node in nodes:
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


def _places(package: str) -> list[Path]:
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # a module made at run time
        return []
    if spec and spec.submodule_search_locations:
        return list(map(Path, spec.submodule_search_locations))
    return [Path(spec.origin)] if spec and spec.origin and spec.has_location else []


def _is_local(package: str) -> bool:
    return any(not {"site-packages", "dist-packages"} & set(p.parts) for p in _places(package))


def _sources(package: str) -> list[Path]:
    places = _places(package)
    return sorted(f for p in places for f in (p.rglob("*.py") if p.is_dir() else [p]))


def _source_digest(files: list[Path]) -> str:
    return digest([(file.name, _file_digest(file)) for file in files if file.is_file()])


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _paths_in(value: Any) -> Iterator[Path]:
    """The files that settings name, themselves or by their folder."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(item)
    elif isinstance(value, str) and value.strip("./~") and len(value) < 255:
        path = Path(value).expanduser() if value.startswith("~/") else Path(value)
        yield from filter(Path.is_file, sorted(path.rglob("*")) if path.is_dir() else [path])


def _versions(package: str) -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in _distributions().get(package, ())}


_distributions = functools.cache(importlib.metadata.packages_distributions)
