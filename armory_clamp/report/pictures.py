"""Pictures of a study's worst frames, saved beside its results."""

from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

import cv2
import numpy as np

from armory_clamp._support.files import encoded, write_atomically, write_png
from armory_clamp.evaluation.records import Record
from armory_clamp.evaluation.study import StudyRun
from armory_clamp.evaluation.study_results import CLEAN, NONE, Example, Picture, StudyResults
from armory_clamp.frame import Objects
from armory_clamp.metrics import CONFIDENT

# These three bound the report's size, however many frames there are.
_MOST_EXAMPLES = 12
_PER_VERDICT = 3
_LONGEST_SIDE = 640

_TRUTH = (255, 255, 255)
_CLASS_COLOURS = {1: (255, 90, 90), 2: (70, 180, 255), 3: (255, 215, 0)}
_MASK = (255, 0, 255)


def save_pictures(study: StudyRun, results: StudyResults, folder: Path) -> list[Example]:
    for number, patch in enumerate(study.universal_patches(), start=1):
        write_png(folder / f"pictures/universal-{number}.png", patch)
    verdicts = [v for v in results.verdicts if v.defense != NONE] or results.verdicts
    ranked = [
        [(verdict.defense, *frame) for frame in study.tally.worst_frames(verdict)[:_PER_VERDICT]]
        for verdict in verdicts
    ]
    # Every verdict gets a picture before any gets a second.
    chosen = [each for rank in zip_longest(*ranked) for each in rank if each][:_MOST_EXAMPLES]
    examples = []
    for number, (defense, index, attack, damage) in enumerate(chosen, start=1):
        pictures = []
        for part, (caption, rgb) in enumerate(_pictures(study, index, defense, attack), start=1):
            pictures.append(Picture(caption=caption, file=f"pictures/{number}-{part}.jpg"))
            write_atomically(folder / pictures[-1].file, encoded(rgb, ".jpg", quality=80))
        name = study.frames[index].name
        examples.append(
            Example(defense=defense, attack=attack, frame=name, damage=damage, pictures=pictures)
        )
    return examples


def _pictures(
    study: StudyRun, index: int, defense: str, attack: str
) -> Iterator[tuple[str, np.ndarray]]:
    frame = study.frames[index]
    clean, attacked = (study.stored(index, defense, name) for name in (CLEAN, attack))
    if not (clean and attacked):
        return
    levels = attacked.patch.on(frame.levels())
    defended, masks = study.bench.explain(frame, defense, attack, levels)
    yield "Clean", _with_boxes(frame.rgb, frame.objects, clean)
    yield "Patched", _with_boxes(levels[..., :3], frame.objects, None)
    yield "Defended", _with_boxes(defended, frame.objects, attacked)
    for kind, mask in masks.items():
        tinted = np.where(mask[..., None], _MASK, levels[..., :3] // 2).astype(np.uint8)
        yield f"{kind}: {mask.sum():,} pixels", _with_boxes(tinted, Objects(), None)


def _with_boxes(rgb: np.ndarray, objects: Objects, record: Record | None) -> np.ndarray:
    scale = min(1, _LONGEST_SIDE / max(rgb.shape))
    picture = cv2.resize(np.ascontiguousarray(rgb), None, None, scale, scale, cv2.INTER_AREA)
    boxes = [(box, _TRUTH) for box in objects.boxes]
    if record:
        found = zip(record.boxes, record.labels, record.scores, strict=True)
        boxes += [(b, _CLASS_COLOURS.get(k, _TRUTH)) for b, k, score in found if score > CONFIDENT]
    for box, colour in boxes:
        left, top, right, bottom = (round(edge * scale) for edge in box)
        cv2.rectangle(picture, (left, top), (right, bottom), colour)
    return picture
