"""A whole defense, box step included, as one model function for a stock Armory scenario."""

from typing import Any

from art.estimators.object_detection import PyTorchObjectDetector
from pydantic import Field

from armory_clamp._support.settings import Settings, parse
from armory_clamp.classes import CARLA
from armory_clamp.datasets.base import Relabelled, Source
from armory_clamp.datasets.selection import open_for_fitting
from armory_clamp.defenses.adapt import defend
from armory_clamp.defenses.defended import Defended
from armory_clamp.evaluation.config import PLUGIN
from armory_clamp.evaluation.loading import Host, load_model
from armory_clamp.evaluation.parts import build_defense
from armory_clamp.evaluation.plan import Plan
from armory_clamp.models.relabelled import RelabelledDetector

Kwargs = dict[str, Any]


class _DefendedSettings(Settings):
    defense: str | Kwargs
    model: Kwargs = Field(default={})


def defended_detector(
    model_kwargs: Kwargs, wrapper_kwargs: Kwargs, weights_path: str | None = None
) -> PyTorchObjectDetector:
    """An estimator of CARLA's classes, with its defense inside.

    defense: a profile's path, a dotted path, or an entry as under a study's `defenses`.
    model: the `name`, `model_kwargs` and perhaps `module` of another model function. The default
        is the bundled detector.
    """
    chosen = parse(_DefendedSettings, model_kwargs | wrapper_kwargs, "defended_detector")
    entry = parse(Plan, {"defenses": {"defense": chosen.defense}}, "model").defenses["defense"]
    assert entry
    usual = {"module": PLUGIN, "name": "compact_detector", "weights_file": weights_path}
    loaded = load_model(usual | chosen.model, Host())
    detector = Defended(RelabelledDetector.by_name(loaded.detector, CARLA), loaded.defenses)

    def fitting_frames(paths: list[Any] | None) -> list[Source]:
        return [Relabelled(open_for_fitting(path), CARLA) for path in paths or ()]

    return defend(detector, build_defense("defense", entry, fitting_frames, detector))
