"""The results of one evaluation: one defense against one attack."""

from typing import Literal, Self

from pydantic import Field

from armory_clamp import __version__
from armory_clamp._support.settings import Settings
from armory_clamp.classes import CARLA
from armory_clamp.evaluation.pixels import PixelsChanged
from armory_clamp.evaluation.study_results import CLEAN, NONE, Source, StudyResults
from armory_clamp.metrics import Metrics

_SHARED = {"complete", "shortened_by", "frames", "frames_requested", "classes", "data"}


class Results(Settings):
    """A stored format; `docs/configs.md` describes it. Pixel counts are means per frame."""

    version: Literal[1, 2] = 2
    package_version: str = __version__
    complete: bool
    shortened_by: list[str]
    frames: int
    frames_requested: int
    defended: bool
    classes: list[str] = Field(default=list(CARLA.values()))
    data: Source | None = None
    loss_names: list[str] = Field(default=[])
    metrics: dict[str, Metrics]
    patch_pixels: float
    pixels_changed: dict[str, dict[str, PixelsChanged]]

    @classmethod
    def of(cls, study: StudyResults) -> Self:
        """From a study of at most one defense and one attack."""
        defense = study.defenses[-1].name
        rows = {}
        for cell in study.cells:
            prefix = "undefended_" if cell.defense != defense else ""
            rows[prefix + ("benign" if cell.attack == CLEAN else "adversarial")] = cell
        courses = [cell.course for cell in study.cells if cell.course]
        return cls(
            **study.model_dump(include=_SHARED),
            defended=defense != NONE,
            loss_names=sorted({name for course in courses for name in course.loss_names}),
            metrics={row: cell.metrics for row, cell in rows.items()},
            patch_pixels=study.cells[-1].patch_pixels if study.cells else 0,
            pixels_changed={row: c.pixels_changed for row, c in rows.items() if c.pixels_changed},
        )
