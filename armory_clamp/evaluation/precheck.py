"""A look at a few clean frames, before a long run that could tell nothing."""

from itertools import islice

from armory_clamp._support.errors import InputError
from armory_clamp._support.sampling import spread
from armory_clamp.datasets.base import Frames
from armory_clamp.defenses.defended import Defended
from armory_clamp.defenses.view import View
from armory_clamp.evaluation.diagnostics import BLIND
from armory_clamp.evaluation.setup import matched
from armory_clamp.metrics import CONFIDENT, score_frame, summarise

_SEARCHED, _SCORED = 64, 8  # frames


def check_detector(detector: Defended, frames: Frames) -> None:
    """Raise an `InputError` that names the likely causes, unless it finds labelled objects."""
    detector, frames, _ = matched(detector, frames)
    # A sample first, so that a recording that starts empty is not read frame by frame.
    order = dict.fromkeys([*spread(len(frames), _SCORED), *spread(len(frames), _SEARCHED)])
    order |= dict.fromkeys(range(len(frames)))
    labelled = (frame for frame in map(frames.__getitem__, order) if len(frame.objects.labels))
    scores, confident = [], 0
    for frame in islice(labelled, _SCORED):
        found = detector.report(View.of_frame(frame, detector.device), 0)
        scores.append(score_frame(frame.objects, found, frame.crowds))
        confident += int((found.scores > CONFIDENT).sum())
        if (summarise(scores, frames.classes).map or 0) >= BLIND:
            return
    if not scores:
        raise InputError(
            f"{frames.name}: nothing is labelled as {', '.join(frames.classes.values()):.80}, "
            "the classes that the detector knows; pair classes with `--class-map NAME=CLASS`"
        )
    causes = (
        f"its {confident} confident boxes miss them, so check the order of `--classes`, and the "
        "labels with `armory-clamp init --preview`"
        if confident
        else "it reports nothing there, so check `--detector` and `--weights` (the bundled one "
        "knows only CARLA), and that it takes RGB in 0-1"
    )
    raise InputError(
        f"{frames.name}: the detector finds next to none of the objects in {len(scores)} clean "
        f"frames: {causes}. To go on anyway, pass `--no-precheck`, or `precheck=False`"
    )
