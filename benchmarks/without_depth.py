"""every defense without depth: on the people in coco128, and on the RGB of carla-rgbd/eval"""

import argparse
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import cv2

import armory_clamp as ac
from armory_clamp._support.files import write_png
from armory_clamp._support.sampling import spread
from armory_clamp.classes import find_label
from benchmarks import real_data

PUBLISHED = ("NutNet", "SAC", "Jedi", "ObjectSeeker")
ROWS = ("none", "default", *PUBLISHED, "LocalGradientSmoothing", "JPEG")
_ON_PEOPLE = {"on": "instances", "target": "person", "scale": 0.2}
_POSTERS = 6
_PAST = {"backward": "bypass"}
# The benchmark pastes its patches, so an attacker who skips the transformations is stronger.
_DIGITAL = _PAST | {"rotation": 0, "noise": 0, "brightness_shift": 0, "brightness_range": (1, 1)}
VARIANTS = {
    "evasion 1": {},
    "evasion 0.3": {"evasion": 0.3},
    "evasion 3": {"evasion": 3},
    "soft disc": {"evasion": 0.3, "outline": "disc", "feather": 0.2},
}
_RANKING = {"objective": "armory_clamp.attacks.ranking.Outranking"}


def _entry(name, clean_cost, lines):
    if name in ("none", "default"):
        return {"none": None, "default": "default"}[name]
    settings = {"clean_cost": clean_cost} if name in PUBLISHED else {}
    settings |= {"lines": lines} if name == "ObjectSeeker" else {}
    return {"module": "armory_clamp.baselines", "name": name, "kwargs": settings}


def _audit(
    detector, frames, rows, attacks, threats, clean_cost, recall=False, lines=10, **settings
):
    """By row: the mAP under each attack, the worst case of each threat, and milliseconds.

    With `recall`, also each attack's true positive rate.
    """
    defenses = {name: _entry(name, clean_cost, lines) for name in rows}
    attacks = {name: attack | {"against": list(rows)} for name, attack in attacks.items()}
    quietly = {"progress": False, "precheck": False}
    results = ac.audit(detector, frames, defenses, attacks, threats, **quietly, **settings).results
    figures = {name: {} for name in rows}
    for each in (*results.cells, *results.verdicts):
        title = getattr(each, "attack", None) or f"worst case of {each.threat}"
        figures.get(each.defense, {})[title] = each.metrics.map
    for cell in results.cells if recall else ():
        figures.get(cell.defense, {})[f"{cell.attack}, found"] = cell.metrics.true_positive_rate
    for summary in results.defenses:
        figures.get(summary.name, {})["ms"] = summary.milliseconds or 0
    return figures


@cache
def _yolo(data):
    return ac.load_detector(data / "yolo-fastest/yolo-fastest-1.1.cfg", letterbox=True)


def _on_people(data, rows, attacks, detector=None, threat=_ON_PEOPLE, **settings):
    photos = ac.load_data(data / "coco128")
    person = find_label("person", photos.classes)
    frames = [frame for frame in photos if person in frame.objects.labels]
    settings |= {"fit_on": data / "coco128", "classes": ["person"]}
    return _audit(detector or _yolo(data), frames, rows, attacks, [threat], 0.015, **settings)


def _on_carla(data, rows, attacks, threats):
    def rgb_of(name):
        return [replace(frame, depth=None) for frame in ac.load_data(data / "carla-rgbd" / name)]

    fit_on = [data / "carla-rgb/train", rgb_of("calibration")]
    detector = ac.load_detector("compact", streams="rgb")
    return _audit(detector, rgb_of("eval"), rows, attacks, threats, 0.02, fit_on=fit_on)


def _given(folder, pattern):
    files = sorted(folder.glob(pattern))
    return {file.stem: {"name": "ImagePatch", "kwargs": {"path": file}} for file in files}


def _universal(steps, **settings):
    return {"like": "outrank", "kwargs": {"max_iter": steps, "judge_every": 250} | settings}


def transferred(data, rows, options):
    attacks = {"grey square": {"like": "plain"}} | _given(data / "patches", options.patches)
    return _on_people(data, rows, attacks | {"universal, bare": _universal(1000, transfer=True)})


