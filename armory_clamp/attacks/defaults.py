"""What an audit runs unless it is told otherwise."""

from typing import Any

from armory_clamp.attacks.threats import Threat

DEFAULT = "default"  # stands for `default_attacks` in a list of attacks

DEFAULT_THREATS: list[dict[str, Any]] = [
    {"on": "anywhere"},
    {"on": "surface"},
    {"on": "anywhere", "depth_metres": 1, "only_if_read": True},
]


def default_attacks(threat: Threat) -> tuple[str, ...]:
    """Names from the catalogue."""
    if not threat.is_searched:
        return "noise", "transfer", "colour", "grey", "hide", "lure"
    return ("race",) if threat.depth_metres else ("race", "collage")
