"""A plan, a detector and some data, built and checked before any long work."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from armory_clamp._support.devices import private_copy
from armory_clamp._support.errors import InputError
from armory_clamp._support.imports import blaming
from armory_clamp._support.sampling import spread
from armory_clamp.attacks.base import Budget
from armory_clamp.classes import find_label, scored_classes
from armory_clamp.constraints import ColorAnomaly
from armory_clamp.constraints.statistics import picture_id
from armory_clamp.datasets.base import Frames, Relabelled, Source
from armory_clamp.datasets.selection import as_selection
from armory_clamp.defenses.defended import Defended
from armory_clamp.defenses.view import View
from armory_clamp.evaluation import study_results
from armory_clamp.evaluation.evaluator import Evaluator
from armory_clamp.evaluation.expansion import expanded_attacks, widest_threat
from armory_clamp.evaluation.fingerprint import digest, identity
from armory_clamp.evaluation.parts import build_attack, build_defense
from armory_clamp.evaluation.plan import AttackEntry, Plan
from armory_clamp.evaluation.study_results import CLEAN, NONE, AttackSummary, DefenseSummary
from armory_clamp.frame import Detections, Frame
from armory_clamp.models.relabelled import RelabelledDetector


class Setup:
    """Everything that a study runs, with a hash of each part.

    detector, detector_name: the detector under its own classes, and its title in the results.
    frames: those to score.
    training: those to fit defenses on.
    open_source: opens other frames to fit on, which a defense names by their path.
    one_step: cut every attack to one step.
    """

    def __init__(
        self,
        plan: Plan,
        detector: Defended,
        detector_name: str,
        frames: Frames,
        training: Sequence[Source],
        open_source: Callable[[str | Path], Source],
        one_step: bool = False,
    ) -> None:
        if plan.training_pixels and not training:
            raise InputError("training_pixels needs `fit_on` or `fit_split`")
        self._scored_pictures: set[str] = set()
        self._fitted_pictures: set[str] = set()
        self.plan = plan
        detector, self.frames, self.warnings = matched(private_copy(detector), frames, plan.classes)
        self.training = [Relabelled(source, self.frames.classes) for source in training]
        self.detector = study_results.Source(
            name=detector_name, sha256=self._identity("the detector", detector)
        )

        def fitting_frames(paths: list[str | Path] | None) -> list[Source]:
            if paths is None:
                return list(self.training)
            return [Relabelled(open_source(path), self.frames.classes) for path in paths]

        has_depth = len(frames) > 0 and frames[0].depth is not None
        self.entries = expanded_attacks(plan, has_depth)
        budget = Budget(plan.max_iter, one_step, examples=self._training_sample)
        attacks = {
            name: build_attack(name, entry, detector, budget)
            for name, entry in self.entries.items()
        }
        for name, each in attacks.items():
            if each.attack.fitting_frames and not training:
                raise InputError(
                    f"attacks.{name}: one patch for all frames must be fitted on others than those "
                    "scored; give `fit_on` or `fit_split`"
                )
        self.attack_ids = {CLEAN: digest(None)} | {
            name: self._identity(name, attack, self.entries[name].kwargs)
            for name, attack in attacks.items()
        }
        defenses, self.defense_ids = {}, {NONE: digest(None)}
        for name, entry in plan.defenses.items():
            if entry:
                defense = private_copy(
                    build_defense(name, entry, fitting_frames, detector), detector.device
                )
                named = [entry.args, entry.kwargs | {"fit_on": None, "profile": None}]
                self.defense_ids[name] = self._identity(name, defense, named, defense.files())
                defenses[name] = defense
        self.evaluator = Evaluator(detector, defenses, attacks)
        self.targets = {name: self._targets(entry) for name, entry in self.entries.items()}
        for name in [name for name, targets in self.targets.items() if not targets]:
            del self.targets[name], self.entries[name], attacks[name]

    def frames_to_fit(self, count: int) -> list[Frame]:
        """Up to `count` of the training frames, spread evenly, each with a patch site."""
        frames = self._training_sample(count)
        for frame in frames:
            _register(frame, self._fitted_pictures, self._scored_pictures)
        return list(as_selection(frames))

    def reads_depth(self, defense: str) -> bool:
        """Whether the defense or the detector does."""
        own = self.evaluator.defenses.get(defense)
        return self.evaluator.detector.reads_depth or bool(own and own.reads_depth)

    def has_alarm(self, defense: str) -> bool:
        own = self.evaluator.defenses.get(defense)
        return self.evaluator.detector.overrides("alarm") or bool(own and own.overrides("alarm"))

    def check_frame(self, frame: Frame, first: bool) -> None:
        """Refuse a frame that may not be scored. The `first` also tries out every part."""
        _register(frame, self._scored_pictures, self._fitted_pictures)
        for defense in (*self.evaluator.detector.defenses, *self.evaluator.defenses.values()):
            defense.check_frame(frame)
        if not first:
            return
        for threat in dict.fromkeys(attack.threat for attack in self.evaluator.attacks.values()):
            threat.staged(frame)
        for name in self.evaluator.defenses:
            self._try_defense(name, frame)

    def attack_summaries(self) -> list[AttackSummary]:
        return [
            AttackSummary(
                name=name,
                sha256=self.attack_ids[name],
                access=each.attack.access,
                steps=each.attack.steps,
                aims=each.attack.aims,
                threat=str(each.threat),
                threat_of_any_size=str(each.threat.model_copy(update={"size": None})),
                within=str(widest) if (widest := widest_threat(self.plan, each.threat)) else None,
                picks_place=each.threat.is_searched,
                anywhere=each.threat.on == "anywhere",
                moves_depth=bool(each.threat.depth_metres),
            )
            for name, each in self.evaluator.attacks.items()
        ]

    def defense_summaries(self) -> list[DefenseSummary]:
        summaries = []
        for name in self.plan.defense_names:
            defense = self.evaluator.defenses.get(name)
            constraints = defense.constraints if defense else ()
            palettes = [each for each in constraints if isinstance(each, ColorAnomaly)]
            summaries.append(
                DefenseSummary(
                    name=name,
                    sha256=self.defense_ids[name],
                    reads_depth=self.reads_depth(name),
                    valid_bins=int(palettes[0].valid.sum()) if palettes else None,
                )
            )
        return summaries

    def _targets(self, entry: AttackEntry) -> list[str]:
        targets = self.plan.targets(entry)
        return list(filter(self.reads_depth, targets)) if entry.threat.only_if_read else targets

    def _training_sample(self, count: int) -> list[Frame]:
        places = [(source, index) for source in self.training for index in range(len(source))]
        return [places[at][0][places[at][1]] for at in spread(len(places), count)] if places else []

    def _identity(
        self, name: str, built: object, settings: object = None, files: Sequence[str | Path] = ()
    ) -> str:
        sha256, opaque = identity(built, settings, files)
        if opaque:
            self.warnings.append(
                f"{name}: holds a {opaque}, which cannot be hashed, so no record of it is reused."
            )
        return sha256

    @torch.no_grad()
    def _try_defense(self, name: str, frame: Frame) -> None:
        """On a stand-in for the detector that reports the frame's own objects, so it is quick."""
        defended = self.evaluator.defended(name, np.zeros(frame.rgb.shape[:2], bool))
        boxes, labels = frame.objects.boxes, frame.objects.labels
        found = Detections(boxes, labels, np.full(len(labels), 0.9, np.float32), frame.classes)
        view = View.of_frame(frame, defended.device)

        def stand_in(shown: View) -> Detections:
            shown.check_range()
            return found

        try:
            with blaming(f"defenses.{name}", Exception), defended.seeded(0):
                defended.alarm(view, defended.run(view, stand_in))
        except InputError as error:
            section = f"defenses.{name}: "
            raise InputError(section + str(error).removeprefix(section)) from error.__cause__


