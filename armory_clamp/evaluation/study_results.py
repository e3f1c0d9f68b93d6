"""A study's results. A stored format; `docs/formats.md` describes it."""

from typing import Literal

from pydantic import Field

from armory_clamp import __version__
from armory_clamp.evaluation.metrics import Metrics
from armory_clamp.evaluation.pixels import PixelsChanged
from armory_clamp.evaluation.plan import PaperRow
from armory_clamp.settings import Settings


class Cell(Settings):
    """One defense under one attack. Pixel counts are means per frame."""

    defense: str
    attack: str
    frames: int
    metrics: Metrics
    patch_pixels: float
    pixels_changed: dict[str, PixelsChanged]


class DefenseSummary(Settings):
    name: str
    sha256: str
    milliseconds: float | None = None
    valid_bins: int | None = None
    training_pixels: float | None = None


class Source(Settings):
    name: str
    sha256: str


class StudyResults(Settings):
    format: Literal["armory-clamp study"] = "armory-clamp study"
    version: Literal[1] = 1
    package_version: str = __version__
    title: str
    complete: bool
    shortened_by: list[str]
    frames: int
    frames_requested: int
    records_computed: int
    records_reused: int
    environment: dict[str, str]
    data: Source
    detector: Source
    attacks: list[Source]
    defenses: list[DefenseSummary]
    cells: list[Cell]
    paper: list[PaperRow] = Field(default=[])

    def cell(self, defense: str, attack: str) -> Cell | None:
        return next((c for c in self.cells if (c.defense, c.attack) == (defense, attack)), None)
