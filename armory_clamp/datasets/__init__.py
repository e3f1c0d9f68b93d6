"""Sources of frames. Each is a sequence that reads or draws a frame when it is asked for."""

from armory_clamp.datasets.folder import FrameFolder
from armory_clamp.datasets.settings import FolderSettings
from armory_clamp.datasets.synthetic import SyntheticStreets

__all__ = ["FolderSettings", "FrameFolder", "SyntheticStreets"]
