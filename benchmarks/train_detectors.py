"""A small RetinaNet and an Ultralytics YOLO, trained briefly so that there is something to attack.

    python -m benchmarks.train_detectors retinanet data/carla-rgb/train retinanet.safetensors
    python -m benchmarks.train_detectors yolo data/carla-rgb/train yolo.safetensors

Load them as `benchmarks.train_detectors.retinanet` and `.yolo`, with those files as their weights.
"""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchvision.models.detection import RetinaNet
from torchvision.ops import box_convert

from armory_clamp._support.devices import chosen_device
from armory_clamp.datasets import FrameFolder
from armory_clamp.frame import Frame, Objects
from armory_clamp.models.checkpoints import load_checkpoint
from armory_clamp.models.compact import compact_faster_rcnn
from armory_clamp.models.crops import random_crop
from armory_clamp.models.families.ultralytics_import import ultralytics_tasks
from armory_clamp.models.weights import BUNDLED, load_weights

CLASSES = {2: "vehicle", 3: "traffic_light"}  # the training frames hold no pedestrians
_SIDE = 256
Batch = tuple[Tensor, list[Objects]]


def retinanet(weights_path: str | None = None) -> RetinaNet:
    """On the bundled detector's backbone, pyramid and anchors, at the frames' own size."""
    donor = compact_faster_rcnn(use_depth=False)
    load_weights(donor, BUNDLED)
    anchors = donor.rpn.anchor_generator
    model = RetinaNet(donor.backbone, max(CLASSES) + 1, anchor_generator=anchors)
    model.transform, model.classes = donor.transform, CLASSES
    for head in (model.head.classification_head, model.head.regression_head):
        head.conv = head.conv[:2]  # all four, at stride 4, would cost as much as the backbone
    if weights_path:
        load_checkpoint(model, Path(weights_path))
    return model


def yolo(weights_path: str | None = None) -> nn.Module:
    """YOLO11n, which starts from random weights."""
    model = ultralytics_tasks().DetectionModel("yolo11n.yaml", nc=len(CLASSES), verbose=False)
    model.names = dict(enumerate(CLASSES.values()))
    if weights_path:
        load_checkpoint(model, Path(weights_path))
    return model


def _retinanet_loss(model: Any, images: Tensor, truths: list[Objects]) -> Tensor:
    targets = [
        {key: torch.as_tensor(value, device=images.device) for key, value in vars(each).items()}
        for each in truths
    ]
    return torch.stack(list(model(images, targets).values())).sum()


def _yolo_loss(model: Any, images: Tensor, truths: list[Objects]) -> Tensor:
    if not hasattr(model, "args"):  # the weights of its loss's terms
        model.args = import_module("ultralytics.cfg").get_cfg()
    boxes = images.new_tensor(np.vstack([each.boxes for each in truths]))
    labels = np.hstack([each.labels for each in truths])
    owners = np.repeat(range(len(truths)), [len(each.labels) for each in truths])
    batch = {
        "img": images,
        "bboxes": box_convert(boxes, "xyxy", "cxcywh") / _SIDE,
        "cls": images.new_tensor(np.searchsorted(list(CLASSES), labels)),
        "batch_idx": images.new_tensor(owners),
    }
    return model.loss(batch)[0].sum() / len(images)


# The builder, the loss, the crops in a batch and the learning rate.
_RECIPES: dict[str, tuple[Callable[[], nn.Module], Callable[..., Tensor], int, float]] = {
    "retinanet": (retinanet, _retinanet_loss, 8, 1e-3),
    "yolo": (yolo, _yolo_loss, 12, 2e-3),
}


class _Crops(IterableDataset[Batch]):
    def __init__(self, frames: Sequence[Frame], count: int) -> None:
        self.frames, self.count = frames, count

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        rng = np.random.default_rng(worker.id if worker else 0)
        while True:
            chosen = rng.integers(len(self.frames), size=self.count)
            crops = [random_crop(self.frames[index], _SIDE, rng) for index in chosen]
            levels = np.stack([(crop[..., :3] * 255 + 0.5).astype(np.uint8) for crop, _ in crops])
            yield torch.from_numpy(levels), [objects for _, objects in crops]


def train(name: str, folder: Path, seconds: float, workers: int) -> nn.Module:
    """The learning rate follows the clock, so a run ends on time on any machine."""
    build, loss_of, count, learning_rate = _RECIPES[name]
    torch.manual_seed(0)
    device, crops = chosen_device("gpu"), _Crops(list(FrameFolder(folder)), count)
    batches = iter(DataLoader(crops, batch_size=None, num_workers=workers))
    model = build().to(device, memory_format=torch.channels_last).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(trained, weight_decay=0.05, fused=True)
    start = time.monotonic()
    for step, (levels, truths) in enumerate(batches):
        if (done := (time.monotonic() - start) / seconds) >= 1:
            break
        share = min((step + 1) / 100, (1 + np.cos(np.pi * done)) / 2)
        optimiser.param_groups[0]["lr"] = learning_rate * float(share)
        with torch.autocast(device.type, torch.bfloat16):
            loss = loss_of(model, levels.to(device).permute(0, 3, 1, 2) / 255, truths)
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(trained, 10.0)
        optimiser.step()
        if step % 200 == 0:
            print(f"{name}: step {step}, {done:.0%} of the time, loss {loss:.3f}", flush=True)
    print(f"{name}: {step} steps of {count} crops on {device}")
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small detector of vehicles and lights.")
    parser.add_argument("name", choices=_RECIPES)
    parser.add_argument("folder", type=Path, help="training frames, with CARLA's labels")
    parser.add_argument("weights", type=Path, help="the .safetensors file to write")
    parser.add_argument("--seconds", type=float, default=200, help="how long to train")
    parser.add_argument("--workers", type=int, default=4, help="processes that cut crops")
    given = parser.parse_args()
    state = train(given.name, given.folder, given.seconds, given.workers).state_dict()
    halved = {key: each.half() if each.is_floating_point() else each for key, each in state.items()}
    save_file({key: each.cpu().contiguous() for key, each in halved.items()}, given.weights)


if __name__ == "__main__":
    main()
