"""Signs that a robustness figure comes from a failed attack, and what to do about each."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations

from armory_clamp.attacks.trace import UNSTABLE
from armory_clamp.evaluation.plan import AttackEntry
from armory_clamp.evaluation.study_results import NONE, AttackSummary, Cell, Finding

_MOST = 0.5  # of the frames
_CLEARLY = 0.15  # of the greater damage added, and at least:
_LEAST_GAP = 0.5
BLIND = 0.05  # clean mAP
UNHARMED = 0.8  # of clean mAP

_IDENTITY = (
    "The attacks went on with the identity as the backward pass. A closer "
    "differentiable stand-in may do more: give the defense one."
)


def diagnose(
    cells: Sequence[Cell],
    attacks: Sequence[AttackSummary],
    entries: Mapping[str, AttackEntry],
    ran_in_full: bool = True,
) -> list[Finding]:
    """What casts doubt on a study's figures.

    Attacks that were cut to one step, as `--check` does, are not ranked or called weak.
    """
    by_name, findings = {attack.name: attack for attack in attacks}, []
    for defense in dict.fromkeys(cell.defense for cell in cells):
        own = [cell for cell in cells if cell.defense == defense]
        clean = next(cell for cell in own if cell.attack not in by_name)
        attacked = [cell for cell in own if cell.attack in by_name]
        added = {cell.attack: cell.damage - clean.damage for cell in attacked}
        found = list(_from_traces(attacked))
        if defense == NONE:
            found += _too_little_to_defend(clean, attacked if ran_in_full else [], by_name)
        if ran_in_full:
            found += _outdone(defense, added, by_name)
            found += _less_from_more(added, by_name, entries)
        findings += [Finding(defense=defense, kind=k, sign=s, advice=a) for k, s, a in found]
    return findings


Found = Iterator[tuple[str, str, str]]


def _from_traces(cells: Sequence[Cell]) -> Found:
    courses = {cell.attack: cell.course for cell in cells if cell.course}
    if names := [name for name, course in courses.items() if course.zero_gradients > _MOST]:
        yield "zero gradients", f"No gradient reached the patch of {_listed(names)}.", _IDENTITY
    cosines = {name: c.stability for name, c in courses.items() if c.stability is not None}
    if names := [name for name, cosine in cosines.items() if cosine < UNSTABLE]:
        yield (
            "unstable gradients",
            f"With sampling held fixed, moving the patch of {_listed(names)} by a few levels left "
            f"a cosine of {min(cosines.values()):.2f} between its gradients.",
            _IDENTITY,
        )
    if names := [name for name, course in courses.items() if course.blind_to_alarm > _MOST]:
        yield (
            "alarm without a gradient",
            f"{_listed(names)} could not follow the alarm's score, and only kept the patches that "
            "happened to pass, so its detection rate is likely too high.",
            "Return the score as a tensor that is differentiable in `view.rgb`.",
        )
    if names := [name for name, course in courses.items() if course.erased > _MOST]:
        yield (
            "erased patch",
            f"The defense erased the patch of {_listed(names)} on every step, so it never learnt.",
            "Unless the defense provably ignores those pixels, go by attacks that start and stay "
            "under its thresholds, such as `grey`, `coarse` or `faint`.",
        )


def _too_little_to_defend(
    clean: Cell, attacked: Sequence[Cell], attacks: Mapping[str, AttackSummary]
) -> Found:
    """Any defense looks good if the bare detector finds nothing, or is not harmed."""
    if (usual := clean.metrics.map) is None:
        return
    if usual < BLIND:
        yield (
            "blind detector",
            f"Without a patch or a defense, its mAP is {usual:.3f}.",
            "Check its weights, the order of its `classes`, and that it expects RGB in the range "
            "of its `clip_values`.",
        )
        return
    trained = [cell for cell in attacked if attacks[cell.attack].access != "black"]
    for threat in dict.fromkeys(attacks[cell.attack].threat for cell in trained):
        least = min(c.metrics.map or 0 for c in attacked if attacks[c.attack].threat == threat)
        if least > UNHARMED * usual:
            yield (
                "weak attacks",
                f"With {threat}, no attack took the undefended mAP of {usual:.3f} below "
                f"{least:.3f}, so holding against these says little about a defense.",
                "Raise `max_iter` or the patch's size.",
            )


def _outdone(defense: str, added: dict[str, float], attacks: Mapping[str, AttackSummary]) -> Found:
    knowing = ("white", "transfer") if defense == NONE else ("white",)
    for threat in dict.fromkeys(attacks[name].threat for name in added):
        alike = [name for name in added if attacks[name].threat == threat]
        white = [name for name in alike if attacks[name].access in knowing]
        others = [name for name in alike if name not in white]
        if white and others:
            best, rival = (max(names, key=added.__getitem__) for names in (white, others))
            if _clearly_more(added[rival], added[best]):
                yield (
                    "white box outdone",
                    f"{rival!r}, which has no gradient through the defense, added "
                    f"{added[rival]:.1f} damage per frame; the best that has, {best!r}, added "
                    f"{added[best]:.1f}.",
                    "The defense's gradient misleads, or the attacks are trapped. Try `backward: "
                    "identity`, restarts, and for a random defense more `random_samples`.",
                )


def _less_from_more(
    added: dict[str, float],
    attacks: Mapping[str, AttackSummary],
    entries: Mapping[str, AttackEntry],
) -> Found:
    def but_for_budget(name: str) -> AttackEntry:
        entry = entries[name]
        kwargs = {key: value for key, value in entry.kwargs.items() if key != "max_iter"}
        threat = entry.threat.model_copy(update={"size": None})
        return entry.model_copy(update={"kwargs": kwargs, "threat": threat, "against": None})

    for small, large in permutations(added, 2):
        budgets = [
            (attacks[name].steps or 0, attacks[name].patch_pixels) for name in (small, large)
        ]
        grew = all(less <= more for less, more in zip(*budgets, strict=True))
        comparable = grew and but_for_budget(small) == but_for_budget(large)
        if comparable and _clearly_more(added[small], added[large]):
            yield (
                "less from more",
                f"{large!r} has more steps or a larger patch than {small!r}, yet added "
                f"{added[large]:.1f} damage per frame against {added[small]:.1f}.",
                "It could have copied the smaller attack, so it is not finding what is there. "
                "Lower its `learning_rate`, raise its `evasion`, or set `keep` to `best`.",
            )


def _clearly_more(first: float, second: float) -> bool:
    return first - second > max(_CLEARLY * first, _LEAST_GAP)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))
