"""A picture of a few frames' labels and depth, as they were read."""

from pathlib import Path

import cv2
import numpy as np

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import encoded, write_atomically
from armory_clamp._support.sampling import spread
from armory_clamp.datasets.base import Frames
from armory_clamp.depth import Depth
from armory_clamp.frame import Frame

Colour = tuple[int, int, int]

_WIDTH = 640
_OBJECT, _IGNORED, _SITE, _WHITE = (60, 255, 60), (255, 170, 0), (255, 60, 255), (255, 255, 255)
_UNKNOWN = 90
_LINE = 20  # pixels of a caption


def write_preview(frames: Frames, path: str | Path, count: int = 4) -> None:
    """Save `count` frames, spread over `frames`, as one PNG or JPEG.

    Objects are green, ignored regions orange and the patch site magenta. Beside each frame is its
    depth, from red (near) to blue (far), grey where it is unknown, with some distances written in.
    """
    path = Path(path)
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise InputError(f"{path}: a preview must be a .png or .jpg file")
    tiles = [tile for index in spread(len(frames), count) for tile in _tiles(frames[index])]
    rows = []
    for start in range(0, len(tiles), 2):
        pair = tiles[start : start + 2]
        rows.append(np.zeros((max(map(len, pair)), 2 * _WIDTH, 3), np.uint8))
        for column, tile in enumerate(pair):
            rows[-1][: len(tile), column * _WIDTH :][:, : tile.shape[1]] = tile
    write_atomically(path, encoded(np.vstack(rows), path.suffix.lower()))


def _tiles(frame: Frame) -> list[np.ndarray]:
    height, width = frame.rgb.shape[:2]
    scale = _WIDTH / max(height, width)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    tiles = {
        f"{frame.name}, {width}x{height}": cv2.resize(frame.rgb, size, None, 0, 0, cv2.INTER_AREA)
    }
    if frame.depth:
        tiles[f"depth, read as {frame.depth.encoding}; grey is unknown"] = _depth(frame.depth, size)
    captioned: list[np.ndarray] = []
    for caption, tile in tiles.items():
        _draw_labels(tile, frame, scale, with_names=not captioned)
        captioned.append(np.pad(tile, ((_LINE, 0), (0, 0), (0, 0))))
        _write(captioned[-1], caption, 4, _LINE - 6, _WHITE)
    return captioned


def _depth(depth: Depth, size: tuple[int, int]) -> np.ndarray:
    metres = np.where(depth.measured(), depth.metres(), np.float32(0))
    metres = cv2.resize(metres, size, interpolation=cv2.INTER_NEAREST_EXACT)
    tile = np.full((*metres.shape, 3), _UNKNOWN, np.uint8)
    if (measured := metres > 0).any():
        nearness = cv2.normalize(-np.log(metres[measured]), None, 20, 235, cv2.NORM_MINMAX)
        colours = cv2.applyColorMap(nearness.astype(np.uint8), cv2.COLORMAP_TURBO)
        tile[measured] = colours.reshape(-1, 3)[:, ::-1]
    for y in (size[1] * np.array([0.3, 0.6, 0.9])).astype(int).tolist():
        for x in (size[0] * np.array([0.15, 0.5, 0.85])).astype(int).tolist():
            if measured[y, x]:
                cv2.circle(tile, (x, y), 2, _WHITE, -1)
                _write(tile, f"{metres[y, x]:.3g} m", x + 5, y + 4, _WHITE)
    return tile


def _draw_labels(tile: np.ndarray, frame: Frame, scale: float, with_names: bool) -> None:
    if frame.site:
        cv2.polylines(tile, [np.rint(frame.site.corners * scale).astype(np.int32)], True, _SITE)
    for objects, colour, note in (
        (frame.crowds, _IGNORED, "ignored"),
        (frame.objects, _OBJECT, ""),
    ):
        boxes = np.rint(objects.boxes * scale).astype(int).tolist()
        for (left, top, right, bottom), label in zip(boxes, objects.labels.tolist(), strict=True):
            cv2.rectangle(tile, (left, top), (right, bottom), colour)
            if with_names:
                name = f"{note} {frame.classes.get(label, '')}".strip()
                _write(tile, name, left, max(top - 3, 10), colour)


def _write(tile: np.ndarray, text: str, x: int, y: int, colour: Colour) -> None:
    for shift, ink in ((1, (0, 0, 0)), (0, colour)):  # a shadow keeps it legible on any ground
        at = x + shift, y + shift
        cv2.putText(tile, text, at, cv2.FONT_HERSHEY_SIMPLEX, 0.42, ink, 1, cv2.LINE_AA)
