"""An audit from Python."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import cache_folder
from armory_clamp._support.imports import blaming
from armory_clamp._support.settings import parse
from armory_clamp.api.result import AuditResult
from armory_clamp.api.running import run_study
from armory_clamp.attacks.defaults import DEFAULT, DEFAULT_THREATS
from armory_clamp.datasets.selection import (
    as_selection,
    fitting_sources,
    load_data,
    open_for_fitting,
)
from armory_clamp.defenses.adapt import as_defended, load_defended
from armory_clamp.evaluation.parts import needs_fitting_frames
from armory_clamp.evaluation.plan import Plan, by_name
from armory_clamp.evaluation.precheck import check_detector
from armory_clamp.evaluation.records import RecordStore
from armory_clamp.evaluation.setup import Setup
from armory_clamp.evaluation.study import Study
from armory_clamp.frame import Frame
from armory_clamp.models import loading
from armory_clamp.models.detector import Detector
from armory_clamp.report.terminal import progress_display

Data = str | Path | Iterable[Frame]


def load_detector(source: Any = "compact", **settings: Any) -> Detector:
    """A `Detector` from a name, a file, a model, an ART estimator or a dotted path.

    settings: `weights` (a file), `classes` (names by label, or "coco"), `class_map`, `device_type`
        and the family's own. `docs/detectors.md` lists them.

    >>> load_detector("compact").classes
    {1: 'pedestrian', 2: 'vehicle', 3: 'traffic_light'}
    """
    loaded = load_defended(loading.load_detector, source, **settings)
    return loaded if loaded.defenses else loaded.detector


def audit(
    detector: Any,
    data: Data,
    defenses: Mapping[str, Any] | Sequence[Any] | None = None,
    attacks: Mapping[str, Any] | Sequence[Any] | None = None,
    threats: Sequence[Any] | None = None,
    *,
    steps: int | None = None,
    fit_on: Data | Sequence[str | Path] | None = None,
    precheck: bool = True,
    progress: bool = True,
    **settings: Any,
) -> AuditResult:
    """Attack `detector` on `data`, bare and behind each defense, and find each worst case.

    detector: a `Detector`, or anything that `load_detector` takes.
    data: what `load_data` gives, a path for it, or a list of `Frame`s.
    defenses: by name, each a `Defense`, ART preprocessor, `nn.Module`, function, profile, preset
        or entry of a study. The default is our own, fitted on frames that are not scored.
    attacks, threats: as in a study's config, or objects. The default is the default audit's.
    steps: for the attacks that set no number of their own.
    fit_on: clean frames to fit our defenses on. By default the data's train split or, if it has
        none, every fourth scene.
    precheck: first score a few clean frames, and stop if the detector finds nothing.
    settings: a study's others, such as `coco_ap`, `false_alarm_rate`, `records` and `resume`.

    Records are kept, so an audit that was stopped goes on where it was.

    >>> result = audit("compact", "my/recording", {"mine": Mine()}, steps=50)  # doctest: +SKIP
    >>> result.worst_case("mine").map  # doctest: +SKIP
    """
    with blaming("defenses"):
        named = {"default": "default"} if defenses is None else by_name(defenses)
    given = {"title": "Audit", "defenses": named, "max_iter": steps} | settings
    given |= {"attacks": [DEFAULT] if attacks is None else attacks}
    plan = parse(
        Plan, given | {"threats": DEFAULT_THREATS if threats is None else threats}, "audit"
    )
    if plan.fit_split:
        raise InputError("audit: give the frames of `fit_split` as `fit_on`")
    frames = load_data(data) if isinstance(data, str | Path) else as_selection(data)
    loaded = as_defended(load_detector(detector))
    training = fitting_sources(fit_on)
    if not training and needs_fitting_frames(plan):
        frames, held_out = frames.for_fitting()
        training = [held_out]
    if precheck:
        check_detector(loaded, frames)
    name = str(detector) if isinstance(detector, str | Path) else _family(loaded.detector)
    setup = Setup(plan, loaded, name, frames, training, open_for_fitting)
    with ExitStack() as stack:
        records = plan.records or cache_folder() / "records"
        if not plan.resume:
            records = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        study = Study(setup, RecordStore(records.expanduser()))
        try:
            return run_study(study, stack.enter_context(progress_display(shown=progress)))
        except KeyboardInterrupt as stop:
            if plan.resume:
                stop.add_note(f"Make the same call to resume; finished records are in {records}.")
            raise


def _family(detector: Detector) -> str:
    while inner := getattr(detector, "inner", None):
        detector = inner
    return type(detector).__name__
