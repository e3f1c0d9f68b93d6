"""Local Gradient Smoothing (Naseer et al., 2019)."""

from torch import Tensor
from torch.nn import functional

from armory_clamp._support.errors import InputError
from armory_clamp.defenses.art import PreprocessorDefense
from armory_clamp.defenses.view import View


class LocalGradientSmoothing(PreprocessorDefense):
    """Darkens pixels by their image gradient, in blocks where it is high.

    Backward, the choice of blocks and the frame's largest gradient count as constants.
    """

    is_deterministic = True

    def __init__(
        self, block: int = 15, overlap: int = 5, threshold: float = 0.1, strength: float = 2.3
    ) -> None:
        super().__init__()
        if not 0 <= overlap < block:
            raise InputError("LocalGradientSmoothing: overlap must be less than block")
        self.block, self.overlap = block, overlap
        self.threshold, self.strength = threshold, strength

    def pixels(self, view: View) -> Tensor:
        rgb = view.rgb
        grey = (rgb[:, :1] + rgb[:, 1:2] + rgb[:, 2:]) / 3
        down = functional.pad(grey.diff(dim=2), (0, 0, 0, 1))
        across = functional.pad(grey.diff(dim=3), (0, 1))
        slope = (down**2 + across**2 + 1e-12).sqrt()
        slope = slope / slope.detach().amax(dim=(2, 3), keepdim=True).clamp(min=1e-3)
        stride = self.block - self.overlap
        means = functional.avg_pool2d(slope.detach(), self.block, stride, ceil_mode=True)
        square = rgb.new_ones(1, 1, self.block, self.block)
        chosen = functional.conv_transpose2d((means > self.threshold).to(rgb), square, None, stride)
        chosen = chosen[..., : rgb.shape[2], : rgb.shape[3]] > 0.5
        return rgb * (1 - (self.strength * slope * chosen).clamp(max=1))
