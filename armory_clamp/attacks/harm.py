"""What a patch does to mAP, judged from one frame."""

import numpy as np
from scipy.special import expit, logit

from armory_clamp.metrics import CONFIDENT, FrameScore

_SOFTNESS = 0.7  # in logits, so that a box on its way up already counts a little


class Harm:
    """Like a frame's `damage`, but a false box counts only as far as it outranks true ones.

    `clean` is the frame's score without a patch, and `classes` how many are scored.
    """

    def __init__(self, clean: FrameScore, classes: int) -> None:
        self._true = _logits(np.append(clean.scores[clean.hits], CONFIDENT))
        self._objects = len(clean.object_labels) + 1
        self._per_class = max(2, self._objects / classes)
        self._found = self._ranks(clean)[clean.hits].sum()
        self._unpatched = self._total(clean)

    def __call__(self, score: FrameScore) -> float:
        """In false boxes that outrank every true one. Each further one of a class counts less."""
        return self._total(score) - self._unpatched

    def _total(self, score: FrameScore) -> float:
        ranks = self._ranks(score)
        false = np.bincount(score.labels[~score.hits], ranks[~score.hits])
        false = self._per_class * np.log1p(false / self._per_class).sum()
        recall = (ranks[score.hits].sum() + 0.5) / (self._found + 0.5)
        return float((self._objects + false) / recall)

    def _ranks(self, score: FrameScore) -> np.ndarray:
        """For each detection, the share of the clean frame's true ones that it outranks."""
        return expit((_logits(score.scores)[:, None] - self._true) / _SOFTNESS).mean(axis=1)


def _logits(scores: np.ndarray) -> np.ndarray:
    return logit(scores.astype(np.float64).clip(1e-7, 1 - 1e-7))
