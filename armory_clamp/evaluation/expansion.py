"""From a plan's attacks and threat models to an entry for each attack that is run."""

from collections import defaultdict
from collections.abc import Iterator

from armory_clamp._support.errors import InputError
from armory_clamp.attacks.defaults import DEFAULT, default_attacks
from armory_clamp.attacks.threats import Threat
from armory_clamp.evaluation.plan import AttackEntry, Plan, attack_entry
from armory_clamp.evaluation.study_results import NONE


def expanded_attacks(plan: Plan, has_depth: bool = True) -> dict[str, AttackEntry]:
    """Each has one threat, and lists its defenses in `against`.

    An attack that has several entries is named with its threat in each.
    """
    entries: dict[str, list[AttackEntry]] = defaultdict(list)
    for listed, given in plan.attacks.items():
        for threat in _threats(plan, given):
            if has_depth or not threat.only_if_read:
                for name, entry in _members(plan, listed, given, threat):
                    entries[name] += _by_place(plan, entry, threat, has_depth)
    titled = [
        (name if len(own) == 1 else f"{name} ({entry.threat})", entry)
        for name, own in entries.items()
        for entry in own
    ]
    by_title = dict(titled)
    for title, entry in titled:
        if by_title[title] != entry:
            raise InputError(f"attacks: two are named {title!r}; list each threat model once")
    return by_title


def widest_threat(plan: Plan, threat: Threat) -> Threat | None:
    """The plan's threat of the same patch anywhere, if `threat` is a part of one."""
    widest = threat.model_copy(update={"on": "anywhere", "search": False})
    listed = [each for entry in plan.attacks.values() for each in _threats(plan, entry)]
    is_a_part = threat.on not in ("anywhere", "instances") and str(widest) in map(str, listed)
    return widest if is_a_part else None


def _threats(plan: Plan, entry: AttackEntry) -> list[Threat]:
    return [entry.threat] if "threat" in entry.model_fields_set else plan.threats


def _members(
    plan: Plan, listed: str, given: AttackEntry, threat: Threat
) -> Iterator[tuple[str, AttackEntry]]:
    """The entry itself or, for the default attacks, each that the plan does not list as well."""
    if given.name != DEFAULT:
        yield listed, given
        return
    for name in default_attacks(threat):
        title = name if listed == DEFAULT else f"{listed}: {name}"
        if title not in plan.attacks:
            like = {"like": name, "kwargs": given.kwargs, "against": given.against}
            yield title, AttackEntry(**attack_entry(like, f"attacks.{listed}"))


def _by_place(plan: Plan, entry: AttackEntry, threat: Threat, has_depth: bool) -> list[AttackEntry]:
    def under(threat: Threat, against: list[str]) -> AttackEntry:
        return entry.model_copy(update={"threat": threat, "against": against})

    targets = plan.targets(entry)
    # The bare detector is attacked too, to show whether the attack can do any harm at all.
    reference = [NONE] if entry.against is None and NONE not in targets else []
    if threat.on != "anywhere":
        return [under(threat, reference + targets if threat.is_searched else targets)]
    if not entry.by_kind or threat.depth_metres:
        return [under(threat, reference + targets)]
    kinds = [{"on": kind, "search": True} for kind in threat.kinds(has_depth)]
    parts = [under(threat.model_copy(update=kind), targets) for kind in kinds]
    return [under(threat, reference), *parts] if reference else parts