def _register(frame: Frame, pictures: set[str], others: set[str]) -> None:
    if (picture := picture_id(frame.rgb)) in others:
        raise InputError(f"{frame.name}: is scored, so no attack may be fitted on it")
    pictures.add(picture)


def matched(
    detector: Defended, frames: Frames, only: Sequence[str] | None = None
) -> tuple[Defended, Relabelled[Frames], list[str]]:
    """Both under the classes that they are scored on, and a warning of any that are left out.

    `only` names the classes to score, if not all.
    """
    if not detector.has_names:
        raise InputError(
            "the detector's classes have no names; list them by label, as in "
            "`load_detector(detector, classes=['background', 'car', 'person'])`"
        )
    classes = scored_classes(frames.classes, detector.classes)
    left_out = [name for name in frames.classes.values() if find_label(name, classes) is None]
    if only and classes:
        labels = {name: find_label(name, classes) for name in only}
        if unknown := [name for name, label in labels.items() if label is None]:
            raise InputError(f"classes: {unknown[0]!r} is not a class of both data and detector")
        classes, left_out = {k: name for k, name in classes.items() if k in labels.values()}, []
    inner = RelabelledDetector.by_name(detector.detector, classes or frames.classes)
    warnings = []
    if left_out:
        listed = ", ".join(left_out[:8]) + (", ..." if len(left_out) > 8 else "")
        warnings.append(
            f"The detector lacks {len(left_out)} of the data's classes ({listed}), so they are not "
            "scored. Pair classes with `--class-map NAME=CLASS`, or `class_map` in a config."
        )
    return Defended(inner, detector.defenses), Relabelled(frames, classes), warnings
