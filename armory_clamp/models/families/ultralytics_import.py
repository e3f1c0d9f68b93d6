"""Importing Ultralytics without what its import does to the process."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

import cv2
import numpy as np
import torch
from PIL import Image

from armory_clamp._support.errors import InputError

# It reads these once, on import. Offline, it looks up no host and sends no analytics.
_QUIET = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}
_PATCHED = ((torch, "save"), (Image, "open"), (cv2, "imread"), (cv2, "imwrite"), (cv2, "imshow"))


def ultralytics_tasks() -> ModuleType:
    """`ultralytics.nn.tasks`. If the user imported the package first, their settings stay."""
    name = "ultralytics.nn.tasks"
    if name in sys.modules:
        return import_module(name)
    try:
        with _process_restored():
            os.environ.update(_QUIET)
            return import_module(name)
    except ImportError:
        raise InputError("detector: needs the extra: pip install '.[ultralytics]'") from None


@contextmanager
def _process_restored() -> Iterator[None]:
    environment, threads = dict(os.environ), cv2.getNumThreads()
    functions = [(module, name, getattr(module, name)) for module, name in _PATCHED]
    try:
        with warnings.catch_warnings(), np.printoptions(), torch._tensor_str.printoptions():
            yield
    finally:
        for name in os.environ.keys() - environment:
            del os.environ[name]
        os.environ.update(environment)
        cv2.setNumThreads(threads)
        for module, name, function in functions:
            setattr(module, name, function)
