"""Which outputs of a sliding window read which inputs."""

from dataclasses import dataclass

from armory_clamp.models.windowed.window import Box

Pair = tuple[int, int]


@dataclass(frozen=True)
class Kernel:
    """The geometry of a sliding window, as (rows, columns)."""

    size: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)

    def reached(self, box: Box, limit: Pair) -> Box:
        """The outputs, of `limit` in all, that read an input in `box`."""
        starts, ends = [], []
        for axis in (0, 1):
            stride, padding = self.stride[axis], self.padding[axis]
            starts.append(max(0, (box[axis] + padding - self._span(axis)) // stride + 1))
            ends.append(min(limit[axis], (box[axis + 2] - 1 + padding) // stride + 1))
        return Box(*starts, *ends)

    def read_by(self, box: Box) -> Box:
        """The inputs, padding included, that the outputs in `box` read."""
        starts = [box[axis] * self.stride[axis] - self.padding[axis] for axis in (0, 1)]
        ends = [
            (box[axis + 2] - 1) * self.stride[axis] - self.padding[axis] + self._span(axis)
            for axis in (0, 1)
        ]
        return Box(*starts, *ends)

    def _span(self, axis: int) -> int:
        return (self.size[axis] - 1) * self.dilation[axis] + 1
