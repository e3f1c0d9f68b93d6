"""A z-buffer that draws textured rectangles as a level pinhole camera sees them."""

import cv2
import numpy as np

from armory_clamp.depth import FAR_METRES

Vector = tuple[float, float, float]  # metres: right, up from the ground, ahead
_NEAR_METRES = 0.5


class Canvas:
    """Colour, distance along the view axis, and the owner's number, for each pixel."""

    def __init__(self, backdrop: np.ndarray, camera_height: float, horizon: float) -> None:
        height, width = backdrop.shape[:2]
        self.rgb = backdrop
        self.metres = np.full((height, width), FAR_METRES, np.float32)
        self.owner = np.zeros((height, width), np.uint8)
        self._eye = np.array([0, camera_height, 0])
        self.focal = focal = float(width)
        self._camera = np.array([[focal, 0, width / 2], [0, -focal, horizon], [0, 0, 1]])

    def project(self, origin: Vector, across: Vector, down: Vector) -> np.ndarray:
        """The 4x2 pixel corners of a rectangle, from `origin` through `across` and `down`."""
        corners = self._to_image(origin, across, down) @ [[0, 1, 1, 0], [0, 0, 1, 1], [1] * 4]
        return (corners[:2] / np.maximum(corners[2], _NEAR_METRES)).T

    def draw(
        self, texture: np.ndarray, origin: Vector, across: Vector, down: Vector, owner: int = 0
    ) -> None:
        """Draw an RGBA `texture` with its top left at `origin`, wherever it is the nearest."""
        to_image = self._to_image(origin, across, down)
        corners = self.project(origin, across, down)
        size = self.metres.shape[::-1]
        left, top = np.clip(corners.min(axis=0), 0, size).astype(int)
        right, bottom = np.clip(corners.max(axis=0) + 1, 0, size).astype(int)
        if left >= right or top >= bottom or abs(np.linalg.det(to_image)) < 1e-6:
            return
        area = np.s_[top:bottom, left:right]
        y, x = (axis.astype(np.float32) for axis in np.ogrid[area])
        rows = np.linalg.inv(to_image).astype(np.float32)
        u, v, nearness = (a * x + (b * y + c) for a, b, c in rows)
        metres = 1 / np.maximum(nearness, np.float32(1e-6))
        u, v = u * metres, v * metres
        hit = (u >= 0) & (u <= 1) & (v >= 0) & (v <= 1) & (metres < self.metres[area])
        texel_x, texel_y = u * (texture.shape[1] - 1), v * (texture.shape[0] - 1)
        sampled = cv2.remap(texture, texel_x, texel_y, cv2.INTER_LINEAR)
        hit &= sampled[..., 3] > 127
        np.copyto(self.rgb[area], sampled[..., :3], where=hit[..., None])
        np.copyto(self.metres[area], metres, where=hit)
        np.copyto(self.owner[area], owner, where=hit)

    def _to_image(self, origin: Vector, across: Vector, down: Vector) -> np.ndarray:
        return self._camera @ np.column_stack([across, down, np.subtract(origin, self._eye)])
