"""Data set functions, as a stock Armory scenario calls them. Their labels are CARLA's."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from armory.data.datasets import ArmoryDataGenerator

from armory_clamp.classes import CARLA, is_carla
from armory_clamp.datasets.selection import DEFAULT_SPLIT
from armory_clamp.evaluation.loading import open_dataset
from armory_clamp.frame import Frame
from armory_clamp.plugin.host import armorys_host

Batch = tuple[np.ndarray, Any]


class FrameBatches(ArmoryDataGenerator):
    """One of our data sets, one frame per batch, in the form of Armory's CARLA data sets."""

    def __init__(
        self,
        name: str,
        split: str = DEFAULT_SPLIT,
        epochs: int = 1,
        shuffle_files: bool = False,
        **settings: Any,
    ) -> None:
        frames = open_dataset({"name": name} | settings, split, armorys_host())

        def batches() -> Iterator[Batch]:
            rng, count = np.random.default_rng(0), len(frames)
            for _ in range(epochs):
                for at in rng.permutation(count).tolist() if shuffle_files else range(count):
                    frame = (
                        frames[at] if is_carla(frames.classes) else frames[at].with_classes(CARLA)
                    )
                    yield batch_of(frame, frames.indices[at])

        super().__init__(batches(), len(frames), epochs, batch_size=1)


def coco_folder(**settings: Any) -> FrameBatches:
    """The labelled frames under `path`, in any format."""
    return FrameBatches("coco_folder", **settings)


def synthetic_streets(**settings: Any) -> FrameBatches:
    """Seeded synthetic scenes, which need no download."""
    return FrameBatches("synthetic_streets", **settings)


def official_release(**settings: Any) -> FrameBatches:
    """One of Armory's CARLA releases, from its archive."""
    return FrameBatches("official_release", **settings)


def batch_of(frame: Frame, index: int) -> Batch:
    """1xHxWxC pixels in 0-1, with the labels and, if the frame has a site, its metadata."""
    labels = {
        "boxes": frame.objects.boxes,
        "labels": frame.objects.labels,
        # Armory's exporter reads the first id, also in a frame without objects.
        "image_id": np.full(max(1, len(frame.objects.labels)), index),
    }
    return frame.as_input()[None], (labels, frame.site.to_metadata()) if frame.site else [labels]
