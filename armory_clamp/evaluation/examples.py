"""Pictures of a study's worst frames, to keep beside its results."""

from collections.abc import Iterator
from itertools import zip_longest

import cv2
import numpy as np

from armory_clamp._support.files import encoded
from armory_clamp.constraints.pipeline import ALL
from armory_clamp.evaluation.records import Record
from armory_clamp.evaluation.study import Study
from armory_clamp.evaluation.study_results import CLEAN, NONE, Example, Picture, StudyResults
from armory_clamp.frame import Objects
from armory_clamp.metrics import CONFIDENT

# These three bound the report's size, however many frames there are.
_MOST_EXAMPLES = 12
_PER_VERDICT = 3
_LONGEST_SIDE = 640

_TRUTH = (255, 255, 255)
_CLASS_COLOURS = [(255, 90, 90), (70, 180, 255), (255, 215, 0), (90, 230, 120), (255, 150, 40)]
_MASK = (255, 0, 255)


def with_examples(study: Study, results: StudyResults) -> tuple[StudyResults, dict[str, bytes]]:
    """A finished study's results with their `examples`, and the picture files that those name."""
    patches = enumerate(study.universal_patches(), start=1)
    files = {f"pictures/universal-{number}.png": encoded(patch) for number, patch in patches}
    verdicts = [v for v in results.verdicts if v.defense != NONE] or results.verdicts
    verdicts = sorted(verdicts, key=lambda verdict: verdict.within is not None)
    ranked = [
        [
            (verdict.defense, *frame)
            for frame in study.aggregator.worst_frames(verdict)[:_PER_VERDICT]
        ]
        for verdict in verdicts
    ]
    # Every verdict gets a picture before any gets a second.
    in_turn = (each for rank in zip_longest(*ranked) for each in rank if each)
    chosen = list(dict.fromkeys(in_turn))[:_MOST_EXAMPLES]
    examples = []
    for number, (defense, index, attack, damage) in enumerate(chosen, start=1):
        pictures = []
        for part, (caption, rgb) in enumerate(_pictures(study, index, defense, attack), start=1):
            pictures.append(Picture(caption=caption, file=f"pictures/{number}-{part}.jpg"))
            files[pictures[-1].file] = encoded(rgb, ".jpg", quality=80)
        name = study.frames[index].name
        examples.append(
            Example(defense=defense, attack=attack, frame=name, damage=damage, pictures=pictures)
        )
    return results.model_copy(update={"examples": examples}), files


def _pictures(
    study: Study, index: int, defense: str, attack: str
) -> Iterator[tuple[str, np.ndarray]]:
    frame = study.frames[index]
    clean, attacked = (study.stored(index, defense, name) for name in (CLEAN, attack))
    if not (clean and attacked):
        return
    levels = attacked.patch.on(frame.levels())
    defended, masks = study.evaluator.explain(frame, defense, attack, attacked)
    yield "Clean", _with_boxes(frame.rgb, frame.objects, clean)
    yield "Patched", _with_boxes(levels[..., :3], frame.objects, None)
    yield "Defended", _with_boxes(defended, frame.objects, attacked)
    for kind, mask in masks.items():
        if kind == ALL and (len(masks) > 1 or not mask.any()):
            continue
        tinted = np.where(mask[..., None], _MASK, levels[..., :3] // 2).astype(np.uint8)
        yield f"{kind}: {mask.sum():,} pixels", _with_boxes(tinted, Objects(), None)


def _with_boxes(rgb: np.ndarray, objects: Objects, record: Record | None) -> np.ndarray:
    scale = min(1, _LONGEST_SIDE / max(rgb.shape))
    picture = cv2.resize(np.ascontiguousarray(rgb), None, None, scale, scale, cv2.INTER_AREA)
    boxes = [(box, _TRUTH) for box in objects.boxes]
    if record:
        found = zip(record.boxes, record.labels, record.scores, strict=True)
        boxes += [(b, _colour(k)) for b, k, score in found if score > CONFIDENT]
    for box, colour in boxes:
        left, top, right, bottom = (round(edge * scale) for edge in box)
        cv2.rectangle(picture, (left, top), (right, bottom), colour)
    return picture


def _colour(label: int) -> tuple[int, int, int]:
    return _CLASS_COLOURS[(label - 1) % len(_CLASS_COLOURS)]
