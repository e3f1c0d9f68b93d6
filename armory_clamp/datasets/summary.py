"""Saying what was read, so that a wrong class, unit or camera shows at a glance."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from armory_clamp._support.sampling import spread
from armory_clamp.classes import find_label
from armory_clamp.datasets.folder import FrameFolder
from armory_clamp.datasets.formats.base import WHOLE
from armory_clamp.datasets.selection import Selection
from armory_clamp.depth import Depth
from armory_clamp.frame import Frame

_MOST_CLASSES = 8
_SAMPLE = 6  # frames whose people are measured
_FEWEST_PEOPLE = 5
_PERSON_METRES = 1.7


def describe_data(data: Selection | FrameFolder) -> str:
    """Lines on the frames, labels, objects, depth and camera of `data`."""
    source, indices = (
        (data.source, data.indices) if isinstance(data, Selection) else (data, range(len(data)))
    )
    first, lines = source[indices[0]], {}
    if isinstance(source, FrameFolder):
        part = source.part(indices)
        scenes, counts = len(set(part.scene_groups())), Counter(part.class_counts())
        regions, lines["Labels"] = part.region_count(), _labels(part)
    else:
        frames = (source[index] for index in indices)
        seen = [(frame.scene or frame.name, frame.objects, frame.crowds) for frame in frames]
        scenes = len({scene for scene, _, _ in seen})
        labels = (label for _, objects, _ in seen for label in objects.labels.tolist())
        counts = Counter(source.classes[label] for label in labels if label in source.classes)
        regions = sum(len(crowds.labels) for _, _, crowds in seen)
    height, width = first.rgb.shape[:2]
    frames_line = f"{len(indices)} in {_counted(scenes, 'scene')}; the first is {width}x{height}"
    lines = {"Frames": frames_line, **lines, "Objects": _objects(+counts, regions), "Depth": "none"}
    if first.depth:
        lines["Depth"] = _distances(first.depth)
        if first.depth.focal:
            lines["Camera"] = f"known: {_lens(first.depth.focal, width)}"
        else:
            lines["Camera"] = _unknown_camera(
                [source[indices[position]] for position in spread(len(indices), _SAMPLE)]
            )
    return "\n".join(f"{title + ':':<10}{text}" for title, text in lines.items())


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _labels(folder: FrameFolder) -> str:
    if not folder.label_source:
        return "none"
    split = f"; the split {folder.split}, of {', '.join(folder.splits)}" * (folder.split != WHOLE)
    return f"{folder.label_format}, from {folder.label_source}{split}"


def _objects(counts: Counter[str], regions: int) -> str:
    shown = dict(counts if len(counts) <= _MOST_CLASSES else counts.most_common(_MOST_CLASSES - 2))
    text = ", ".join(f"{count} {name}" for name, count in shown.items()) or "none"
    if len(shown) < len(counts):
        rest = counts.total() - sum(shown.values())
        text += f", and {rest} of {len(counts) - len(shown)} other classes"
    return f"{text}; {_counted(regions, 'ignored region')}" if regions else text


def _distances(depth: Depth) -> str:
    measured = depth.measured()
    if not measured.any():
        return f"{depth.encoding}; the first frame's is all holes"
    near, middle = np.quantile(depth.metres()[measured], [0.01, 0.5])
    return (
        f"{depth.encoding}; in the first frame from {near:.4g} m, and half within {middle:.4g} m; "
        f"{1 - measured.mean():.0%} is sky or unknown"
    )


def _lens(focal: float, width: int) -> str:
    degrees = math.degrees(2 * math.atan(width / 2 / focal))
    return f"a focal length of {focal:.0f} px, {degrees:.0f} degrees across"


def _unknown_camera(frames: Sequence[Frame]) -> str:
    height, width = frames[0].rgb.shape[:2]
    assumed = math.sqrt(width * height * 4 / 3)  # the width of a 4:3 frame of as many pixels
    text = f"assumed: {_lens(assumed, width)}"
    estimates = [focal for frame in frames for focal in _focals_from_people(frame)]
    if len(estimates) >= _FEWEST_PEOPLE:
        # Children, and people who sit or are partly hidden, all err low.
        text += f"; estimated from people's heights, it is {np.quantile(estimates, 0.7):.0f} px"
    return f"{text}. Give it with --fov or --focal"


def _focals_from_people(frame: Frame) -> list[float]:
    """The focal length at which each labelled person would be of average height."""
    if frame.depth is None:
        return []
    is_person = frame.objects.labels == find_label("pedestrian", frame.classes)
    metres, measured, found = frame.depth.metres(), frame.depth.measured(), []
    for left, top, right, bottom in frame.objects.boxes[is_person].tolist():
        chest = int((2 * top + bottom) / 3), int((left + right) / 2)
        if measured[chest]:
            found.append((bottom - top) * float(metres[chest]) / _PERSON_METRES)
    return found