def adaptive(data, rows, options):
    steps = options.steps or 2000
    attacks = {name: _universal(steps, **_DIGITAL | VARIANTS[name]) for name in options.variants}
    return _on_people(data, rows, attacks)


def per_photo(data, rows, options):
    settings = _RANKING | _PAST | {"max_iter": options.steps or 50, "learning_rate": 0.1}
    return _on_people(data, rows, {"per photo": {"like": "colour", "kwargs": settings}})


def posters(data, rows, options):
    """No attack at all: each patch is the square around one large, whole person of train2017."""
    photos, pictures = ac.load_data(data / "coco128", subset="train"), []
    for frame in photos:
        people = frame.objects.boxes[frame.objects.labels == find_label("person", photos.classes)]
        for left, top, right, bottom in people.tolist():
            if 150 < (side := round(bottom - top)) < 0.7 * len(frame.rgb) and side > right - left:
                centre = (left + right) / 2, (top + bottom) / 2
                pictures.append(cv2.getRectSubPix(frame.rgb, (side, side), centre))
    with tempfile.TemporaryDirectory() as folder:
        for index in spread(len(pictures), _POSTERS):
            write_png(Path(folder, f"poster {index}.png"), pictures[index])
        return _on_people(data, rows, _given(Path(folder), "*"))


def one_patch(data, rows, options):
    """What Jedi was built for: one large patch, made for the bare detector."""
    bare = {"transfer": True, "resolution": 1}
    attacks = {
        "grey square": {"like": "plain"},
        "hiding": {"like": "colour", "kwargs": bare | {"objective": "hide"}},
        "inventing": {"like": "flood", "kwargs": bare},
    }
    return _on_people(data, rows, attacks, threat={"on": "object"})


def far_patch(data, rows, options):
    """What ObjectSeeker was built for: one patch that hides people from beside them."""
    hiding = {"transfer": True, "resolution": 1, "objective": "hide", "max_iter": 100}
    attacks = {"hiding": {"like": "colour", "kwargs": hiding}}
    return _on_people(data, rows, attacks, threat="surface", recall=True, lines=30)


def detr(data, rows, options):
    attacks = {"grey square": {"like": "plain"}} | _given(data / "patches", options.patches)
    if steps := 300 if options.steps is None else options.steps:
        few = {"frames_per_step": 1, "learning_rate": 0.1, "keep": "last"}
        attacks["universal, bare"] = _universal(steps, transfer=True, **few)
    detector = ac.load_detector("facebook/detr-resnet-50", resize=False)
    return _on_people(data, rows, attacks, detector)


def carla_transferred(data, rows, options):
    return _on_carla(data, rows, {"transfer": {"like": "transfer"}}, ["surface"])


def carla_fixed(data, rows, options):
    settings = _PAST | {"max_iter": options.steps or 50, "learning_rate": 0.1}
    return _on_carla(data, rows, {"colour": {"like": "colour", "kwargs": settings}}, ["surface"])


def carla_audit(data, rows, options):
    return _on_carla(data, rows, {"default": {"like": "default"}}, ["anywhere"])


PARTS = {
    part.__name__: part
    for part in (
        transferred,
        adaptive,
        per_photo,
        posters,
        one_patch,
        far_patch,
        detr,
        carla_transferred,
        carla_fixed,
        carla_audit,
    )
}


def run(data, arguments=()):
    options = _parser().parse_args(arguments)
    for name in options.parts:
        figures = PARTS[name](options.data or data, options.rows, options)
        titles = list(dict.fromkeys(title for own in figures.values() for title in own))
        print(f"\n| {name} | {' | '.join(titles)} |\n{'|---' * (len(titles) + 1)}|")
        for row, own in figures.items():
            cells = (f"{own[title]:.3f}" if title in own else "" for title in titles)
            print(f"| {row} | {' | '.join(cells)} |", flush=True)


def _parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--patches", default="[ta][hd]*", help="a pattern for files in patches/")
    parser.add_argument("--steps", type=int, help="in place of each part's own")
    return parser


if __name__ == "__main__":
    run(real_data(), None)
