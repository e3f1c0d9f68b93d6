"""A study's results. A stored format; `docs/formats.md` describes it."""

from typing import Literal

from pydantic import Field

from armory_clamp import __version__
from armory_clamp._support.settings import Settings
from armory_clamp.classes import CARLA
from armory_clamp.evaluation.convergence import Convergence
from armory_clamp.evaluation.pixels import PixelsChanged
from armory_clamp.evaluation.verdict import Interval, Verdict
from armory_clamp.metrics import Metrics

NONE = "none"  # the defense
CLEAN = "clean"  # the attack

Figure = Literal[
    "map",
    "disappearance_rate",
    "hallucinations_per_image",
    "misclassification_rate",
    "true_positive_rate",
    "training_pixels",
    "pixels",
    "map_drop",
    "valid_bins",
]


class PaperRow(Settings):
    """Published figures, to show beside a cell's."""

    defense: str
    attack: str
    figures: dict[Figure, float]


class Cell(Settings):
    """One defense under one attack. Pixel counts are means per frame.

    success_rate: of the objects found without the patch, the share that are lost with it.
    """

    defense: str
    attack: str
    frames: int
    metrics: Metrics
    interval: Interval | None = None
    damage: float
    patch_pixels: float
    pixels_changed: dict[str, PixelsChanged]
    certified: float | None = None
    alarm_rate: float | None = None
    success_rate: float | None = None
    course: Convergence | None = None


class DefenseSummary(Settings):
    """`milliseconds` is its median time per frame, less one call of the detector."""

    name: str
    sha256: str
    milliseconds: float | None = None
    valid_bins: int | None = None
    training_pixels: float | None = None
    reads_depth: bool | None = None
    alarm_threshold: float | None = None
    false_alarm_rate: float | None = None


class Source(Settings):
    """Something that went into a study, and a hash of its content."""

    name: str
    sha256: str


class AttackSummary(Source):
    """`access` says whose gradients it used: the defended model's, the bare one's, or neither.

    aims: how many objectives and box sizes it races.
    within: the study's threat model that holds this one as a part, if there is one.
    picks_place, anywhere: whether the attacker picks the place, and from every kind.
    """

    access: Literal["white", "transfer", "black"]
    steps: int | None
    threat: str
    threat_of_any_size: str
    aims: int = 1
    within: str | None = None
    picks_place: bool = False
    anywhere: bool = False
    moves_depth: bool = False
    patch_pixels: float = 0


class Finding(Settings):
    """A reason to doubt a defense's figures: what was seen, and what to do about it."""

    defense: str
    kind: str
    sign: str
    advice: str


class Picture(Settings):
    """`file` is relative to the results."""

    caption: str
    file: str


class Example(Settings):
    """One of the worst frames. `damage` is what the attack added."""

    defense: str
    attack: str
    frame: str
    damage: float
    pictures: list[Picture]


class StudyResults(Settings):
    """All that a report or the gate needs. Version 1 had no `classes` but CARLA's."""

    format: Literal["armory-clamp study"] = "armory-clamp study"
    version: Literal[1, 2] = 2
    package_version: str = __version__
    title: str
    complete: bool
    shortened_by: list[str]
    frames: int
    frames_requested: int
    scenes: int
    classes: list[str] = Field(default=list(CARLA.values()))
    records_computed: int
    records_reused: int
    environment: dict[str, str]
    data: Source
    detector: Source
    attacks: list[AttackSummary]
    defenses: list[DefenseSummary]
    cells: list[Cell]
    verdicts: list[Verdict] = Field(default=[])
    findings: list[Finding] = Field(default=[])
    warnings: list[str] = Field(default=[])
    examples: list[Example] = Field(default=[])
    paper: list[PaperRow] = Field(default=[])

    def cell(self, defense: str, attack: str) -> Cell | None:
        """The figures of one defense under one attack, if that was run."""
        return next((c for c in self.cells if (c.defense, c.attack) == (defense, attack)), None)
