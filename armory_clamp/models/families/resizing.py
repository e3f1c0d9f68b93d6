"""Fitting a frame into a network's input, and mapping boxes between the two."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor
from torch.nn import functional

from armory_clamp.models.windowed.window import Box

Size = tuple[int, int]  # height and width


@dataclass(frozen=True)
class Resize:
    """A frame of size `frame`, scaled to `scaled`, with its corner at `corner` of a `canvas`."""

    frame: Size
    scaled: Size
    canvas: Size
    corner: tuple[int, int] = (0, 0)  # top and left

    @classmethod
    def stretch(cls, frame: Size, size: Size) -> Self:
        """Filling `size`, whatever that does to the proportions."""
        return cls(frame, size, size)

    @classmethod
    def centred(cls, frame: Size, scaled: Size, canvas: Size) -> Self:
        """A letterbox. Where the margin is odd, the extra pixel is below or on the right."""
        top, left = ((outer - inner) // 2 for inner, outer in zip(scaled, canvas, strict=True))
        return cls(frame, scaled, canvas, (top, left))

    def scale(self, x: Tensor, mode: str = "bilinear", antialias: bool = False) -> Tensor:
        """A 1xCxHxW frame at the scaled size. The options are those of torch's `interpolate`."""
        if self.scaled == self.frame:
            return x
        return functional.interpolate(x, self.scaled, mode=mode, antialias=antialias)

    def pad(self, scaled: Tensor, fill: float) -> Tensor:
        """The scaled frame on a canvas of the value `fill`."""
        if self.canvas == self.scaled:
            return scaled
        top, left = self.corner
        bottom, right = (self.canvas[i] - self.scaled[i] - self.corner[i] for i in range(2))
        return functional.pad(scaled, (left, right, top, bottom), value=fill)

    def to_frame(self, boxes: Tensor) -> Tensor:
        """Nx4 boxes (x1, y1, x2, y2) on the canvas, in the frame's pixels."""
        return (boxes - xyxy(self.corner, boxes)) * self._frame_pixels(boxes)

    def to_canvas(self, boxes: Tensor) -> Tensor:
        """The inverse of `to_frame`."""
        return boxes / self._frame_pixels(boxes) + xyxy(self.corner, boxes)

    def reach(self, box: Box) -> Box:
        """The pixels of the canvas that those in `box` of the frame can influence."""
        margin = 0 if self.scaled == self.frame else 3  # for the widest filter, on either side
        zoom = [scaled / length for scaled, length in zip(self.scaled, self.frame, strict=True)]
        edges = zip(box.grown(margin), zoom * 2, self.corner * 2, strict=True)
        return Box(*(round(edge * factor) + start for edge, factor, start in edges)).grown(margin)

    def _frame_pixels(self, like: Tensor) -> Tensor:
        return xyxy(self.frame, like) / xyxy(self.scaled, like)


def size_of(x: Tensor) -> Size:
    """The height and width of a 1xCxHxW frame."""
    return x.shape[2], x.shape[3]


def xyxy(size: Size, like: Tensor) -> Tensor:
    """A height and width as four values to multiply boxes by, on the device of `like`."""
    return like.new_tensor([size[1], size[0]] * 2)


def rounded_up(size: Size, multiple: int) -> Size:
    """The least size that holds `size`, and whose sides divide by `multiple`."""
    return size[0] + -size[0] % multiple, size[1] + -size[1] % multiple
