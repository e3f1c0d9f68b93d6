"""Training crops for a patch mask: clean frames with patches and harmless things pasted in.

Both are pasted in the same ways, so that only their content tells them apart.
"""

import string
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from armory_clamp._support.sampling import spread
from armory_clamp.datasets.base import Frames
from armory_clamp.frame import Frame
from armory_clamp.site import OUTLINES, SQUARE, opacity

SIDE = 128
_MOST_FRAMES = 300  # of each source, since they are kept in memory
_HELD_OUT = 6  # the last of this many equal parts
_SIDES = 12, 170  # of what is pasted, in pixels
_SOURCE = 96  # the side at which it is prepared
_SIGN_LETTERS = list(string.ascii_uppercase + string.digits + "aeinorst ")


@dataclass(eq=False)
class PastedCrops:
    """Crops of `sources`, in proportion to `shares`.

    With `plain`, patches are upright squares with hard edges, and nothing harmless is pasted.
    """

    sources: Sequence[Frames]
    shares: Sequence[float]
    plain: bool = False

    def __post_init__(self) -> None:
        self._indices = [spread(len(source), _MOST_FRAMES) for source in self.sources]
        self._frames: dict[tuple[int, int], Frame] = {}

    def training_frames(self, source: int, count: int, rng: Generator) -> list[Frame]:
        """Up to `count` at random, of those that are not `held_out`."""
        indices = self._indices[source][: self._trained(source)]
        chosen = rng.choice(indices, min(count, len(indices)), replace=False).tolist()
        for index in chosen:
            if (source, index) not in self._frames:
                self._frames[source, index] = self.sources[source][index]
        return [self._frames[source, index] for index in chosen]

    def held_out(self) -> list[list[np.ndarray]]:
        """For each source, the pictures that no crop comes from."""
        return [
            [self.sources[source][index].rgb for index in indices[self._trained(source) :]]
            for source, indices in enumerate(self._indices)
        ]

    def any_source(self, rng: Generator) -> int:
        return int(rng.choice(len(self.sources), p=np.divide(self.shares, sum(self.shares))))

    def batch(self, count: int, patches: Sequence[np.ndarray], seed: int) -> np.ndarray:
        """`count` x H x W x 5 uint8: RGB, and how much of a pixel is a patch, or harmless.

        `patches` are hxwx3 uint8. Without any, only noise stands for them.
        """
        rng = np.random.default_rng(seed)
        return np.stack([self._crop(patches, rng) for _ in range(count)])

    def photo(self, side: int, rng: Generator, on_objects: float = 0.6) -> np.ndarray:
        """A square of a training frame, zoomed and recoloured. This share is aimed at objects."""
        (frame,) = self.training_frames(self.any_source(rng), 1, rng)
        size = np.array(frame.rgb.shape[1::-1])
        span = int(min(side * np.exp(rng.uniform(-0.5, 1)), size.min()))
        centre = rng.uniform(0, size)
        if len(frame.objects.boxes) and rng.random() < on_objects:
            centre = rng.uniform(*np.sort(rng.choice(frame.objects.boxes).reshape(2, 2), axis=0))
        left, top = (centre - span / 2).clip(0, size - span).astype(int)
        how = rng.choice([cv2.INTER_AREA, cv2.INTER_LINEAR, cv2.INTER_CUBIC])
        crop = cv2.resize(
            frame.rgb[top : top + span, left : left + span], (side, side), None, 0, 0, how
        )
        if rng.random() < 0.4:
            turn = cv2.getRotationMatrix2D((side / 2, side / 2), rng.normal(0, 20), 1)
            crop = cv2.warpAffine(
                crop, turn, (side, side), None, cv2.INTER_CUBIC, cv2.BORDER_REFLECT
            )
        crop = np.rot90(crop, rng.choice([0] * 6 + [1, 2, 3]))[:, :: rng.choice([-1, 1])]
        return _recoloured(crop, rng, (0.7, 1.4), (0.3, 2)) if rng.random() < 0.7 else crop

    def _trained(self, source: int) -> int:
        return len(self._indices[source]) - len(self._indices[source]) // _HELD_OUT

    def _crop(self, patches: Sequence[np.ndarray], rng: Generator) -> np.ndarray:
        rgb, covered = self.photo(SIDE, rng).astype(np.float32), np.zeros((2, SIDE, SIDE), "f")
        for _ in range(rng.choice([0, 1, 1, 2] if self.plain else [0, 1, 1, 2, 2, 3])):
            is_patch = self.plain or rng.random() < 0.65
            picture = self._patch(patches, rng) if is_patch else self._harmless(rng)
            colours, alpha = _placed(
                picture if self.plain else _relit(picture, rng), self.plain, rng
            )
            # A patch may be faint, but is then still all there.
            shown = alpha * rng.uniform(0.6, 1) if rng.random() < 0.1 and not self.plain else alpha
            rgb += (colours - rgb) * shown[..., None]
            covered *= 1 - alpha
            covered[0 if is_patch else 1] += alpha
        rgb = _photographed(rgb.clip(0, 255).astype(np.uint8), rng)
        return np.dstack([rgb, *(covered * 255).round().astype(np.uint8)])

    def _patch(self, patches: Sequence[np.ndarray], rng: Generator) -> np.ndarray:
        if not patches or rng.random() < 0.04:
            return _noise(rng)
        patch = patches[int(rng.integers(len(patches)))]
        if rng.random() < 0.4:
            return patch
        patch = np.rot90(patch, rng.choice([0, 0, 0, 1, 2, 3]))[:, :: rng.choice([-1, 1])]
        if rng.random() < 0.3:
            side = max(1, int(min(patch.shape[:2]) * rng.uniform(0.4, 1)))
            top, left = rng.integers(0, np.subtract(patch.shape[:2], side) + 1)
            patch = patch[top : top + side, left : left + side]
        return _recoloured(patch, rng, (0.7, 1.4), (0.2, 1.8)) if rng.random() < 0.5 else patch

    def _harmless(self, rng: Generator) -> np.ndarray:
        """A photo, as on a poster or a shirt; a sign; stripes or checks; or one colour."""
        kind = rng.choice(["photo", "sign", "pattern", "colour"], p=[0.55, 0.2, 0.1, 0.15])
        if kind == "photo":
            # A picture of an object is what the best patches look like, so it would teach both.
            return self.photo(_SOURCE, rng, on_objects=0)
        paper, *inks = rng.integers(0, 256, (4, 3)).tolist()
        sheet = np.full((_SOURCE, _SOURCE, 3), paper if rng.random() < 0.7 else paper[0], np.uint8)
        if kind == "pattern":
            for ink, lines in zip(
                inks[: rng.integers(1, 3)], np.indices(sheet.shape[:2]), strict=False
            ):
                period = rng.integers(5, 40)
                stripes = lines % period < period * rng.uniform(0.2, 0.6)
                sheet[stripes] = sheet[stripes] // 3 + np.array(ink, np.uint8) // 3 * 2
        if kind == "sign":
            step = int(rng.integers(12, 60))
            for baseline in range(step, _SOURCE, step):
                text, ink = "".join(rng.choice(_SIGN_LETTERS, 12)), inks[rng.choice([0, 0, 1])]
                font, weight = int(rng.integers(0, 7)), int(rng.integers(1, 2 + step // 10))
                cv2.putText(sheet, text, (4, baseline), font, step / 32, ink, weight, cv2.LINE_AA)
        return sheet


def _noise(rng: Generator) -> np.ndarray:
    cells = int(_SOURCE / np.exp(rng.uniform(0, 1.5)))
    noise = rng.integers(0, 256, (cells, cells, rng.choice([1, 3, 3])), np.uint8)
    noise = np.where(noise > 127, np.uint8(255), 0) if rng.random() < 0.3 else noise
    how = rng.choice([cv2.INTER_NEAREST, cv2.INTER_CUBIC])
    return cv2.resize(noise * np.ones(3, np.uint8), (_SOURCE, _SOURCE), None, 0, 0, how)


def _recoloured(
    rgb: np.ndarray,
    rng: Generator,
    contrasts: tuple[float, float],
    saturations: tuple[float, float],
) -> np.ndarray:
    contrast, saturation = rng.uniform(*contrasts), rng.uniform(*saturations)
    mix = (np.eye(3) * saturation + (1 - saturation) / 3) * contrast
    mix = rng.permutation(mix) if rng.random() < 0.3 else mix
    shift = 115 * (1 - contrast) + rng.normal(0, 12) + rng.normal(0, 5, 3)
    return cv2.transform(np.ascontiguousarray(rgb), np.column_stack([mix, shift]))


def _relit(picture: np.ndarray, rng: Generator) -> np.ndarray:
    """In uneven light, and perhaps out of focus."""
    picture = np.ascontiguousarray(picture)
    if rng.random() < 0.4:
        light = rng.uniform(0.55, 1.15) + rng.normal(0, 0.12, (3, 3, 1)) + rng.normal(0, 0.03, 3)
        light = cv2.resize(light.astype(np.float32), picture.shape[1::-1])
        picture = cv2.multiply(picture, light, dtype=cv2.CV_8U)
    return (
        cv2.GaussianBlur(picture, (0, 0), rng.uniform(0.4, 1.5)) if rng.random() < 0.15 else picture
    )


def _placed(picture: np.ndarray, plain: bool, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Its colours and its opacity (0-1) in the crop."""
    side = int(np.exp(rng.triangular(*np.log([_SIDES[0], 75, _SIDES[1]]))))
    how = cv2.INTER_AREA if side < len(picture) and rng.random() < 0.8 else cv2.INTER_LINEAR
    picture = cv2.resize(np.ascontiguousarray(picture), (side, side), None, 0, 0, how)
    alpha, own = np.ones((side, side), np.float32), (SQUARE + 0.5) * side
    corners = own - side // 2
    if not plain and rng.random() < 0.65:
        outline = rng.choice([*OUTLINES, "square", "square"])
        alpha = opacity((side, side), outline, rng.uniform(0, 0.3) * (rng.random() < 0.5))
        angle = rng.normal(0, 0.35) if rng.random() < 0.8 else rng.uniform(0, 7)
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        corners = (corners * rng.uniform(0.7, 1.3, 2) + rng.normal(0, 0.05 * side, (4, 2))) @ turn
    corners = corners + rng.integers(0, SIDE, 2)
    matrix = cv2.getPerspectiveTransform(own.astype(np.float32), corners.astype(np.float32))
    colours = cv2.warpPerspective(picture, matrix, (SIDE, SIDE), borderMode=cv2.BORDER_REPLICATE)
    alpha = cv2.warpPerspective(alpha, matrix, (SIDE, SIDE))
    if not plain and rng.random() < 0.15:  # something stands in front
        left, top = (corners.mean(axis=0) + rng.uniform(-0.6, 0.2, 2) * side).clip(0).astype(int)
        width, height = (rng.uniform((0.1, 0.3), (0.5, 1)) * side).astype(int)
        alpha[top : top + height, left : left + width] = 0
    return colours, alpha


def _photographed(rgb: np.ndarray, rng: Generator) -> np.ndarray:
    if rng.random() < 0.1:
        rgb = cv2.GaussianBlur(rgb, (0, 0), rng.uniform(0.4, 1.1))
    if rng.random() < 0.2:
        grain = rng.standard_normal(rgb.shape, np.float32) * rng.uniform(1, 9)
        rgb = cv2.add(rgb, grain, dtype=cv2.CV_8U)
    if rng.random() < 0.25:
        quality = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(35, 96))]
        rgb = cv2.imdecode(cv2.imencode(".jpg", rgb, quality)[1], cv2.IMREAD_COLOR)
    return rgb
