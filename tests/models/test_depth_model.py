from dataclasses import replace
from itertools import cycle

import cv2
import numpy as np
import pytest
import torch

from armory_clamp import load_detector
from armory_clamp._support.errors import InputError
from armory_clamp.classes import CARLA
from armory_clamp.datasets.rendered import sensors
from armory_clamp.datasets.rendered.camera import Camera, DepthBuffer
from armory_clamp.datasets.rendered.crops import RecordedCrops, RenderedCrops
from armory_clamp.datasets.rendered.meshes import block
from armory_clamp.datasets.rendered.stock import Stock
from armory_clamp.datasets.rendered.vehicles import glazed
from armory_clamp.datasets.synthetic import StreetSettings, SyntheticStreets
from armory_clamp.defenses import View
from armory_clamp.depth import Depth
from armory_clamp.frame import Objects
from armory_clamp.ground import find_ground, view_of
from armory_clamp.holes import filled_levels
from armory_clamp.metrics import score_frame, summarise
from armory_clamp.models.depth import hardening, training
from armory_clamp.models.depth.detector import DepthDetector, read_network
from armory_clamp.models.depth.features import features
from armory_clamp.models.depth.loss import training_loss
from armory_clamp.models.depth.network import cells
from armory_clamp.models.weights import BUNDLED, BUNDLED_DEPTH
from tests.helpers import pack, write_coco


@pytest.fixture(scope="module")
def model():
    return DepthDetector.load()


@pytest.fixture(scope="module")
def frames():
    return list(SyntheticStreets(StreetSettings(size=4)))


@pytest.fixture(scope="module")
def crops(frames):
    return RenderedCrops(Stock.make(np.random.default_rng(0), count=6), RecordedCrops(frames))


def map_of(model, frames, spoil=lambda depth: depth, scale=1):
    scores = []
    for frame in frames:
        objects = Objects(frame.objects.boxes * scale, frame.objects.labels)
        scores.append(score_frame(objects, model.detect_in(spoil(frame.depth))))
    return summarise(scores).map


def test_it_is_small_and_finds_the_demos_objects_without_rgb(frames):
    assert BUNDLED_DEPTH.stat().st_size < 5e6
    detector = load_detector("depth", device_type="cpu")
    x = View.of_frame(frames[0]).x
    found, blind = detector.detect(x), detector.detect(torch.cat([x[:, :3] * 0, x[:, 3:]], dim=1))
    assert np.array_equal(found.scores, blind.scores)
    assert map_of(detector, frames) > 0.85
    with pytest.raises(InputError, match="needs frames with depth"):
        detector.detect(x[:, :3])


def holed(depth):
    metres = depth.metres()
    return Depth.of(
        np.where(np.random.default_rng(0).random(metres.shape) < 0.2, np.nan, metres), "metres"
    )


def doubled(depth):
    return Depth(cv2.resize(depth.values, None, None, 3, 3, cv2.INTER_NEAREST), "log")


@pytest.mark.parametrize(
    ("spoil", "scale"),
    [
        (lambda depth: Depth(pack(depth.metres()), "packed"), 1),
        (lambda depth: Depth(depth.metres(), "metres"), 1),
        (lambda depth: depth.with_noise(0.02, np.random.default_rng(0)), 1),
        (holed, 1),
        (doubled, 3),
    ],
)
def test_other_forms_of_the_same_depth_give_the_same_objects(model, frames, spoil, scale):
    assert map_of(model, frames[:2], spoil, scale) > map_of(model, frames[:2]) - 0.1


@pytest.mark.parametrize("shape", [(1, 1), (7, 301), (150, 201)])
@pytest.mark.parametrize("metres", [0, 20, np.inf, np.nan])
def test_blank_depth_holds_no_object(model, shape, metres):
    assert not (model.detect_in(Depth.of(np.full(shape, metres), "metres")).scores > 0.5).any()


