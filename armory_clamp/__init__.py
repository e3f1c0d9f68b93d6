"""Defend object detectors against adversarial patches, and find out whether a defense holds.

>>> import armory_clamp as ac
>>> result = ac.audit(ac.load_detector("compact"), ac.load_data("my/recording"))  # doctest: +SKIP
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.7.0"

from armory_clamp._support.imports import quick_imports

if TYPE_CHECKING:
    from armory_clamp._support.errors import InputError
    from armory_clamp.api.auditing import audit, load_detector
    from armory_clamp.api.result import AuditResult
    from armory_clamp.datasets.selection import load_data
    from armory_clamp.defenses import Defense
    from armory_clamp.frame import Detections, Frame
    from armory_clamp.models.detector import Candidates, Detector

__all__ = [
    "AuditResult",
    "Candidates",
    "Defense",
    "Detections",
    "Detector",
    "Frame",
    "InputError",
    "audit",
    "load_data",
    "load_detector",
]

# Imported on first use, since torch takes seconds and most commands never need it.
_MODULES = {
    "AuditResult": "api.result",
    "Candidates": "models.detector",
    "Defense": "defenses",
    "Detections": "frame",
    "Detector": "models.detector",
    "Frame": "frame",
    "InputError": "_support.errors",
    "audit": "api.auditing",
    "load_data": "datasets.selection",
    "load_detector": "api.auditing",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with quick_imports():
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
