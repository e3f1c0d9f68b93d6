"""Arrays as people have them: the same result as a clean one, or the cause by name."""

import resource
import signal
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from armory_clamp._support import files
from armory_clamp._support.errors import InputError
from armory_clamp.attacks import ComposedPatch
from armory_clamp.datasets.synthetic import StreetSettings, SyntheticStreets
from armory_clamp.defenses import DistributionClamp, defend
from armory_clamp.evaluation.records import Record, RecordStore
from tests.helpers import square, with_noise


@pytest.fixture(scope="module")
def frame():
    return replace(SyntheticStreets(StreetSettings(width=320, height=240))[2], name="a")


def test_arrays_under_the_default(surface_profile, frame):
    defense, x = DistributionClamp(surface_profile), with_noise(frame.as_input(), 20, 30, 50)[None]
    expected = np.rint(defense(x)[0] * 255)
    assert (expected != np.rint(x * 255)).any(axis=3).mean() > 0.1
    x.flags.writeable = False
    for form in (x, x.astype(float), np.asfortranarray(x), x[:, ::-1].copy()[:, ::-1]):
        assert np.array_equal(np.rint(defense(form)[0] * 255), expected)
    assert np.array_equal(defense(np.rint(x * 255).astype(np.uint8))[0], expected)
    assert np.array_equal(
        np.rint(defense(x.transpose(0, 3, 1, 2))[0] * 255), expected.transpose(0, 3, 1, 2)
    )
    for small in (x[:0], x[:, :1, :1], x[:, -5:, :7], x[:, :1]):
        assert defense(small)[0].shape == small.shape


def test_patches_under_the_default(surface_profile, detector, frame):
    attack = ComposedPatch(defend(detector, surface_profile), objective="lure", max_iter=1)

    def changed(x, **site):
        attacked = attack.generate(
            x[None], y_patch_metadata=[{"gs_coords": square(-20, 200, 60)} | site]
        )
        return np.where(attacked[0] != x, attacked[0], 0)

    x, mask = frame.as_input(), np.ones((240, 320), np.uint8)
    partly_off = changed(x)
    assert partly_off[200:, :40].any(axis=2).mean() > 0.99
    assert partly_off.any(axis=2).sum() <= 40 * 40
    for same in (
        {"mask": mask},
        {"mask": mask * 255},
        {"gs_coords": square(-20, 200, 60)[[2, 0, 1, 3]]},
    ):
        assert np.array_equal(changed(x, **same), partly_off)
    assert not changed(x, mask=0 * mask).any()
    blank = np.full_like(x, 128 / 255)
    assert not len(detector.predict(blank[None])[0]["boxes"])
    assert changed(blank).any()
    assert attack.generate(x[None][:0], y_patch_metadata=[]).shape == (0, 240, 320, 6)


def test_input_past_a_limit_is_refused_unread(tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "vast.png")
    np.lib.format.open_memmap(tmp_path / "vast.npy", "w+", np.uint8, (9000, 9000))
    with (tmp_path / "vast.json").open("wb") as sparse:
        sparse.truncate(files.MAX_BYTES + 1)
    for read, name in (
        (files.read_array, "png"),
        (files.read_array, "npy"),
        (files.read_json, "json"),
    ):
        with pytest.raises(InputError, match="larger than the limit"):
            read(tmp_path / f"vast.{name}")
    with pytest.raises(InputError, match="larger than the limit"):
        DistributionClamp(constraints=["texture"])(np.broadcast_to(np.uint8(0), (1, 9000, 9000, 3)))


def test_a_full_disk_loses_no_finished_record(tmp_path):
    store, finished = RecordStore(tmp_path), Record(key="aa")
    store.save(finished)
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
    try:
        with pytest.raises(InputError, match="cannot write"):
            store.save(Record(key="aa", labels=[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert store.load("aa") == finished
    assert len(list(tmp_path.glob("aa/*"))) == 1
