"""One defense against one attack, under `armory run`."""

import inspect
import time
import zlib
from collections import deque
from itertools import takewhile
from typing import Any

import numpy as np
from armory.logs import log
from armory.scenarios.carla_object_detection import CarlaObjectDetectionTask
from armory.scenarios.object_detection import ObjectDetectionTask

from armory_clamp._support.errors import InputError
from armory_clamp._support.imports import blaming
from armory_clamp._support.settings import unknown_setting
from armory_clamp.attacks.loop import PatchAttack
from armory_clamp.constraints.calibration.suitability import Suitability
from armory_clamp.defenses import active_clamps
from armory_clamp.evaluation.results import Tally
from armory_clamp.models.defended import with_defenses
from armory_clamp.plugin import config as configs
from armory_clamp.plugin.base import FLAGS, CarefulScenario, one_line_errors
from armory_clamp.plugin.frames import folders_to_fit_on, frame_of, frames_to_fit_on
from armory_clamp.plugin.logs import join_armorys_log
from armory_clamp.site import PatchSite


class PatchEvaluation(CarefulScenario, CarlaObjectDetectionTask):
    """Armory's CARLA scenario, plus unrounded metrics, pixel counts and completeness."""

    attack: Any
    model: Any
    test_dataset: Any

    def __init__(self, config: configs.Config, **flags: Any) -> None:
        with one_line_errors():
            if unknown := [key for key in flags if key not in FLAGS]:
                raise InputError(f"scenario: kwargs: {unknown_setting(unknown[0], FLAGS)}")
            configs.check_config(config)
            self._attack_was_skipped = bool(config["attack"] and flags.get("skip_attack"))
            if not config["attack"]:
                config["attack"], flags["skip_attack"] = {}, True  # Armory's --check fails on null
            elif flags.get("check_run") and config["attack"]["module"] == "armory_clamp.attacks":
                config["attack"]["kwargs"]["max_iter"] = 1  # Armory shortens it only if it is given
            with blaming("scenario"):
                super().__init__(config, **flags)
            self.original_config["attack"] = self.original_config["attack"] or None
        join_armorys_log(self.scenario_output_dir)
        self.tally = Tally()
        self._upcoming: deque[Any] = deque()
        self._attacked: deque[tuple[np.ndarray, Any]] = deque()

    def load_model(self, defended: bool = True) -> None:
        configs.check_names(self.config)
        self.config["model"]["weights_file"] = configs.locate_weights(self.config["model"])
        settings = (self.config["defense"] or {}).get("kwargs", {})
        if named := settings.get("fit_on"):
            with blaming("fit_on"):
                named = [named] if isinstance(named, str) else named
                settings["fit_on"] = folders_to_fit_on(self.config["dataset"], named)
        if split := settings.pop("fit_split", None):
            if "fit_on" in settings:
                raise InputError("defense: give `fit_split` or `fit_on`, not both")
            settings["fit_on"] = [frames_to_fit_on(self.config["dataset"], split)]
        with blaming("model or defense"):
            super().load_model(defended)
        if self.defense_type:
            # Through `with_defenses`, since Armory's way would leave the box constraint out.
            self.model = with_defenses(self.model, self.model.preprocessing_defences)
            self.bare_model = with_defenses(self.model, self.model.preprocessing_defences[:-1])

    def load_attack(self) -> None:
        self.attack, self.targeted = None, False
        if self.config["attack"]:
            with blaming("attack"):
                super().load_attack()

    def load_dataset(self) -> None:
        with blaming("dataset"):
            super().load_dataset()
        self._batches, self._frames_requested = self.test_dataset, len(self.test_dataset)
        clamps = active_clamps(self.model)
        self._suitability = [Suitability(c.profile, self._frames_requested) for c in clamps]

    def load_metrics(self) -> None:
        self.config["metric"] = configs.with_paper_metrics(self.config["metric"])
        # Not the CARLA scenario's AP by distance from the patch: it keeps every frame's mask.
        with blaming("metric"):
            ObjectDetectionTask.load_metrics(self)

    def evaluate_all(self) -> None:
        began = time.monotonic()
        for done in range(self._frames_requested):
            self.save_progress(lambda: self.write(self._own_results(finished=False)))
            self.next()
            self.evaluate_current()
            left = (time.monotonic() - began) / (done + 1) * (self._frames_requested - done - 1)
            log.info(f"Frame {done + 1} of {self._frames_requested}; about {left:.0f} s left")
        for warning in (text for each in self._suitability for text in each.warnings()):
            log.warning(warning)
        self.hub.set_context(stage="finished")

    def next(self) -> None:
        self.test_dataset = iter([self._upcoming.popleft()]) if self._upcoming else self._batches
        super().next()
        self.test_dataset = self._batches

    def run_attack(self) -> None:
        if not hasattr(self, "y_patch_metadata"):
            raise InputError("dataset: it has no patch sites; run with --skip-attack")
        self.hub.set_context(stage="attack")
        if not self._attacked:
            with self.profiler.measure("Attack"):
                self._attack_from_here()
        self.x_adv, self.y_target = self._attacked.popleft()
        self.hub.set_context(stage="adversarial")
        self.x_adv.flags.writeable = False
        self.y_pred_adv = self.model.predict(self.x_adv, **self.predict_kwargs)
        self.probe.update(x_adv=self.x_adv, y_pred_adv=self.y_pred_adv)
        if self.targeted:
            self.probe.update(y_target=self.y_target)

    def _attack_from_here(self) -> None:
        """Attack the current frame, and with it as many of the next as the attack takes at once."""
        at_once = self.attack.frames_at_once if isinstance(self.attack, PatchAttack) else 1
        while len(self._upcoming) < min(at_once, self._frames_requested - self.i) - 1:
            self._upcoming.append(next(self._batches))
        alike = list(takewhile(lambda batch: batch[0].shape == self.x.shape, self._upcoming))
        labels = self.y + [entry for _, (entry, _) in alike]
        sites = self.y_patch_metadata + [site for _, (_, site) in alike]
        targets = labels if self.use_label else None
        if self.targeted:
            targets = list(map(self._target, labels, sites))
        x = np.concatenate([self.x, *(frame for frame, _ in alike)])
        attacked = self.attack.generate(
            x=x, y=targets, y_patch_metadata=sites, **self.generate_kwargs
        )
        for index, frame in enumerate(attacked):
            self._attacked.append((frame[None], None if targets is None else [targets[index]]))

    def _target(self, labels: dict[str, Any], site: dict[str, Any]) -> Any:
        # Armory's targeters draw from NumPy's global generator, and only some take the site.
        np.random.seed(zlib.crc32(np.asarray(site["gs_coords"]).tobytes()))  # noqa: NPY002
        takes_site = len(inspect.signature(self.label_targeter.generate).parameters) > 1
        return self.label_targeter.generate(*([labels], [site])[: 1 + takes_site])[0]

    def evaluate_current(self) -> None:
        frame = frame_of(f"frame {self.i}", self.x[0], self.y[0], None)
        for suitability in self._suitability:
            suitability.refuse_if_fitted_on(frame)
            suitability.observe(self.i, frame)
        super().evaluate_current()
        footprint = np.zeros(self.x.shape[1:3], bool)
        if hasattr(self, "y_patch_metadata"):
            footprint = PatchSite.from_metadata(
                self.y_patch_metadata[0], footprint.shape
            ).footprint()
        self.tally.patch_pixels.append(int(footprint.sum()))
        self._tally("benign", self.x, self.y_pred, footprint, also_undefended=True)
        if not self.skip_attack:
            # Only a patch made for the bare model says how that model fares under attack.
            transfer = isinstance(self.attack, PatchAttack) and self.attack.settings.transfer
            self._tally("adversarial", self.x_adv, self.y_pred_adv, footprint, transfer)

    def _tally(
        self, row: str, x: np.ndarray, detections: Any, footprint: np.ndarray, also_undefended: bool
    ) -> None:
        if self.defense_type and also_undefended:
            undefended = self.bare_model.predict(x, **self.predict_kwargs)
            self.tally.add_detections(f"undefended_{row}", self.y[0], undefended[0])
        self.tally.add_detections(row, self.y[0], detections[0])
        replacements = []
        for clamp in active_clamps(self.model):
            x, (replaced,) = clamp.explain(x)
            replacements += replaced
        if replacements:
            self.tally.add_replacements(row, replacements, footprint)

    def finalize_results(self) -> None:
        super().finalize_results()
        self.results |= self._own_results(finished=True)

    def _own_results(self, finished: bool) -> dict[str, Any]:
        self.summary = self.tally.results(
            complete=finished,
            shortened_by=self.shortened_by(self._attack_was_skipped),
            frames_requested=self._frames_requested,
            defended=bool(self.defense_type),
        )
        return {"complete": finished, "armory_clamp": self.summary.model_dump()}

    def save(self) -> None:
        self.present(self.summary, self.write(self.results))
