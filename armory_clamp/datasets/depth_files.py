"""Finding and reading depth files, refusing those that cannot be meant as read."""

import logging
from functools import cache, cached_property

import numpy as np

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import read_array
from armory_clamp._support.sampling import spread
from armory_clamp.datasets.depth_checks import ground_votes, is_colour_map, is_swapped
from armory_clamp.datasets.formats.base import Labels, Picture
from armory_clamp.datasets.paths import PICTURE_FOLDERS, PICTURE_SUFFIXES, by_name, frame_name
from armory_clamp.datasets.settings import FolderSettings, option
from armory_clamp.depth import FAR_METRES, HOW_TO_SCALE, Depth

log = logging.getLogger(__name__)

_SAMPLE = 4  # frames whose ground is tested
_FEWEST_VOTES = 8


class DepthFiles:
    """The depth of one split's pictures. `files` has a path for each, or is empty."""

    def __init__(self, labels: Labels, settings: FolderSettings, is_wanted: bool = True) -> None:
        self._settings, self._layouts_scale = settings, labels.depth_scale
        self._root = labels.root
        self.files = _find(labels, settings.depth_folder) if is_wanted else []
        self._announced: set[str] = set()

    def read(self, index: int, focal: float | None) -> Depth:
        path = self._root / self.files[index]
        values = read_array(path)
        try:
            depth = self._decode(values, is_lossy=path.suffix.lower() in (".jpg", ".jpeg"))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        return Depth(depth.values, depth.encoding, focal)

    def _decode(self, values: np.ndarray, is_lossy: bool) -> Depth:
        settings = self._settings
        if settings.depth_range:
            return _linear(values, *settings.depth_range)
        scale, encoding = settings.depth_scale, settings.depth_encoding
        if self._layouts_scale and values.dtype == np.uint16 and encoding in ("auto", "metres"):
            scale, encoding = scale or self._layouts_scale, "metres"
        depth = Depth.of(values, encoding)
        if depth.encoding == "metres":
            _check_unit(depth.values, scale, values.dtype.kind == "f")
            return Depth(depth.values * np.float32(scale or 1), "metres")
        if encoding == "auto":
            if depth.encoding == "log" and self._ground_fault:
                raise InputError(
                    f"{self._ground_fault}. If its levels are linear in metres, give the distances "
                    f"of black and white with {option('depth_range', 'BLACK WHITE')}; if it is "
                    "CARLA's log depth after all, pass `--depth-encoding log`"
                )
            if depth.encoding == "packed" and (is_lossy or is_colour_map(values)):
                raise InputError(
                    "this is a picture of depth, such as a colour map or a JPEG, without exact "
                    f"distances; save those, or else pass {option('depth_encoding', 'packed')}"
                )
            self._announce(f"reading depth as CARLA's {depth.encoding!r} encoding")
        if depth.encoding == "packed" and is_swapped(values):
            self._announce("the packed depth has its low byte in blue, so reading it as BGR")
            return Depth(np.ascontiguousarray(values[..., ::-1]), "packed")
        return depth

    @cached_property
    def _ground_fault(self) -> str | None:
        """What the ground of a few frames says against reading 8-bit grey as log depth."""
        votes = np.zeros(3, np.int64)
        for index in spread(len(self.files), _SAMPLE):
            values = read_array(self._root / self.files[index])
            if values.dtype == np.uint8 and (depth := Depth.of(values)).encoding == "log":
                votes += ground_votes(depth.log_grey())
        as_log, as_linear, as_reversed = votes.tolist()
        if max(2 * as_linear, as_reversed) < max(_FEWEST_VOTES, as_log):
            return None
        if as_reversed > as_linear:
            return "read as CARLA's log depth, the ground comes nearer towards the horizon"
        return "read as CARLA's log depth, the ground is no plane"

    def _announce(self, news: str) -> None:
        if news not in self._announced:
            self._announced.add(news)
            log.info("%s: %s", self._root, news)


def _find(labels: Labels, given: str | None) -> list[str]:
    """Each picture's depth file, below the root. Either all have one, or none."""
    name = given or "depth"
    is_folder = cache(lambda folder: (labels.root / folder).is_dir())
    files_in = cache(lambda folder: by_name(labels.root / folder, PICTURE_SUFFIXES | {".npy"}))

    def places(picture: Picture) -> list[tuple[str, str]]:
        """The folders that may hold it, and its name in each."""
        parts = frame_name(picture.file).split("/")
        mirrored = [
            ("/".join([*parts[:at], name]), "/".join(parts[at + 1 :]))
            for at, part in enumerate(parts[:-1])
            if part in PICTURE_FOLDERS
        ]
        return [place for place in (*mirrored, (name, picture.name)) if is_folder(place[0])]

    options = [places(picture) for picture in labels.pictures]
    if not any(options):
        if given:
            raise InputError(f"{labels.root / given}: no such folder, though depth_folder names it")
        return []
    found = []
    for picture, own in zip(labels.pictures, options, strict=True):
        files = [f"{at}/{files_in(at)[stem]}" for at, stem in own if stem in files_in(at)]
        if not files:
            expected = labels.root.joinpath(*(own[0] if own else (name, picture.name)))
            raise InputError(f"{expected}.*: no depth file for {picture.file}")
        found.append(files[0])
    return found


def _linear(values: np.ndarray, black: float, white: float) -> Depth:
    """Grey levels between two distances. Both ends are clipped, so they become holes."""
    if values.dtype.kind != "u":
        raise InputError(f"depth_range is for 8- or 16-bit grey, not {values.dtype}")
    shares = Depth.of(values, "metres").values / np.iinfo(values.dtype).max
    metres = np.where((shares > 0) & (shares < 1), black + shares * (white - black), 0)
    return Depth(metres.astype(np.float32), "metres")


def _check_unit(values: np.ndarray, scale: float | None, is_float: bool) -> None:
    sample = values[::4, ::4]
    sample = sample[np.isfinite(sample) & (sample > 0)]
    measured = sample[sample < sample.max(initial=0)]  # the largest value often marks holes
    if not measured.size:
        return
    if np.median(measured) * (scale or 1) > FAR_METRES:
        kind = "numbers" if is_float else "whole numbers"
        scaled = f", even times {scale:g}" if scale not in (None, 1) else ""
        raise InputError(f"its {kind} cannot be metres{scaled}; {HOW_TO_SCALE}")
    if scale is None and sample.max() <= 1:
        raise InputError(
            "its numbers lie in 0-1, so they are hardly metres; give the distance of 1 with "
            f"{option('depth_scale', 'METRES')}, which is 1000 for CARLA's normalised depth"
        )
