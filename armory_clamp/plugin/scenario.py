"""One defense against one attack, under `armory run`."""

import inspect
import sys
import time
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from armory import logs, paths
from armory.logs import log
from armory.scenarios.carla_object_detection import CarlaObjectDetectionTask
from armory.scenarios.object_detection import ObjectDetectionTask
from armory.utils import config_loading, json_utils

from armory_clamp.attacks.loop import PatchAttack
from armory_clamp.defenses import active_clamps, with_defenses
from armory_clamp.errors import InputError
from armory_clamp.evaluation.results import Tally
from armory_clamp.evaluation.table import print_results
from armory_clamp.files import write_atomically
from armory_clamp.plugin import config as configs
from armory_clamp.plugin.config import blaming
from armory_clamp.plugin.datasets import FrameBatches
from armory_clamp.plugin.logs import join_armorys_log
from armory_clamp.settings import unknown_setting
from armory_clamp.site import PatchSite

_FLAGS = ("num_eval_batches", "skip_benign", "skip_attack", "skip_misclassified", "check_run")


class PatchEvaluation(CarlaObjectDetectionTask):
    """Armory's CARLA scenario, plus unrounded metrics, pixel counts and completeness."""

    attack: Any
    test_dataset: Any

    def __init__(self, config: configs.Config, **flags: Any) -> None:
        with _one_line_errors():
            if unknown := [key for key in flags if key not in _FLAGS]:
                raise InputError(f"scenario: kwargs: {unknown_setting(unknown[0], _FLAGS)}")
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

    def _set_output_dir(self, eval_id: str) -> None:
        folders = paths.runtime_paths()
        output = Path(folders.output_dir, eval_id).resolve()
        if output == Path(folders.tmp_dir, eval_id).resolve():
            # Armory deletes `<output_dir>_<time>` as its temporary folder, but not `<output_dir>`.
            prefix, _, started = eval_id.rpartition("_")
            eval_id = str(Path(folders.output_dir, prefix, started).resolve())
            Path(eval_id).mkdir(parents=True, exist_ok=True)
        super()._set_output_dir(eval_id)

    def load_model(self, defended: bool = True) -> None:
        configs.check_names(self.config)
        self.config["model"]["weights_file"] = configs.locate_weights(self.config["model"])
        settings = (self.config["defense"] or {}).get("kwargs", {})
        if split := settings.pop("fit_split", None):
            settings["fit_on"] = [self._frames_to_fit_on(split, settings)]
        with blaming("model or defense"):
            super().load_model(defended)
        if self.defense_type:
            self.bare_model = with_defenses(self.model, self.model.preprocessing_defences[:-1])

    def _frames_to_fit_on(self, split: str, defense_settings: configs.Config) -> Any:
        if "fit_on" in defense_settings:
            raise InputError("defense: give `fit_split` or `fit_on`, not both")
        dataset = {
            k: v for k, v in self.config["dataset"].items() if k not in ("index", "class_ids")
        }
        if split == dataset.get("eval_split", "dev"):
            raise InputError(f"fit_split: {split!r} is the split being scored; fit on another")
        with blaming("fit_split"):
            batches = config_loading.load_dataset(dataset, split=split)
        if not isinstance(batches, FrameBatches):
            raise InputError("fit_split: needs a dataset of armory_clamp.plugin; use `fit_on`")
        return batches.source

    def load_attack(self) -> None:
        self.attack, self.targeted = None, False
        if self.config["attack"]:
            with blaming("attack"):
                super().load_attack()

    def load_dataset(self) -> None:
        with blaming("dataset"):
            super().load_dataset()
        self._batches, self._frames_requested = self.test_dataset, len(self.test_dataset)

    def load_metrics(self) -> None:
        self.config["metric"] = configs.with_paper_metrics(self.config["metric"])
        # Not the CARLA scenario's AP by distance from the patch: it keeps every frame's mask.
        with blaming("metric"):
            ObjectDetectionTask.load_metrics(self)

    def evaluate(self) -> None:
        with _one_line_errors():
            self._evaluate()
        self.save()

    def evaluate_all(self) -> None:
        # Armory kills this process on Ctrl-C, so the file on disk must always tell the truth.
        began = next_save = time.monotonic()
        for done in range(self._frames_requested):
            if (now := time.monotonic()) >= next_save:
                self._write(self._own_results(finished=False))
                next_save = time.monotonic() + 20 * (time.monotonic() - now)
            self.next()
            self.evaluate_current()
            left = (time.monotonic() - began) / (done + 1) * (self._frames_requested - done - 1)
            log.info(f"Frame {done + 1} of {self._frames_requested}; about {left:.0f} s left")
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
        shortened_by = {
            "--check": self.check_run,
            "--num-eval-batches": self.num_eval_batches,
            "--index": self.config["dataset"].get("index") is not None,
            "--classes": self.config["dataset"].get("class_ids") is not None,
            "--skip-attack": self._attack_was_skipped,
        }
        self.summary = self.tally.results(
            complete=finished,
            shortened_by=[flag for flag, used in shortened_by.items() if used],
            frames_requested=self._frames_requested,
            defended=bool(self.defense_type),
        )
        return {"complete": finished, "armory_clamp": self.summary.model_dump()}

    def save(self) -> None:
        path = self._write(self.results)
        print_results(self.summary)
        print(f"Results: {path}", flush=True)

    def _write(self, results: dict[str, Any]) -> Path:
        output = self.prepare_results() | {"results": results}
        name = self.config["sysconfig"].get("output_filename") or self.config["scenario"]["name"]
        path = Path(self.scenario_output_dir, f"{name}_{output['timestamp']}.json")
        write_atomically(path, json_utils.dumps(output).encode())
        return path


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        log.opt(exception=error if logs.is_debug() else None).error(str(error))
        sys.exit(1)
