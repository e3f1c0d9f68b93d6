"""The base of every patch attack of ours, and its face as an ART attack."""

import copy
import logging
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import cycle, islice
from typing import Any, ClassVar, Self

import numpy as np
import torch
from art.attacks.attack import EvasionAttack
from art.estimators.estimator import BaseEstimator
from torch import Tensor

from armory_clamp._support.devices import private_copy
from armory_clamp._support.errors import InputError
from armory_clamp._support.memory import keep_freed_memory
from armory_clamp._support.settings import parse
from armory_clamp._support.threads import ordered_map
from armory_clamp.attacks.base import Access, Budget, Staged, Winner, frames_at_once, most_harmful
from armory_clamp.attacks.batches import Entries, frames_of, targets_of
from armory_clamp.attacks.goals import proposed
from armory_clamp.attacks.optimisers import fresh_optimiser
from armory_clamp.attacks.parameterisations import Parameterisation
from armory_clamp.attacks.problem import PatchProblem
from armory_clamp.attacks.renderer import Renderer
from armory_clamp.attacks.runs import Run, optimise, race, random_picture
from armory_clamp.attacks.settings import AttackSettings
from armory_clamp.attacks.target import AttackTarget
from armory_clamp.attacks.trace import Trace
from armory_clamp.constraints import Constraint
from armory_clamp.defenses.adapt import as_defended
from armory_clamp.defenses.art import Layout
from armory_clamp.defenses.defended import Defended
from armory_clamp.defenses.view import View, to_levels
from armory_clamp.frame import Frame, Objects
from armory_clamp.models.detector import Detector
from armory_clamp.models.estimator import as_estimator
from armory_clamp.models.relabelled import RelabelledDetector
from armory_clamp.site import PatchSite

log = logging.getLogger(__name__)


