"""torchvision's detectors, whichever family a model belongs to."""

from collections.abc import Sequence

from torch import nn
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

from armory_clamp.models.detector import Detector
from armory_clamp.models.families import one_stage
from armory_clamp.models.families.heads import Names, head_classes
from armory_clamp.models.families.rcnn import RCNN

MODELS = (GeneralizedRCNN, *one_stage.MODELS)


def adapt_torchvision(
    model: nn.Module,
    classes: Names | None = None,
    attack_losses: Sequence[str] | None = None,
    depth: bool | None = None,
) -> Detector:
    """A Detector with a private copy of any of torchvision's detection models.

    classes: names by label, background first. By default, `model.classes` if it has them.
    attack_losses: the terms of the training loss; all of them by default.
    depth: whether it takes six channels. By default, whether its transform does.
    """
    names = getattr(model, "classes", None) if classes is None else classes
    if isinstance(model, one_stage.MODELS):
        return one_stage.OneStage(model, names, attack_losses, depth)
    rcnn: GeneralizedRCNN = model
    size = rcnn.roi_heads.box_predictor.cls_score.out_features
    detector = RCNN(model, head_classes(names, size, background=True), attack_losses, depth)
    detector.has_names, detector.trained_on = names is not None, getattr(model, "trained_on", "")
    return detector
