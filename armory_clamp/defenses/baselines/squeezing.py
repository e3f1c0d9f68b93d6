"""ART's input transformations, on RGB alone."""

from art.defences import preprocessor as art
from art.defences.preprocessor.preprocessor import Preprocessor

from armory_clamp.defenses.adapt import as_defense
from armory_clamp.defenses.art import PreprocessorDefense
from armory_clamp.defenses.view import View

_RANGE = (0.0, 1.0)


class OnRGB(PreprocessorDefense):
    """Any ART preprocessor on the RGB of a frame, with its depth passed through."""

    def __init__(self, defense: Preprocessor) -> None:
        super().__init__()
        self.defense = as_defense(defense)

    def pixels(self, view: View) -> View:
        return self.defense.preprocess(view)


class JPEG(OnRGB):
    """JPEG compression at a `quality` of 1-100."""

    is_deterministic = True

    def __init__(self, quality: int = 50) -> None:
        super().__init__(art.JpegCompression(_RANGE, quality, channels_first=False))


class BitDepth(OnRGB):
    """Rounds each channel to so many `bits`."""

    is_deterministic = True

    def __init__(self, bits: int = 4) -> None:
        super().__init__(art.FeatureSqueezing(_RANGE, bits))


class MedianSmoothing(OnRGB):
    """A median filter of `window` pixels each way."""

    is_deterministic = True

    def __init__(self, window: int = 3) -> None:
        super().__init__(art.SpatialSmoothing(window, channels_first=False))


class GaussianNoise(OnRGB):
    """Adds noise with a deviation of `sigma`, on a scale of 0-1."""

    def __init__(self, sigma: float = 0.03) -> None:
        always = {"augmentation": False, "apply_fit": False, "apply_predict": True}
        super().__init__(art.GaussianAugmentation(sigma, clip_values=_RANGE, **always))