class PatchAttack(EvasionAttack):
    """One patch per frame. A variant overrides `form`, and the defaults of its settings.

    `estimator` is an ART estimator or a `Detector`. An attack for a study needs none.
    """

    settings_type: ClassVar[type[AttackSettings]] = AttackSettings
    _estimator_requirements = ()
    detector: Defended
    """What is under attack. It is set on a copy for each run."""
    _earlier: PatchProblem | None = None  # in a race, an entrant whose work can be reused

    def __init__(self, estimator: BaseEstimator | Detector | None = None, **settings: Any) -> None:
        if isinstance(estimator, Detector):
            estimator = as_estimator(estimator)
        super().__init__(estimator=estimator)
        if estimator is not None:
            as_defended(estimator)  # refuses what cannot be attacked
        self.given: dict[str, Any] = {}
        self.set_params(**settings)

    def set_params(self, **settings: Any) -> None:
        """Change some settings; `docs/attacks.md` lists them."""
        self.settings = parse(self.settings_type, self.given | settings, type(self).__name__)
        self.given = self.given | settings
        self.targeted, builder = self.settings.targeted, self.settings.surrogate
        if "surrogate" in settings or not builder:
            self.surrogate = builder and as_defended(builder.build("surrogate"))

    def form(self, renderer: Renderer) -> Parameterisation:
        """How the patch is parameterised. `renderer.shape` is its height and width."""
        return Parameterisation()

    def constraints(self) -> list[Constraint]:
        """The constraints to evade."""
        return [] if self.ignores_defenses else self.detector.constraints

    def penalty(self, region: Tensor) -> Tensor:
        """How near a 1x3xHxW part of the frame comes to the defense's thresholds."""
        return region.new_zeros(()) if self.ignores_defenses else self.detector.penalty(region)

    @property
    def blends(self) -> bool:
        """Whether a pixel of the frame may mix several of the patch."""
        return True

    @property
    def access(self) -> Access:
        has_gradients = self.steps and fresh_optimiser(self.settings.step).uses_gradients
        if self.surrogate or not has_gradients:
            return "black"
        return "transfer" if self.settings.transfer else "white"

    @property
    def steps(self) -> int:
        return self.settings.max_iter

    @property
    def ignores_defenses(self) -> bool:
        return bool(self.settings.transfer or self.surrogate or self._is_blind)

    @property
    def moves_depth(self) -> bool:
        return False

    @property
    def batch_size(self) -> int | None:
        return self.settings.batch_size

    @property
    def fitting_frames(self) -> int:
        return 0

    @property
    def aims(self) -> int:
        return len(self.variants(on_object=False))

    @property
    def places(self) -> int:
        return self.settings.places

    def variants(
        self, on_object: bool, fused: bool = False, masked: bool = False
    ) -> list[dict[str, Any]]:
        """Changes to the settings, which the entrants of a race take in turn.

        `fused` says that the defense proposes boxes from depth, and `masked` that it has a
        `suspicion`.
        """
        return [{}]

    def within(self, budget: Budget) -> Self:
        twin = copy.deepcopy(self, {id(self.estimator): None})
        if self.steps and budget.one_step:
            twin.set_params(max_iter=1)
        elif self.steps and budget.steps and "max_iter" not in self.given:
            twin.set_params(max_iter=budget.steps)
        twin.given = dict(twin.settings)  # so that how a setting was spelt changes no hash
        return twin

    def generate(
        self, x: np.ndarray, y: Entries | None = None, y_patch_metadata: Entries | None = None
    ) -> np.ndarray:
        """Copies of the frames `x`, as the estimator takes them, each with its own patch.

        y: for each frame, `boxes` and `labels`: the target if targeted, or else the objects that
            are there. These default to the detections in the clean frame.
        y_patch_metadata: for each frame, Armory's `gs_coords`, and optionally `mask`,
            `cc_ground_truth`, `cc_scene` and `max_depth_perturb_meters`.
        """
        return self.generate_with_traces(x, y, y_patch_metadata)[0]

    def generate_with_traces(
        self, x: np.ndarray, y: Entries | None = None, y_patch_metadata: Entries | None = None
    ) -> tuple[np.ndarray, list[Trace]]:
        """`generate`, and what the attack saw on each frame."""
        detector, layout, attacked = self._own_detector(), Layout.of(self.estimator), np.array(x)
        keep_freed_memory()
        frames = frames_of(attacked, layout, y_patch_metadata)
        targets = targets_of(y, len(frames), detector.classes, self.targeted)
        scale = np.asarray(1 if attacked.dtype == np.uint8 else 255 / layout.white, attacked.dtype)

        def attack(index: int) -> Trace:
            frame, out = frames[index], attacked[index]
            levels, trace = self.perturb(frame, detector, targets[index])
            assert frame.site
            shown, channels = frame.site.footprint(), 6 if self.moves_depth else 3
            out = out.transpose(1, 2, 0) if layout.channels_first else out
            out[shown, :channels] = levels[shown, :channels] / scale
            return trace

        at_once = frames_at_once(self.batch_size, detector.device)
        return attacked, list(ordered_map(attack, range(len(frames)), at_once))

    def perturb(
        self,
        frame: Frame,
        detector: Defended,
        target: Objects | None,
        patch: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Trace]:
        assert frame.site
        if not frame.site.footprint().any():
            log.info("%s: the patch is wholly hidden, so the frame stays as is", frame.name)
            return frame.levels(), Trace()
        run = self._against(detector, frame)
        with _own_stream(detector.device), torch.enable_grad():
            renderer, rng = run._staged(frame)
            picture, trace = run._patch(frame.name, renderer, target, rng, patch)
            return to_levels(renderer.paste(renderer.region(picture)).x), trace

    def perturb_best(
        self, staged: Sequence[Staged], target: Objects | None, patch: np.ndarray | None = None
    ) -> Winner:
        shown = [each for each in staged if each.frame.site and each.frame.site.footprint().any()]
        if not (shown and self._takes_steps):
            return most_harmful(self, staged, target, patch)
        owners: dict[int, Staged] = {}

        def entrants() -> Iterator[Run[PatchProblem]]:
            first = None
            for number, (where, variant) in enumerate(self._pairings(shown)):
                run = self._entrant(where, variant, number, target, first)
                owners[id(run)], first = where, first or run.problem
                yield run

        with _own_stream(shown[0].detector.device), torch.enable_grad():
            winner = race(entrants(), self.steps)
            attacked = winner.problem.attacked(winner.problem.unnoticed(winner.best))
            return Winner(owners[id(winner)], to_levels(attacked.x), winner.problem.trace)

    def fit_patch(
        self, frames: Sequence[Frame], detector: Defended, targets: Sequence[Objects | None]
    ) -> tuple[np.ndarray, Trace]:
        raise NotImplementedError("it makes a patch for each frame")

    @property
    def _is_blind(self) -> bool:
        return self.settings.max_iter == 0 and self.settings.keep == "last"

    @property
    def _takes_steps(self) -> bool:
        """Whether it optimises a patch for each frame."""
        return self.steps > 0

    def _pairings(self, staged: Sequence[Staged]) -> Iterator[tuple[Staged, dict[str, Any]]]:
        """Each site and each variant at least once."""
        frame, detector = staged[0].frame, staged[0].detector
        fused = len(proposed(detector, View.of_frame(frame, detector.device))) > 0
        masked = self._against(detector, frame).detector.suspects
        for on_object in (False, True):
            sites = [each for each in staged if each.is_on_an_object == on_object]
            variants = self.variants(on_object, fused, masked)
            count = max(len(sites), len(variants)) if sites else 0
            yield from islice(zip(cycle(sites), cycle(variants)), count)

    def _settings_of(self, variant: dict[str, Any]) -> AttackSettings:
        return parse(self.settings_type, self.given | variant | {"keep": "best"}, "entrants")

    def _entrant(
        self,
        where: Staged,
        variant: dict[str, Any],
        number: int,
        target: Objects | None,
        earlier: PatchProblem | None,
    ) -> Run[PatchProblem]:
        run = self._against(where.detector, where.frame)
        run._earlier = earlier
        run.settings = self._settings_of(variant)
        renderer, rng = run._staged(where.frame, number)
        problem = run._problem(renderer, run.form(renderer), target, rng)
        problem.judge_by_rank()
        noise = random_picture(rng, renderer.shape, renderer.clean.rgb)
        return Run(problem, noise, run.settings, rng)

    def _own_detector(self) -> Defended:
        if self.estimator is None:
            raise InputError(f"{type(self).__name__}: `generate` needs an estimator")
        return as_defended(self.estimator)

    def _against(self, detector: Defended, frame: Frame) -> Self:
        run = copy.copy(self)
        run.detector = detector if frame.depth else detector.fallback()
        return run

    def _staged(self, frame: Frame, *more_seeds: int) -> tuple[Renderer, np.random.Generator]:
        assert frame.site
        # Seeded by the picture, so that a frame's patch does not depend on its place in a run.
        rng = np.random.default_rng(
            [self.settings.seed, zlib.crc32(frame.rgb.tobytes()), *more_seeds]
        )
        return self._renderer(frame, frame.site), rng

    def _renderer(self, frame: Frame, site: PatchSite) -> Renderer:
        view = View.of_frame(frame, self.detector.device)
        return Renderer(view, site, self.blends, self.settings.opacity())

    def _attacked_detector(self) -> Defended:
        """The one that gives the gradients."""
        own = self.detector
        if not self.surrogate:
            return Defended(own.detector) if self.settings.transfer else own
        other = private_copy(self.surrogate, own.device)
        if other.has_names and own.has_names:
            return Defended(RelabelledDetector.by_name(other.detector, own.classes), other.defenses)
        return other

    def _problem(
        self,
        renderer: Renderer,
        form: Parameterisation,
        objects: Objects | None,
        rng: np.random.Generator,
    ) -> PatchProblem:
        windowed, detector = self.settings.windowed, self._attacked_detector()
        earlier = self._earlier
        reused, bypass = earlier.target if earlier else None, self.settings.backward == "bypass"
        target = AttackTarget(detector, renderer.clean, renderer.box, rng, windowed, reused, bypass)
        problem = PatchProblem(target, renderer, form, objects, self.penalty, self.settings)
        if earlier:
            problem.trust_gradients_like(earlier)
        return problem

    def _patch(
        self,
        name: str,
        renderer: Renderer,
        objects: Objects | None,
        rng: np.random.Generator,
        fitted: np.ndarray | None,
    ) -> tuple[Tensor, Trace]:
        form, noise = self.form(renderer), random_picture(rng, renderer.shape, renderer.clean.rgb)
        if self._is_blind:
            return form.picture(form.start(noise)), Trace()
        problem = self._problem(renderer, form, objects, rng)
        parameters = optimise(problem, noise, self.settings, rng)
        level = logging.INFO if self.settings.verbose else logging.DEBUG
        log.log(level, "%s: gradients by path: %s", name, dict(problem.target.paths))
        return problem.form.picture(parameters), problem.trace


def _own_stream(device: torch.device) -> AbstractContextManager[Any]:
    """On a GPU, frames that are attacked at once queue their work side by side."""
    if device.type != "cuda":
        return nullcontext()
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    return torch.cuda.stream(stream)
