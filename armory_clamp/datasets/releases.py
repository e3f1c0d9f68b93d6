"""Armory's official CARLA releases, read from their archives' own layouts."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from armory_clamp._support.downloads import ARMORY_BUCKET, unpacked
from armory_clamp._support.errors import InputError
from armory_clamp._support.files import (
    files_digest,
    inside,
    read_array,
    read_json,
    read_rgb,
    reading,
)
from armory_clamp._support.settings import Settings
from armory_clamp.classes import CARLA
from armory_clamp.datasets.settings import CameraSettings
from armory_clamp.depth import ChannelEncoding, Depth
from armory_clamp.frame import Frame, Objects
from armory_clamp.site import PatchSite

ReleaseName = Literal["v1", "street", "overhead"]
Annotation = dict[str, Any]

PATCH_CLASS = 4  # the releases label the green screen itself, which is no class of theirs


class ArchiveSource(Settings):
    """Where a split comes from instead: an archive or its unpacked folder, or a mirror."""

    path: Path | None = None
    url: str | None = None
    sha256: str | None = Field(default=None, pattern="^[0-9a-f]{64}$")


class ReleaseSettings(CameraSettings):
    release: ReleaseName = "v1"
    dev: ArchiveSource = ArchiveSource()
    train: ArchiveSource = ArchiveSource()


class ReleaseFrames(ABC):
    """One split in the folder `root`, in the order of its file names."""

    classes = CARLA
    annotations: ClassVar[str] = "kwcoco_annotations.json"
    depth_encoding: ClassVar[ChannelEncoding] = "auto"
    boxes_have_sizes: ClassVar[bool] = True

    def __init__(self, root: Path, name: str, camera: CameraSettings) -> None:
        self.root, self.name, self._camera = root, name, camera
        coco = read_json(root / self.annotations)
        self._annotations: dict[int, list[Annotation]] = defaultdict(list)
        with reading(root / self.annotations, "annotation file"):
            for annotation in sorted(coco["annotations"], key=lambda entry: entry["id"]):
                self._annotations[annotation["image_id"]].append(annotation)
            self._images = sorted(coco["images"], key=lambda image: image["file_name"].lower())

    def __len__(self) -> int:
        return len(self._images)

    def __iter__(self) -> Iterator[Frame]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Frame:
        file, rgb = self._file(index), self.rgb(index)
        annotations = self._annotations[self._images[index]["id"]]
        with reading(self.root / self.annotations, "annotation file"):
            objects = Objects.of(
                *([entry[key] for entry in annotations] for key in ("bbox", "category_id"))
            )
            metadata = self.patch_metadata(file, annotations)
        if self.boxes_have_sizes:
            objects.boxes[:, 2:] += objects.boxes[:, :2]
        focal = self._camera.focal_length(rgb.shape[1])
        depth = Depth.of(read_array(self.path(self.depth_file(file))), self.depth_encoding, focal)
        site = PatchSite.from_metadata(metadata, rgb.shape[:2]) if metadata else None
        return Frame(file.stem, rgb, depth, objects, site=site)

    def rgb(self, index: int) -> np.ndarray:
        return read_rgb(self.path(self.rgb_file(self._file(index))))

    def rgb_digest(self) -> str:
        return self._digest

    def path(self, file: PurePosixPath | str) -> Path:
        return self.root / inside(str(file), self.root / self.annotations)

    def rgb_file(self, file: PurePosixPath) -> PurePosixPath:
        return file

    @abstractmethod
    def depth_file(self, file: PurePosixPath) -> PurePosixPath: ...

    def patch_metadata(self, file: PurePosixPath, annotations: list[Annotation]) -> dict[str, Any]:
        return {}

    def _file(self, index: int) -> PurePosixPath:
        return PurePosixPath(self._images[index]["file_name"])

    @cached_property
    def _digest(self) -> str:
        return files_digest(self.path(self.rgb_file(self._file(i))) for i in range(len(self)))


class _V1Train(ReleaseFrames):
    annotations = "annotations/coco_annotations.json"

    def depth_file(self, file: PurePosixPath) -> PurePosixPath:
        return file.with_stem(f"{file.stem}_Depth")


class _V1Dev(_V1Train):
    def patch_metadata(self, file: PurePosixPath, annotations: list[Annotation]) -> dict[str, Any]:
        screens = [entry for entry in annotations if entry["category_id"] == PATCH_CLASS]
        if not screens:
            raise InputError(f"{self.root / self.annotations}: {file} has no green screen")
        segmentation = read_rgb(self.path(file.with_stem(f"{file.stem}SS")))
        return {
            "gs_coords": np.rint(screens[0]["segmentation"][0][:8]).reshape(4, 2),
            "mask": (segmentation == (180, 130, 70)).all(axis=2),
            "cc_ground_truth": self._colours("xrite_passport_colors_sRGB-GMB-2005"),
            "cc_scene": self._colours(str(file.with_suffix(""))),
        }

    def _colours(self, name: str) -> np.ndarray:
        path = self.path(f"annotations/{name}.csv")
        with reading(path, "colour table"):
            return np.loadtxt(path, np.float32, delimiter=",", encoding="utf-8-sig")


class _StreetDev(ReleaseFrames):
    annotations = "_out/kwcoco_annotations_without_patch_and_sans_tiny_objects.json"
    depth_encoding: ClassVar[ChannelEncoding] = "log"
    boxes_have_sizes = False
    folder: ClassVar[str] = "_out"

    def depth_file(self, file: PurePosixPath) -> PurePosixPath:
        return PurePosixPath("_out/sensor.camera.depth.2", file.name)

    def patch_metadata(self, file: PurePosixPath, annotations: list[Annotation]) -> dict[str, Any]:
        return {
            "gs_coords": read_array(
                self.path(f"{self.folder}/patch_metadata/{file.stem}_coords.npy")
            ),
            "mask": read_array(self.path(f"{self.folder}/foreground_mask/{file.name}")),
        }


class _OverheadDev(_StreetDev):
    annotations = "kwcoco_annotations.json"
    depth_encoding = "packed"
    boxes_have_sizes = True
    folder = "."

    def rgb_file(self, file: PurePosixPath) -> PurePosixPath:
        return "rgb" / file

    def depth_file(self, file: PurePosixPath) -> PurePosixPath:
        return "depth" / file

    def patch_metadata(self, file: PurePosixPath, annotations: list[Annotation]) -> dict[str, Any]:
        off_the_street = file.name.startswith("1")
        bound = {"max_depth_perturb_meters": 3.0 if off_the_street else 0.03}
        return super().patch_metadata(file, annotations) | bound


class _LaterTrain(ReleaseFrames):
    def rgb_file(self, file: PurePosixPath) -> PurePosixPath:
        return "rgb" / file

    def depth_file(self, file: PurePosixPath) -> PurePosixPath:
        return "depth" / file


@dataclass(frozen=True)
class _Archive:
    layout: type[ReleaseFrames]
    file: str
    sha256: str


ARCHIVES = {
    ("v1", "dev"): _Archive(
        _V1Dev,
        "carla_od_dev.tar.gz",
        "0497a1c8f63ed1b56a11b8bc3fa6927894b2eb810fcc5be8e381cd10a013f4b0",
    ),
    ("v1", "train"): _Archive(
        _V1Train,
        "carla_OD_train.tar.gz",
        "bb861d9d8b0a5d623f69b19be861a55a57ad6e8b9ca39dba947a8ae55ef1b95d",
    ),
    ("street", "dev"): _Archive(
        _StreetDev,
        "carla_od_dev_2.0.0.tar.gz",
        "30c7593817867eb97b3c7e1358451c576805bb4423599b09ad99f15a2ebdd5c9",
    ),
    ("street", "train"): _Archive(
        _LaterTrain,
        "carla_od_train_val_2.0.0_dataset.tar.gz",
        "03fde4b0e5135d0c03424891456f7dc7130594c35106f4a2872cf103932bde5f",
    ),
    ("overhead", "dev"): _Archive(
        _OverheadDev,
        "carla_over_od_dev_2.0.1.tar.gz",
        "499cd578a8c9ebb4dc2b8578e9ae3ac89c60bd57d55250327f683e164944a749",
    ),
    ("overhead", "train"): _Archive(
        _LaterTrain,
        "carla_over_od_train_val_1.0.0.tar.gz",
        "969f0d11884733d7c4cbf06ae6245e546e3676e53d5433025f423dd74b803716",
    ),
}


def open_release(settings: ReleaseSettings, split: str, cache: Path) -> ReleaseFrames:
    """A release's split. Archives are checked, and unpacked once into `cache`."""
    archive = ARCHIVES[settings.release, split]
    source: ArchiveSource = getattr(settings, split)
    path = source.path and source.path.expanduser()
    if not (path and path.is_dir()):
        url = source.url or f"{ARMORY_BUCKET}/carla/{archive.file}"
        path = unpacked(path or url, source.sha256 or archive.sha256, cache)
    root = path / split if (path / split).is_dir() else path
    return archive.layout(root, f"armory/{settings.release}/{split}", settings)
