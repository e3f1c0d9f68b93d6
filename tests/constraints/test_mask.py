from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from armory_clamp import load_data
from armory_clamp._support.errors import InputError
from armory_clamp._support.files import decoded, encoded, read_rgb
from armory_clamp.constraints import PatchMask
from armory_clamp.constraints.calibration.calibrate import calibrate
from armory_clamp.constraints.calibration.suitability import profile_warnings
from armory_clamp.constraints.mask import BUNDLED_MASK
from armory_clamp.constraints.pipeline import clamp
from armory_clamp.constraints.profile import Profile
from armory_clamp.datasets.pasting import PastedCrops
from armory_clamp.datasets.selection import fitting_sources
from armory_clamp.defenses import DistributionClamp, View
from armory_clamp.models.mask.inference import picture_logits
from armory_clamp.models.mask.network import MaskNetwork, UNet
from armory_clamp.models.mask.training import SegmenterTraining, set_threshold
from armory_clamp.models.weights import BUNDLED_DEPTH, BUNDLED_SAC, restored
from armory_clamp.models.windowed.window import Box
from armory_clamp.site import opacity
from tests.helpers import with_noise, write_coco

UPRIGHT = np.float32([[150, 120], [240, 120], [240, 210], [150, 210]])
WAYS = {
    "upright": {},
    "turned": {"corners": np.float32([[195, 105], [255, 165], [195, 225], [135, 165]])},
    "warped": {"corners": np.float32([[150, 105], [235, 135], [235, 200], [155, 225]])},
    "soft disc": {"outline": "disc", "feather": 0.25},
    "star": {"outline": "star"},
    "relit": {"light": 0.6},
    "blurred": {"blur": 1.0},
    "recompressed": {"quality": 50},
}


def pasted(rgb, picture, corners=UPRIGHT, outline="square", feather=0, light=1, blur=0, quality=0):
    """The frame, and where the picture shows in full."""
    picture = cv2.resize(picture, (90, 90), interpolation=cv2.INTER_AREA) * np.float32(light)
    matrix, size = cv2.getPerspectiveTransform(UPRIGHT - UPRIGHT[0], corners), rgb.shape[1::-1]
    alpha = cv2.warpPerspective(opacity((90, 90), outline, feather), matrix, size)[..., None]
    rgb = (rgb * (1 - alpha) + cv2.warpPerspective(picture, matrix, size) * alpha).astype(np.uint8)
    rgb = cv2.GaussianBlur(rgb, (0, 0), blur) if blur else rgb
    return decoded(encoded(rgb, ".jpg", quality)) if quality else rgb, alpha[..., 0] > 0.99


@pytest.fixture(scope="module")
def photos(real_data):
    """None of them was trained on."""
    frames = load_data(real_data / "coco128")
    return [cv2.resize(frames[index].rgb, (400, 320)) for index in range(0, 120, 10)]


@pytest.mark.parametrize("way", WAYS)
def test_it_finds_published_patches_however_they_are_pasted(real_data, photos, way):
    files = sorted((real_data / "patches").glob("[ta][hd]*")) * 2
    frames = [
        pasted(rgb, read_rgb(file), **WAYS[way]) for rgb, file in zip(photos, files, strict=True)
    ]
    covered = np.mean([PatchMask().flag(rgb, None)[shown].mean() for rgb, shown in frames])
    print(f"{way}: {covered:.0%}")
    assert covered > 0.6


def test_it_leaves_pasted_photos_and_clean_ones(photos):
    frames = [pasted(rgb, poster) for rgb, poster in zip(photos, photos[::-1], strict=True)]
    covered = np.mean([PatchMask().flag(rgb, None)[shown].mean() for rgb, shown in frames])
    print(f"photos: {covered:.0%}")
    assert covered < 0.35
    assert np.mean([PatchMask().flag(rgb, None).mean() for rgb in photos]) < 0.02


def test_noise_is_painted_over_from_its_surroundings_and_nothing_else(street):
    assert BUNDLED_MASK.stat().st_size < 1e6
    noisy = with_noise(street.rgb, 480, 300, 90)
    defended, (replaced,) = clamp([PatchMask()], noisy, None)
    assert replaced.mask[483:567, 303:387].all()
    assert replaced.mask.sum() < 1.5 * 90**2
    assert abs(defended.astype(int) - street.rgb)[480:570, 300:390].mean() < 20


@pytest.mark.parametrize("shape", [(1, 1), (3, 301), (203, 150), (1500, 2001)])
def test_any_size_of_frame_has_a_mask_in_its_place(shape):
    side = min(shape) // 4
    rgb = np.full((*shape, 3), 90, np.uint8)
    mask = PatchMask().flag(with_noise(rgb, side, 2 * side, side) if side else rgb, None)
    assert mask.shape == shape
    assert mask[side : 2 * side, 2 * side : 3 * side].sum() >= 0.9 * side**2 >= 0.6 * mask.sum()