def test_its_gradient_predicts_a_small_change_in_depth(model, frames):
    levels = torch.tensor(frames[0].depth.log_levels()[None, 250:420, 200:500]).double()
    levels += torch.rand(levels.shape, generator=torch.Generator().manual_seed(0))  # no ties
    network = read_network(BUNDLED_DEPTH)[0].eval().double()
    ground = find_ground(levels[0].numpy())

    def total(levels):
        return network(features(levels, [ground]))[1].logsumexp(dim=(0, 1, 2))

    (gradient,) = torch.autograd.grad(total(levels.requires_grad_()), levels)
    step = 1e-3 * gradient / gradient.norm()
    assert (total(levels + step) - total(levels - step)).item() == pytest.approx(
        2e-3 * gradient.norm().item(), rel=0.05
    )


def test_the_other_models_weights_are_refused():
    with pytest.raises(InputError, match="armory-clamp depth model"):
        DepthDetector.load(BUNDLED)


@pytest.mark.parametrize(
    ("pitch", "height", "view"),
    [(0, 1.6, "street"), (0.1, 2.4, "street"), (1, 30, "overhead"), (np.pi / 2, 40, "overhead")],
)
def test_the_ground_is_found_beside_a_large_wall(pitch, height, view):
    camera = Camera(700, (400, 300), height, pitch, 0.02)
    buffer = DepthBuffer(camera, (600, 800))
    buffer.draw(block((-9, 5, 0), (10, 10, 200)))
    buffer.draw(block((0, 10, 40), (200, 20, 2)))
    levels = sensors.log_grey(1 / buffer.inverse).values
    probes = np.array([[500, 700], [500, 580]])
    assert find_ground(levels).inverse_metres(*probes) == pytest.approx(
        camera.ground().inverse_metres(*probes), rel=0.02
    )
    assert view_of(levels) == view


def test_a_box_is_drawn_where_a_pinhole_camera_sees_it():
    buffer = DepthBuffer(Camera(100, (50.5, 40.5), 1), (80, 100))
    buffer.draw(block((0, 1, 0), (2, 2, 2)).as_object(), (1, 0, 11), label=2)
    objects, pixels = buffer.objects()
    assert (objects.boxes.tolist(), objects.labels, pixels) == ([[51, 31, 71, 51]], [2], [400])
    assert 1 / buffer.inverse[35, 60] == pytest.approx(10)
    assert 1 / buffer.inverse[60, 5] == pytest.approx(100 / 19.5)


def test_depth_passes_through_a_window_only_if_asked():
    van = glazed(block((0, 0.9, 0), (2, 1.8, 4)), np.random.default_rng(0)).as_object()
    shown = []
    for see_through in (False, True):
        buffer = DepthBuffer(Camera(400, (100, 50), 1.5), (160, 200))
        buffer.draw(van, (0, 0, 10), label=2, see_through=see_through)
        shown.append(buffer.objects()[1][0])
    assert 0.6 * shown[0] < shown[1] < 0.95 * shown[0]


def test_lidar_is_filled_alike_as_metres_and_as_log_grey_but_the_sky_is_not(frames):
    depth = frames[0].depth
    sparse = sensors.lidar(depth.metres(), 300, np.random.default_rng(0))
    filled = filled_levels(sparse)
    assert (sparse.values > 0).mean() < 0.1
    assert np.median(abs(filled - depth.values)[350:]) < 1
    assert abs(filled_levels(Depth(sparse.log_grey(), "log")) - filled).max() <= 0.51
    assert np.array_equal(filled_levels(depth), depth.values)
    no_sky = Depth(np.where(depth.values == 255, 0, depth.metres()), "metres")
    assert (abs(filled_levels(no_sky) - depth.values) > 1).mean() < 0.003


