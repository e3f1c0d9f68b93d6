"""KITTI's object labels, with the focal length from its calibration files."""

from functools import partial
from pathlib import Path

from armory_clamp._support.errors import InputError
from armory_clamp.datasets.formats.base import (
    WHOLE,
    Labels,
    Picture,
    Splits,
    Subset,
    is_number,
    label_files,
    lines_of,
    numbers_in,
    paired,
    subsets,
)
from armory_clamp.datasets.paths import PICTURE_FOLDERS, PICTURE_SUFFIXES, by_name, subfolder

_DEPTH_SCALE = 1 / 256
_COLUMNS = 14  # after the type: truncation, occlusion, angle, the 2D box and the 3D box


def find(path: Path) -> Splits:
    """image_2/ and label_2/, perhaps in training/; or KITTI's lines in any labels/."""
    root = path / "training" if (path / "training/label_2").is_dir() else path
    pictures = subfolder(root, ["image_2", *PICTURE_FOLDERS])
    folder = subfolder(root, ["label_2", "labels"])
    if not pictures:
        return {}
    if not folder:
        return {WHOLE: partial(_unlabelled, root, pictures)} if pictures.name == "image_2" else {}
    files = label_files(folder, ".txt")
    first = next((words for file in files.values() for _, words in lines_of(file)), [])
    if folder.name == "labels" and (len(first) <= _COLUMNS or is_number(first[0])):
        return {}  # YOLO's, in the same layout
    lists = subsets(files, path / "ImageSets")
    if root != path:
        lists.pop("test", None)  # it lists testing/, whose frames have the same names
    read = partial(_read, root, pictures, folder, files)
    return {name: partial(read, subset) for name, subset in lists.items()}


def _read(
    root: Path, pictures: Path, source: Path, files: dict[str, Path], subset: Subset
) -> Labels:
    depth_scale = _DEPTH_SCALE if pictures.name == "image_2" else None
    labels = Labels("KITTI", root, source, depth_scale=depth_scale)
    cameras = label_files(root / "calib", ".txt")
    for index, (name, file, text) in enumerate(paired(pictures, files, subset)):
        if not file:
            raise InputError(f"{pictures / name}.*: no picture for {text}")
        focal = _focal(cameras.get(name))
        labels.pictures.append(Picture(name, f"{pictures.name}/{file}", text, focal=focal))
        for where, words in lines_of(text):
            # Exporters write a type such as "traffic light" with its space.
            start = 1
            while len(words) - start > _COLUMNS and not is_number(words[start]):
                start += 1
            values = numbers_in(words[start:], where)
            if len(values) not in (_COLUMNS, _COLUMNS + 1):  # the last may be a score
                raise InputError(f"{where}: expected a type and 14 numbers, not {len(values)}")
            labels.add_box(index, labels.category(" ".join(words[:start]).strip('"')), values[3:7])
    return labels


def _unlabelled(root: Path, pictures: Path) -> Labels:
    cameras = label_files(root / "calib", ".txt")
    found = [
        Picture(name, f"{pictures.name}/{file}", focal=_focal(cameras.get(name)))
        for name, file in by_name(pictures, PICTURE_SUFFIXES).items()
    ]
    return Labels("KITTI", root, None, depth_scale=_DEPTH_SCALE, pictures=found)


def _focal(calibration: Path | None) -> float | None:
    """The first entry of P2, the 3x4 projection of the camera that took image_2/."""
    if calibration is None:
        return None
    for where, words in lines_of(calibration):
        if words[0].rstrip(":") == "P2":
            matrix = numbers_in(words[1:], where)
            if len(matrix) == 12 and matrix[0] > 0:
                return matrix[0]
    raise InputError(f"{calibration}: expected a line `P2:` with a camera's 12 numbers")
