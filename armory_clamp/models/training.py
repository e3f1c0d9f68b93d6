"""Training the compact detector from ImageNet weights."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

from armory_clamp.classes import Classes
from armory_clamp.datasets.base import Frames, Relabelled
from armory_clamp.frame import Frame
from armory_clamp.models.compact import compact_faster_rcnn
from armory_clamp.models.crops import degraded, random_crop
from armory_clamp.models.weights import load_weights

IMAGENET_WEIGHTS = "timm/resnet18.a1_in1k"
_FROZEN = ("conv1", "bn1", "layer1")
# (crops, side): small crops hold more objects per pixel; large ones fit a near vehicle.
_BATCHES = ((8, 160), (8, 160), (4, 224), (8, 160), (3, 320))
_CACHED_FRAMES = 2000


def imagenet_weights() -> dict[str, Tensor]:
    """ResNet-18's, from Hugging Face."""
    return load_file(hf_hub_download(IMAGENET_WEIGHTS, "model.safetensors"))


def train(
    sources: Sequence[Frames],
    shares: Sequence[float],
    classes: Classes,
    *,
    steps: int,
    learning_rate: float = 1e-3,
    start: Path | None = None,
    degrade: float = 0.0,
    prepare: Callable[[Frame], Frame] = lambda frame: frame,
    seed: int = 0,
    on_step: Callable[[float], None] = lambda loss: None,
) -> nn.Module:
    """Train on crops of `sources` in proportion to `shares`, from ImageNet or `start`.

    Their objects are matched to `classes` by name. `prepare` changes each frame before it is cut.
    """
    sources = [Relabelled(source, classes) for source in sources]
    torch.manual_seed(seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = compact_faster_rcnn(
        use_depth=True,
        classes=classes,
        rpn_pre_nms_top_n_train=100,
        rpn_post_nms_top_n_train=100,
        rpn_batch_size_per_image=128,
        box_batch_size_per_image=40,
        box_positive_fraction=0.35,
    )
    rgb = model.backbone.rgb
    if start:
        load_weights(model, start)
    else:
        resnet18 = imagenet_weights()
        rgb.load_state_dict({name: resnet18[name] for name in rgb.state_dict()})
    model.to(device, memory_format=torch.channels_last).train()
    for name in _FROZEN:
        rgb[name].eval().requires_grad_(False)

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, lr=learning_rate, weight_decay=0.05, fused=True)
    warm_up = max(1, steps // 25)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / warm_up, (1 + np.cos(np.pi * step / steps)) / 2)
    )
    batches = _batches(sources, shares, degrade, prepare, np.random.default_rng(seed), device)
    for _ in range(steps):
        loss = torch.stack(list(model(*next(batches)).values())).sum()
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(trained, 5.0)
        optimiser.step()
        schedule.step()
        on_step(loss.item())
    return model.eval()


def _batches(
    sources: Sequence[Frames],
    shares: Sequence[float],
    degrade: float,
    prepare: Callable[[Frame], Frame],
    rng: np.random.Generator,
    device: torch.device,
) -> Iterator[tuple[list[Tensor], list[dict[str, Tensor]]]]:
    @lru_cache(_CACHED_FRAMES)
    def frame(source: int, index: int) -> Frame:
        return prepare(sources[source][index])

    while True:
        for count, side in _BATCHES:
            images, targets = [], []
            for source in rng.choice(len(sources), count, p=np.divide(shares, sum(shares))):
                chosen = frame(source, rng.integers(len(sources[source])))
                crop, objects = random_crop(chosen, side, rng)
                if degrade and rng.random() < degrade:
                    crop[..., :3] = degraded(crop[..., :3], rng)
                images.append(torch.from_numpy(crop).permute(2, 0, 1).to(device))
                targets.append(
                    {
                        key: torch.from_numpy(value).to(device)
                        for key, value in vars(objects).items()
                    }
                )
            yield images, targets
