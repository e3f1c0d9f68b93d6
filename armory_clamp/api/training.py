"""Training a defense's mask against attacks on the mask as it then is."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator

from armory_clamp._support.devices import private_copy
from armory_clamp._support.processes import Processes
from armory_clamp._support.seeds import child_seed
from armory_clamp._support.threads import cores
from armory_clamp.attacks.population import SIDE, Population, Temper
from armory_clamp.attacks.sparring import patch_in_one_frame
from armory_clamp.datasets.base import Relabelled
from armory_clamp.datasets.pasting import PastedCrops
from armory_clamp.datasets.patch_bank import SINGLE, UNIVERSAL, PatchBank
from armory_clamp.defenses import Defense
from armory_clamp.defenses.defended import Defended
from armory_clamp.evaluation.setup import matched
from armory_clamp.models.mask.network import Segmenter
from armory_clamp.models.mask.training import SegmenterTraining, set_threshold
from armory_clamp.models.weights import restored, save_weights

_FALSE_ALARMS = 0.002  # the share of the held-out frames that may pass the threshold
_ROOMY = 100  # pixels: a box's diagonal, on which a patch can do harm
_FRAMES_PER_PATCH = 200
_HARMFUL = 0.03  # as `Population` measures it; that costs about a tenth of the AP
_GATHERED_EVERY, _LIFE = 20, 1200  # steps; the second is a mean

MakeDefense = Callable[[Path, float], Defense]  # from a weights file and a threshold


@dataclass(frozen=True)
class Schedule:
    """Each of the `steps` takes so many new `crops`, and moves a `population` of patches.

    `rounds` of so many `attacks` on single frames are spread evenly among them.
    """

    steps: int
    learning_rate: float
    rounds: int = 8
    attacks: int = 30
    population: int = 2
    crops: int = 3
    seed: int = 0


def train_mask(
    kind: type[Segmenter],
    defense: MakeDefense,
    crops: PastedCrops,
    detectors: Sequence[Defended],
    schedule: Schedule,
    output: Path,
    patch_folder: Path | None = None,
    start: Path | None = None,
) -> Iterator[float]:
    """Write a segmenter to `output` at each round, and yield the loss of each step.

    defense: makes the defense to attack.
    detectors: the one to attack in each source of `crops`.
    patch_folder: has patches to learn from, and gets those that the attacks make.
    """
    torch.manual_seed(schedule.seed)
    rng = np.random.default_rng(schedule.seed)
    network = restored(kind, start, kind.kind) if start else kind()
    training = SegmenterTraining(network, schedule.steps, schedule.learning_rate)
    bank, held_out = PatchBank(patch_folder, rng), crops.held_out()

    def save() -> Path:
        final = copy.deepcopy(network)
        set_threshold(final, held_out, _FALSE_ALARMS)
        save_weights(final, None, output, {k: str(v) for k, v in vars(schedule).items()}, kind.kind)
        return output

    # While a GPU trains, the cores paste crops and attack single frames.
    spare = max(cores() - 2, 0) if training.device.type == "cuda" else 0
    sparring = _Sparring(crops, private_copy(detectors, torch.device("cpu")), defense)
    with (
        closing(Processes(crops, spare // 3)) as pasters,
        closing(Processes(sparring, spare - spare // 3)) as attackers,
    ):
        populations = list(_populations(crops, detectors, schedule.population, bank, rng))
        rounds = {schedule.steps * number // schedule.rounds for number in range(schedule.rounds)}
        batches: deque[Future[np.ndarray]] = deque()
        attacks: list[Future[np.ndarray | None]] = []
        for step in range(schedule.steps):
            if step in rounds:
                weights = save() if step or start else None
                for _ in range(schedule.attacks):
                    earlier = bank.draw(1, SINGLE)
                    attacks.append(attackers.submit(_spar, weights, earlier, child_seed(rng)))
            for attack in [each for each in attacks if each.done()]:
                attacks.remove(attack)
                if (patch := attack.result()) is not None:
                    bank.add(patch, SINGLE, is_finished=True)
            for population in populations:
                population.step(network)
                if step % _GATHERED_EVERY == _GATHERED_EVERY - 1:
                    _gather(population, crops, bank, rng)
            while len(batches) <= 2 * pasters.count:
                order = schedule.crops, bank.draw(schedule.crops), child_seed(rng)
                batches.append(pasters.submit(PastedCrops.batch, *order))
            yield training.step(batches.popleft().result())
    save()


@dataclass(frozen=True)
class _Sparring:
    crops: PastedCrops
    detectors: Sequence[Defended]
    defense: MakeDefense


def _spar(
    sparring: _Sparring, weights: Path | None, earlier: list[np.ndarray], seed: int
) -> np.ndarray | None:
    """One attack on one frame. It may go on from an `earlier` patch, or from a photo."""
    rng, crops = np.random.default_rng(seed), sparring.crops
    source = int(rng.integers(len(crops.sources)))
    detector, named, _ = matched(sparring.detectors[source], crops.sources[source])
    defenses = [sparring.defense(weights, rng.uniform(-3, 0))] if weights else []
    (frame,) = crops.training_frames(source, 1, rng)
    start = [None, *earlier, crops.photo(SIDE, rng), None][rng.integers(3 + len(earlier))]
    defended = Defended(detector.detector, defenses)
    return patch_in_one_frame(frame.with_classes(named.classes), defended, start, rng)


def _populations(
    crops: PastedCrops, detectors: Sequence[Defended], size: int, bank: PatchBank, rng: Generator
) -> Iterator[Population]:
    """One for each source whose commonest class has objects that are large enough."""
    for source, detector in enumerate(detectors if size else ()):
        named: Relabelled = matched(detector, crops.sources[source])[1]
        frames = crops.training_frames(source, _FRAMES_PER_PATCH, rng)
        labels = np.concatenate([f.with_classes(named.classes).objects.labels for f in frames])
        if not len(labels):
            continue
        commonest = named.classes[int(np.bincount(labels).argmax())]
        detector, named, _ = matched(detector, crops.sources[source], [commonest])
        frames = [frame.with_classes(named.classes) for frame in frames]
        boxes = np.vstack([frame.objects.boxes for frame in frames])
        if (np.hypot(*(boxes[:, 2:] - boxes[:, :2]).T) > _ROOMY).mean() > 1 / 3:
            population = Population(frames, detector.detector, size, rng)
            for index in range(size):
                _restart(population, index, crops, bank, rng)
            yield population


def _gather(population: Population, crops: PastedCrops, bank: PatchBank, rng: Generator) -> None:
    """Bank the patches that do harm, as they now are, and begin a few anew."""
    harms = population.harm.tolist()
    for index, picture in enumerate(population.pictures()):
        is_finished = rng.random() < _GATHERED_EVERY / _LIFE
        if harms[index] > _HARMFUL:
            bank.add(picture.copy(), UNIVERSAL, is_finished)
        if is_finished:
            _restart(population, index, crops, bank, rng)


def _restart(
    population: Population, index: int, crops: PastedCrops, bank: PatchBank, rng: Generator
) -> None:
    starts = [None, None, crops.photo(SIDE, rng), *bank.draw(3, UNIVERSAL)]
    population.restart(index, starts[rng.integers(len(starts))], Temper.any(rng))
