import numpy as np
import pytest
import torch
from art.estimators.object_detection import PyTorchFasterRCNN
from safetensors.torch import save_file
from torchvision import models

from armory_clamp._support.errors import InputError
from armory_clamp.attacks import RobustDPatch
from armory_clamp.defenses import defend
from armory_clamp.metrics import score_frame
from armory_clamp.models.adapted import Adaptation, AdaptedDetector
from armory_clamp.models.bundled import bundled_detector
from armory_clamp.models.torchvision_zoo import torchvision_detector

CLASSES = ["background", "Cars", "dog", "rider"]
SMALL = {"min_size": 96, "max_size": 128}


def attack(estimator, frame, **settings):
    x, sites = frame.as_input()[None], [frame.site.to_metadata()]
    return RobustDPatch(estimator, **settings).generate(x, [vars(frame.objects)], sites)


@pytest.mark.parametrize(
    ("name", "settings", "suffix"),
    [
        ("fasterrcnn_mobilenet_v3_large_320_fpn", SMALL, ".pt"),
        ("maskrcnn_resnet50_fpn", SMALL, ".safetensors"),
        ("retinanet_resnet50_fpn", SMALL, ".pt"),
        ("fcos_resnet50_fpn", SMALL, ".pt"),
        ("ssdlite320_mobilenet_v3_large", {}, ".pt"),
    ],
)
def test_torchvision_detectors_are_attacked_through_a_defense_that_sees_depth(
    name, settings, suffix, small_street, profile, tmp_path
):
    torch.manual_seed(0)
    model, path = models.get_model(name, weights_backbone=None, num_classes=4), tmp_path / "w"
    if "mobilenet" in name:  # untrained, its batch norms let no signal through
        for _ in range(30):
            model.backbone(torch.rand(2, 3, 64, 64))
    state, path = model.state_dict(), path.with_suffix(suffix)
    torch.save({"model": state}, path) if suffix == ".pt" else save_file(state, path)
    detector = torchvision_detector(
        path,
        architecture=name,
        classes=CLASSES,
        class_map={"rider": "pedestrian"},
        builder_kwargs=settings,
    )
    assert detector.our_label == {3: 1, 1: 2}
    assert all(map(torch.equal, detector.model.state_dict().values(), state.values()))
    defended = defend(detector, profile)
    attacked = attack(defended, small_street, max_iter=1)
    assert (attacked != attack(defended, small_street, max_iter=0)).any()
    assert set(defended.predict(attacked)[0]["labels"]) <= {1, 2}


def test_an_adapted_detector_gives_the_same_as_ours_under_other_labels(detector, small_street):
    other = bundled_detector().model
    predictor, order = other.roi_heads.box_predictor, [0, 3, 1, 2]
    for layer in (predictor.cls_score, predictor.bbox_pred):
        for tensor in (layer.weight, layer.bias):
            tensor.data = tensor.data.unflatten(0, (4, -1))[order].flatten(0, 1)
    inner = PyTorchFasterRCNN(other, clip_values=(0, 255), channels_first=True, device_type="cpu")
    adapted = AdaptedDetector(inner, Adaptation(classes=["-", "Traffic Light", "person", "car"]))
    x = small_street.as_input()[None]
    (ours,), (theirs,) = detector.predict(x), adapted.predict(x)
    assert np.array_equal(ours["labels"], theirs["labels"])
    np.testing.assert_allclose(ours["boxes"], theirs["boxes"], atol=1e-2)
    patches = [attack(each, small_street, max_iter=1) for each in (detector, adapted)]
    assert (patches[0] == patches[1])[0, small_street.site.footprint()].mean() > 0.99
    gradients = []
    for each in (detector, adapted):
        torch.manual_seed(0)
        gradients.append(each.loss_gradient(x, [vars(small_street.objects)]))
    assert np.linalg.norm(gradients[0] - gradients[1]) < 0.05 * np.linalg.norm(gradients[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"architecture": "retinanet_resnet50"}, "did you mean 'retinanet_resnet50_fpn'"),
        ({}, "does not fit this detector .*Missing key"),
    ],
)
def test_mistakes_are_named(settings, message, tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "w.pt")
    usual = {"architecture": "ssdlite320_mobilenet_v3_large", "classes": "coco"}
    with pytest.raises(InputError, match=message):
        torchvision_detector(tmp_path / "w.pt", **usual | settings)


def test_detr_finds_what_its_own_pipeline_finds_and_can_be_attacked(small_street, profile):
    pytest.importorskip("transformers")
    from armory_clamp.models.huggingface import huggingface_detector

    detector = huggingface_detector(device_type="cpu")
    network, processor = detector.model.network, detector.model.processor
    processor.size = {"shortest_edge": 360, "longest_edge": 600}
    with torch.no_grad():
        outputs = network(**processor(small_street.rgb, return_tensors="pt"))
    (theirs,) = processor.post_process_object_detection(outputs, 0.9, [(300, 400)])
    wanted = [detector.our_label.get(int(label)) for label in theirs["labels"]]
    expected = type(small_street.objects).of(
        theirs["boxes"][[label is not None for label in wanted]], list(filter(None, wanted))
    )
    assert len(expected.labels) >= 2
    assert score_frame(expected, detector.predict(small_street.as_input()[None])[0]).found.all()
    assert detector.own_label == {1: 1, 2: 3, 3: 10}  # person, car, traffic light

    detector.model.resize = False
    defended = defend(detector, profile)
    once = attack(defended, small_street, max_iter=1)
    assert (once != attack(defended, small_street, max_iter=0)).any()
    assert np.array_equal(once, attack(defended, small_street, max_iter=1))