def test_a_region_spreads_only_from_a_sure_cell():
    logits = np.full((10, 20), -5, np.float32)
    logits[2:8, 2:8] = logits[2:8, 12:18] = -0.5
    logits[4, 4] = 0.1
    mask = PatchMask().regions(logits, (40, 80))
    assert mask[10:30, 10:30].all()
    assert not mask[:, 40:].any()


@pytest.mark.parametrize("scale", [1, 2])
def test_its_suspicion_agrees_with_its_mask_and_has_a_gradient(street, scale):
    rgb = with_noise(cv2.resize(street.rgb, None, None, scale, scale), 400, 300, 90)
    view, box = View.of_frame(replace(street, rgb=rgb, depth=None)), Box(380, 280, 510, 410)
    logits = DistributionClamp(constraints=["mask"]).suspicion(View(view.rgb.requires_grad_()), box)
    assert ((logits > -1).numpy() == box.crop(PatchMask().flag(rgb, None))).mean() > 0.93
    assert box.crop(torch.autograd.grad(logits.sum(), view.rgb)[0]).abs().min() > 0


def test_calibration_raises_the_threshold_where_clean_frames_look_like_patches(streets):
    plain = [replace(frame, depth=None) for frame in streets[:2]]
    gravel = [replace(frame, rgb=with_noise(frame.rgb, 20, 20, 80, grey=True)) for frame in plain]
    usual, lenient = (calibrate(fitting_sources(each)).constraints[0] for each in (plain, gravel))
    assert 0 <= usual.threshold < lenient.threshold
    assert usual.flag(gravel[0].rgb, None).mean() > 0.05
    assert lenient.flag(gravel[0].rgb, None).mean() <= 0.005
    assert "nearly blind" in profile_warnings(calibrate(fitting_sources(gravel)))[0]


def test_it_serves_beside_depth_for_classes_that_depth_does_not_know(streets):
    renamed = [
        replace(frame, classes={1: "pedestrian", 2: "vehicle", 3: "dog"}) for frame in streets
    ]
    profile = calibrate(fitting_sources(renamed))
    assert [each.kind for each in profile.constraints] == ["mask", "crowding", "fusion"]
    assert DistributionClamp(profile).files() == [BUNDLED_MASK, BUNDLED_MASK, BUNDLED_DEPTH]


@pytest.mark.parametrize(("kind", "weights"), [(MaskNetwork, BUNDLED_MASK), (UNet, BUNDLED_SAC)])
def test_bfloat16_gives_about_the_same_logits(kind, weights, streets):
    rgb = with_noise(streets[0].rgb[:96, :96], 20, 20, 50)
    exact, rough = (
        picture_logits(restored(kind, weights, kind.kind).for_inference(dtype), rgb)
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert abs(exact - rough).mean() < 0.1 < exact.std()


def test_other_weights_are_refused(street):
    with pytest.raises(InputError, match="armory-clamp patch mask"):
        PatchMask(weights=BUNDLED_DEPTH).flag(street.rgb, None)


def test_training_learns_to_tell_patches_from_the_rest(streets):
    torch.manual_seed(0)
    crops = PastedCrops([streets], [1])
    training = SegmenterTraining(network := MaskNetwork(), 60, 5e-3)
    losses = [training.step(crops.batch(3, [], seed)) for seed in range(60)]
    assert np.mean(losses[-10:]) < 0.7 * np.mean(losses[:10])
    set_threshold(network, crops.held_out(), 0.01)
    (held,) = crops.held_out()[0]
    assert (network(torch.tensor(held).permute(2, 0, 1)[None]) > 0).float().mean() <= 0.011


def test_the_commands_train_one_fit_it_and_show_its_mask(run, tmp_path, streets):
    write_coco(tmp_path / "data", streets[:2], depth=False)
    line = "train data --defense mask --detector compact --steps 4 --patches made -o m.safetensors"
    assert not run(f"{line} --rounds 2 --attacks 1")
    assert 1 <= len(list((tmp_path / "made").iterdir())) <= 2
    assert not run("calibrate data --mask-model m.safetensors -o p.json")
    assert Profile.load(tmp_path / "p.json").constraints[0].weights.name == "m.safetensors"
    assert not run("apply data --profile p.json --masks -o out")
    assert read_rgb(next((tmp_path / "out/masks").iterdir())).shape == (240, 640, 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--defense mask", "--detector: give one to attack"),
        ("--defense nutnet --rounds 2", "--rounds: applies only with --defense mask or sac"),
        ("--detector compact", "--detector: applies only with"),
        ("--defense sac --depth", "--defense: applies only without --depth"),
        ("--defense sac --degrade 0.5", "--degrade: applies only without --defense"),
    ],
)
def test_train_refuses(run, tmp_path, streets, line, message):
    write_coco(tmp_path / "data", streets[:1])
    assert message in run(f"train data {line} -o out.safetensors")
    assert not (tmp_path / "out.safetensors").exists()
