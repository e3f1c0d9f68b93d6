"""A user's own Detector, checked before any long work."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from armory_clamp._support.devices import private_copy
from armory_clamp._support.errors import InputError
from armory_clamp._support.imports import blaming
from armory_clamp._support.seeds import seeded
from armory_clamp.classes import by_label
from armory_clamp.frame import Detections
from armory_clamp.models.detector import Candidates, Detector
from armory_clamp.models.families.heads import Names, head_classes
from armory_clamp.models.relabelled import RelabelledDetector

_TRIAL_SIZE = (224, 288)


def adapt_custom(detector: Detector, classes: Names | None = None) -> Detector:
    """A private copy of a user's Detector, which has answered rightly on one frame of noise.

    Its `classes` may be a list, whose positions are the labels and the columns of its logits.
    `classes` here renames them all.
    """
    kind = type(detector)
    with blaming(f"detector: {kind.__name__} cannot be copied"):
        own = private_copy(detector)
    names = _all_names(own, classes)
    if getattr(own, "classes", None) != names:
        try:
            own.classes = names
        except AttributeError:
            raise _fault(own, "a `classes` property must give names by label, as a dict") from None
    if kind.candidates is Detector.candidates:
        if kind.detect is Detector.detect:
            raise _fault(own, "define `candidates`")
        own.has_candidates = False
    if kind.training_loss is not Detector.training_loss and kind.has_training_loss is False:
        own.has_training_loss = vars(own).get("has_training_loss", True)
    with seeded(0):
        _try_on_noise(private_copy(own))
    named = by_label(names)
    if named == names:
        return own
    return RelabelledDetector(own, named, {label: label for label in named})


def _all_names(detector: Detector, classes: Names | None) -> dict[int, str]:
    """Names by label, placeholders such as "background" included."""
    own = getattr(detector, "classes", None)
    if own is None and not isinstance(classes, str):
        own, classes = classes, None
    if isinstance(own, str) or not isinstance(own, Sequence | Mapping) or not own:
        raise _fault(detector, "set `classes` to a list of names, or to names by label")
    names = dict(own if isinstance(own, Mapping) else enumerate(own))
    if not all(isinstance(label, int) and isinstance(name, str) for label, name in names.items()):
        raise _fault(detector, "`classes` must map whole numbers to names")
    if classes is None:
        return names
    new = head_classes(classes, max(names) + 1)
    return {label: new.get(label, "") for label in names}


def _try_on_noise(detector: Detector) -> None:
    x = torch.rand(1, 6 if detector.reads_depth else 3, *_TRIAL_SIZE).to(detector.device)
    if detector.has_candidates:
        with torch.enable_grad():
            _check_candidates(detector, detector.candidates(x.clone().requires_grad_()))
    with torch.no_grad():
        found = detector.detect(x)
    if not isinstance(found, Detections):
        raise _fault(detector, f"`detect` must return Detections, not a {type(found).__name__}")


def _check_candidates(detector: Detector, found: object) -> None:
    if not isinstance(found, Candidates):
        raise _fault(detector, f"`candidates` must return Candidates, not a {type(found).__name__}")
    if not (isinstance(found.boxes, Tensor) and isinstance(found.logits, Tensor)):
        raise _fault(detector, "its candidates' boxes and logits must be torch tensors")
    boxes, logits = tuple(found.boxes.shape), tuple(found.logits.shape)
    if len(boxes) != 2 or boxes[1] != 4:
        raise _fault(detector, f"its candidates' boxes must be Nx4, not {boxes}")
    if logits != (wanted := (boxes[0], len(detector.classes))):
        raise _fault(
            detector,
            f"its candidates' logits must be {wanted}, with a row for each box and a column for "
            f"each of `classes`, not {logits}",
        )
    if not found.logits.requires_grad:
        raise _fault(detector, "its logits have no gradient; remove any `no_grad` or `detach`")


def _fault(detector: Detector, cause: str) -> InputError:
    return InputError(f"detector: {type(detector).__name__}: {cause}")
