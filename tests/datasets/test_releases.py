import ast
import hashlib
import io
import sys
import tarfile
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from armory_clamp._support.errors import InputError
from armory_clamp.datasets.releases import ARCHIVES, ReleaseSettings, open_release
from tests.replicas import served

INSTALLED = Path(find_spec("armory").origin).parent
OLD = Path(sys.prefix, "armory-0.14.1/armory")
LOADERS = {
    ("v1", "dev"): OLD / "data/adversarial/carla_obj_det_dev.py",
    ("v1", "train"): OLD / "data/carla_object_detection/carla_obj_det_train.py",
    ("street", "dev"): INSTALLED / "data/adversarial/carla_obj_det_dev.py",
    ("street", "train"): INSTALLED / "data/carla_object_detection/carla_obj_det_train.py",
    ("overhead", "dev"): INSTALLED / "data/adversarial/carla_over_obj_det_dev.py",
    ("overhead", "train"): INSTALLED
    / "data/carla_overhead_object_detection/carla_over_obj_det_train.py",
}


def armorys_examples(loader, root):
    """What a TFDS builder yields, with the class kept out of TFDS's global registry."""
    tree = ast.parse(loader.read_text())
    builder = next(node for node in tree.body if isinstance(node, ast.ClassDef))
    builder.bases = []
    names = {}
    exec(compile(tree, str(loader), "exec"), names)
    return [SimpleNamespace(**each) for _, each in names[builder.name]()._generate_examples(root)]


def picture(path):
    return np.asarray(Image.open(path))


@pytest.mark.parametrize(("release", "split"), LOADERS)
def test_a_download_gives_what_armorys_loader_gives(releases, old_armory, tmp_path, release, split):
    archive, sha256 = releases(release, split)
    with served(archive.parent) as (url, asked):
        source = {split: {"url": f"{url}/{archive.name}", "sha256": sha256}}
        for _ in range(2):
            frames = open_release(ReleaseSettings(release=release, **source), split, tmp_path)
    assert asked == [f"/{archive.name}"]
    examples = armorys_examples(LOADERS[release, split], str(frames.root))
    assert len(frames) == len(examples) == 2
    for frame, example in zip(frames, examples, strict=True):
        assert np.array_equal(frame.levels(), np.dstack(list(map(picture, example.image))))
        assert frame.depth.encoding == ("packed" if release == "overhead" else "log")
        boxes = np.array([each["boxes"] for each in example.objects])[:, [1, 0, 3, 2]]
        np.testing.assert_allclose(frame.objects.boxes, boxes * (frame.rgb.shape[1::-1] * 2), 1e-6)
        assert frame.objects.labels.tolist() == [each["labels"] for each in example.objects]
        if split == "train":
            assert frame.site is None
            continue
        ours, theirs = frame.site.to_metadata(), example.patch_metadata
        mask = picture(theirs["mask"]) if isinstance(theirs["mask"], str) else theirs["mask"]
        assert np.array_equal(ours["mask"] != 0, mask != 0)
        for key in set(theirs) - {"mask", "shape", "avg_patch_depth"}:
            assert np.array_equal(ours[key], theirs[key])


def test_the_checksums_are_armorys(old_armory):
    listed = " ".join(
        file.read_text() for root in (OLD, INSTALLED) for file in root.glob("data/url_checksums/*")
    ).split()
    for archive in ARCHIVES.values():
        at = next(i for i, word in enumerate(listed) if word.endswith(archive.file))
        assert listed[at + 2] == archive.sha256


def test_an_archive_on_disk_and_its_folder_give_the_same_frames(releases, tmp_path):
    archive, sha256 = releases("v1", "dev")
    sources = [{"path": archive, "sha256": sha256}, {"path": archive.parent / "v1"}]
    first, second = (open_release(ReleaseSettings(dev=each), "dev", tmp_path) for each in sources)
    assert [frame.name for frame in first] == ["1000", "2000"]
    assert first.rgb_digest() == second.rgb_digest()


def test_the_wrong_archive_is_refused(releases, tmp_path):
    archive, _ = releases("v1", "dev")
    with served(archive.parent) as (url, _):
        for source, message in [
            ({"path": archive}, "its SHA-256 is .* not the expected 0497a1"),
            ({"url": f"{url}/{archive.name}"}, "download failed .*does not match"),
            ({"url": f"{url}/absent.tar.gz"}, "download failed .*404"),
        ]:
            with pytest.raises(InputError, match=message):
                open_release(ReleaseSettings(dev=source), "dev", tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["../../../out.txt", "{outside}/out.txt", "link/out.txt"])
def test_an_archive_cannot_write_outside_the_cache(tmp_path, name):
    archive, link = tmp_path / "bad.tar", tarfile.TarInfo("link")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(archive, "w") as members:
        members.addfile(link)
        members.addfile(tarfile.TarInfo(name.format(outside=tmp_path)), io.BytesIO())
    source = {"path": archive, "sha256": hashlib.sha256(archive.read_bytes()).hexdigest()}
    with pytest.raises(InputError, match=r"outside the folder|no such file"):
        open_release(ReleaseSettings(dev=source), "dev", tmp_path / "cache")
    assert not (tmp_path / "out.txt").exists()
