"""What every constraint provides."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from armory_clamp._support.settings import Settings
from armory_clamp.constraints.smoothing import SmoothField
from armory_clamp.depth import Depth


class Constraint(Settings, ABC):
    """One test of a picture against its distribution. Its fields are its settings."""

    kind: str
    reads_depth: ClassVar[bool] = True
    changes_pixels: ClassVar[bool] = True

    @abstractmethod
    def flag(self, rgb: np.ndarray, depth: Depth | None) -> np.ndarray:
        """HxW bool: the pixels of a contiguous HxWx3 uint8 picture that are out of distribution."""

    def replace(self, colours: np.ndarray) -> np.ndarray:
        """What the Nx3 uint8 colours of flagged pixels become."""
        return np.zeros_like(colours)


class BoxConstraint(Constraint):
    """It works on the detections, and flags no pixel."""

    changes_pixels: ClassVar[bool] = False

    def flag(self, rgb: np.ndarray, depth: Depth | None) -> np.ndarray:
        return np.zeros(rgb.shape[:2], bool)


class SmoothingConstraint(Constraint):
    """Its flagged pixels take their colours from a field, and not from `replace`."""

    @abstractmethod
    def field(self, mask: np.ndarray) -> SmoothField: ...