def test_rendered_crops_are_seeded_fresh_and_labelled_as_the_model_sees_them(crops, model):
    first, again = (
        [crops((256, 320), rng) for _ in range(30)] for rng in map(np.random.default_rng, (1, 1))
    )
    assert all(np.array_equal(a.levels, b.levels) for a, b in zip(first, again, strict=True))
    assert len({crop.levels.tobytes() for crop in first}) == 30
    scores = [
        score_frame(
            c.objects,
            model.detect_in(Depth(c.levels.clip(0, 255).round().astype(np.uint8), "log", 800)),
            c.ignored,
        )
        for c in first
    ]
    assert min(summarise(scores).ap_per_class[name] for name in CARLA.values()) > 0.3


def loss_on(network, batch):
    x = features(
        torch.tensor(np.stack([c.levels for c in batch])).float(), [c.ground for c in batch]
    )
    with torch.no_grad():
        return training_loss(*network.eval()(x), cells(x), batch).item()


def test_the_adversary_raises_the_loss_and_keeps_to_its_square(crops):
    network = read_network(BUNDLED_DEPTH)[0]
    adversary = hardening.Adversary(network, crops, np.random.default_rng(0))
    attacks = adversary._pool[:8]
    before = loss_on(network, [replace(each.crop, levels=each.levels()) for each in attacks])
    for _ in range(6):
        adversary._step(attacks)
    assert loss_on(network, [replace(each.crop, levels=each.levels()) for each in attacks]) > before
    for each in attacks:
        assert 0 <= (abs(each.levels() - each.crop.levels) > 1e-3).mean() < 0.55


def test_training_learns_a_few_crops(crops, monkeypatch):
    rng = np.random.default_rng(3)
    few, losses = cycle([crops((128, 160), rng) for _ in range(4)]), []
    monkeypatch.setattr(training, "_BATCHES", [(4, (128, 160))])
    settings = {"steps": 40, "learning_rate": 3e-3, "on_step": losses.append}
    training.train([lambda shape, rng: next(few)], [1], CARLA, **settings)
    assert losses[-1] < 0.7 * losses[0]


def test_train_fits_it_to_other_classes_and_calibrate_takes_it(run, tmp_path, frames):
    write_coco(tmp_path / "data", frames)
    mapped = "--class-map traffic_light=none --class-map vehicle=car --class-map pedestrian=gnome"
    assert not run(
        f"train data --depth --steps 2 --harden 0 --learning-rate 1e-5 -o own.safetensors {mapped}"
    )
    own = load_detector("depth", weights=tmp_path / "own.safetensors", device_type="cpu")
    assert own.classes == {1: "gnome", 2: "car"}
    found = own.detect_in(frames[0].depth)
    assert set(found.names[found.scores > 0.5]) == {"car"}  # it has taken over `vehicle`
    assert not run(f"calibrate data -o p.json --depth-model own.safetensors {mapped}")
    assert "own.safetensors" in (tmp_path / "p.json").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "give labelled DATA"),
        ("train data --meshes data", "--meshes: applies only with --depth"),
        ("train --depth --degrade 0.5", "--degrade: applies only without --depth"),
        ("train --depth --backdrops data", "expected PNG files in depth/"),
        ("train --depth --meshes data", "expected PLY files"),
        ("train data --depth --synthetic 0", "has no depth to train on"),
    ],
)
def test_train_refuses(run, tmp_path, streets, line, message):
    write_coco(tmp_path / "data", streets[:1], depth=False)
    assert message in run(f"{line} -o out.safetensors")
    assert not (tmp_path / "out.safetensors").exists()


def test_train_renders_the_real_meshes_into_the_real_backdrops(run, tmp_path, real_data):
    given = f"--meshes {real_data}/meshes --backdrops {real_data}/carla-rgbd/calibration-masks"
    assert not run(f"train --depth --steps 2 --harden 0.5 {given} -o new.safetensors")
    assert DepthDetector.load(tmp_path / "new.safetensors").classes == CARLA
