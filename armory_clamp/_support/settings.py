"""Validated, frozen settings whose faults read as one line."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from armory_clamp._support.errors import InputError, unknown_setting
from armory_clamp._support.files import read_json


class Settings(BaseModel):
    """Refuses unknown keys, NaN and later changes."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def parse[T](kind: type[T], values: Any, source: object, also_known: Iterable[str] = ()) -> T:
    """Validate `values` as `kind`. `source` is the file or owner that an error should name."""
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        known = [*getattr(kind, "model_fields", ()), *also_known]
        raise InputError(f"{source}: {_first_fault(error, known)}") from None


def parse_file[T](kind: type[T], path: Path) -> T:
    return parse(kind, read_json(path), path)


def _first_fault(error: ValidationError, known: list[str]) -> str:
    # A misspelt key often makes another one missing; the misspelling is the cause.
    fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        return unknown_setting(key, [] if "." in key else known)
    cause = fault["msg"].removeprefix("Value error, ")
    if isinstance(fault["input"], str | int | float) and fault["type"] != "value_error":
        cause += f", not {fault['input']!r:.60}"
    return f"{key}: {cause}" if key else cause
