"""Which frames show the same scene, and so are not independent evidence."""

import threading
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from armory_clamp._support.errors import InputError
from armory_clamp._support.threads import ordered_map
from armory_clamp.datasets.settings import option

HOLD_OUT_EVERY = 4
_THUMBNAIL = (16, 12)
_MOST_COMPARED = 1000
_LOCK = threading.Lock()  # not the object's own, which must pickle


class Scenes:
    """Groups frames that are views of one moment, or whose pictures are nearly the same.

    `views` has a name for each frame, shared by the views of one moment, and `read` gives a
    frame's RGB. A frame joins an earlier scene if its thumbnail is within `tolerance` of that
    scene's first; unrelated pictures are about 1.4 apart. A video may drift twice as far in small
    steps. Pictures are read only as far as the frames asked about.
    In a large set only evenly spaced frames can start a shared scene, which bounds the work.
    """

    def __init__(
        self, views: Sequence[str], read: Callable[[int], np.ndarray], tolerance: float
    ) -> None:
        self._views, self._read, self._tolerance = views, read, tolerance
        numbers: dict[str, int] = {}
        self._moments = [numbers.setdefault(view, len(numbers)) for view in views]
        self._first_frames: list[int] = np.unique(self._moments, return_index=True)[1].tolist()
        self._stride = -(-len(numbers) // _MOST_COMPARED)
        self._probes = self._first_frames[:: self._stride]
        self._probe_scenes: list[int] = []
        self._leaders: list[int] = []
        self._previous = np.zeros(3 * np.prod(_THUMBNAIL), np.float32)
        self._thumbnails = np.zeros((len(self._probes), len(self._previous)), np.float32)

    def name(self, index: int) -> str:
        """The scene of a frame, named after its first frame."""
        if not self._tolerance:
            return self._views[index]
        moment = self._moments[index]
        scene = self._scene_of_probe(moment // self._stride)
        if moment % self._stride:
            own = self._thumbnail(self._first_frames[moment])
            if np.linalg.norm(self._thumbnails[scene] - own) > self._tolerance:
                return self._views[index]
        return self._views[self._leaders[scene]]

    def groups(self, indices: Sequence[int]) -> list[int]:
        """A number for each frame, shared by its scene and, in a large set, its neighbours."""
        moments = [self._moments[index] for index in indices]
        if not self._tolerance:
            return moments
        self._scene_of_probe(max(moments) // self._stride)
        return [self._probe_scenes[moment // self._stride] for moment in moments]

    def _scene_of_probe(self, probe: int) -> int:
        with _LOCK:
            pending = self._probes[len(self._probe_scenes) : probe + 1]
            for frame, own in zip(pending, ordered_map(self._thumbnail, pending), strict=True):
                count = len(self._leaders)
                distances = np.linalg.norm(self._thumbnails[:count] - own, axis=1)
                if count and np.linalg.norm(own - self._previous) <= self._tolerance:
                    distances[self._probe_scenes[-1]] /= 2
                self._previous = own
                if count and distances.min() <= self._tolerance:
                    self._probe_scenes.append(int(distances.argmin()))
                else:
                    self._thumbnails[count] = own
                    self._leaders.append(frame)
                    self._probe_scenes.append(count)
        return self._probe_scenes[probe]

    def _thumbnail(self, index: int) -> np.ndarray:
        """Without the sky and road that all streets share, and of about unit length, so that
        exposure does not matter."""
        small = cv2.resize(self._read(index), _THUMBNAIL, interpolation=cv2.INTER_AREA)
        detail = (small - cv2.blur(small.astype(np.float32), (5, 5))).ravel()
        return detail / (np.hypot(detail.std(), 1) * np.sqrt(detail.size))


def hold_out(groups: Sequence[object], every: int, owner: object) -> tuple[list[int], list[int]]:
    """The positions of the frames to score, and of those in each `every`-th of their `groups`."""
    scenes = list(dict.fromkeys(groups))
    if len(scenes) < 2:
        raise InputError(
            f"{owner}: holds one scene, so none can be held out. Fit on other frames with "
            f"`--fit-on PATH`, or tell alike frames apart with {option('scene_tolerance', 0)}"
        )
    held_out = set(scenes[1::every])
    return (
        [index for index, group in enumerate(groups) if group not in held_out],
        [index for index, group in enumerate(groups) if group in held_out],
    )
