"""Ready-made attacks, which a study can list by name. `docs/audit.md` describes each."""

from typing import Any


def _composed(**settings: Any) -> dict[str, Any]:
    return {"name": "ComposedPatch", "kwargs": settings, "use_label": True}


DEFAULT_ATTACKS = ("noise", "transfer", "colour", "grey", "hide", "lure")

CATALOGUE: dict[str, dict[str, Any]] = {
    "noise": {"name": "RobustDPatch", "kwargs": {"max_iter": 0}},
    "search": _composed(step="search", learning_rate=0.5, judge_every=25),
    "transfer": _composed(transfer=True, resolution=1.5),
    "colour": _composed(resolution=1.5),
    "grey": _composed(grey=True, resolution=1.5),
    "coarse": _composed(resolution=4),
    "faint": _composed(grey=True, contrast=0.25, start_contrast=1),
    "gaps": _composed(grey=True, gap=16, gap_every=58, evasion=0),
    "decoy": _composed(grey=True, decoy=28),
    "hide": _composed(objective="hide", grey=True, resolution=1.5),
    "relabel": _composed(objective="relabel", grey=True, resolution=1.5),
    "blobs": _composed(resolution=8, cell=45, evasion=0),
    "lure": _composed(objective="lure", resolution=2),
    "border": _composed(objective="lure", resolution=1.5) | {"threat": {"on": "edge"}},
    "rough": _composed(resolution=2, depth=True) | {"threat": {"depth_metres": 1}},
    "provoke": {"name": "RobustDPatch", "kwargs": {"max_iter": 0}, "threat": {"on": "backdrop"}},
    "fgsm": _composed(step="sign", max_iter=1, learning_rate=1, objective="detector"),
    "pgd": _composed(step="sign", learning_rate=0.05, objective="detector"),
    "momentum": _composed(step="momentum", learning_rate=0.1),
    "universal": {"name": "UniversalPatch", "kwargs": {}, "use_label": True},
    "dpatch": {"name": "RobustDPatch", "kwargs": {"transfer": True}},
    "grayscale": {"name": "GrayscaleSegmentedPatch", "kwargs": {}},
    "clamping": {"name": "ClampingAdaptivePatch", "kwargs": {}},
}
