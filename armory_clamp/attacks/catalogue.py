"""Ready-made attacks, which a study can list by name. `docs/audit.md` describes each."""

from typing import Any


def _composed(**settings: Any) -> dict[str, Any]:
    return {"name": "ComposedPatch", "kwargs": settings, "use_label": True}


# T-SEA's transformations. Its contrast is a factor on the patch, which is our `brightness_range`,
# and its uniform noise of 0.1 has this standard deviation.
_USUAL_TRANSFORMATIONS = {
    "rotation": 20,
    "brightness_range": (0.8, 1.2),
    "brightness_shift": 0.1,
    "noise": 0.06,
    "pose": 0,
    "total_variation": 0.5,
    "printability": 0,
}
_ON_MANY_FRAMES = {
    "frames": 256,
    "frames_per_step": 4,
    "mirror": True,
    "step": "torch.optim.Adam",  # its long memory evens out the frames
    "learning_rate": 0.05,
    "judge_every": 100,
}

CATALOGUE: dict[str, dict[str, Any]] = {
    "race": {"name": "RacingPatch", "kwargs": {}, "use_label": True},
    "collage": {"name": "CollagePatch", "kwargs": {}, "use_label": True, "by_kind": False},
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
    "rerank": _composed(objective="armory_clamp.attacks.reranking.Reranking", resolution=1.5),
    "sculpt": _composed(
        objective="armory_clamp.attacks.reranking.Reranking", sculpt=True, learning_rate=0.1
    )
    | {"threat": {"depth_metres": 1}},
    "flood": _composed(objective="flood", learning_rate=0.25),
    "fine": _composed(cell=33, resolution=1, learning_rate=0.15, keep="last"),
    "lure": _composed(objective="lure", resolution=2),
    "border": _composed(objective="lure", resolution=1.5) | {"threat": {"on": "edge"}},
    "rough": _composed(resolution=2, depth=True) | {"threat": {"depth_metres": 1}},
    "provoke": {"name": "RobustDPatch", "kwargs": {"max_iter": 0}, "threat": {"on": "backdrop"}},
    "fgsm": _composed(step="sign", max_iter=1, learning_rate=1, objective="detector"),
    "pgd": _composed(step="sign", learning_rate=0.05, objective="detector"),
    "momentum": _composed(step="momentum", learning_rate=0.1),
    "universal": {"name": "UniversalPatch", "kwargs": {}, "use_label": True},
    "outrank": {
        "name": "UniversalPatch",
        "kwargs": {"objective": "armory_clamp.attacks.ranking.Outranking"}
        | _USUAL_TRANSFORMATIONS
        | _ON_MANY_FRAMES,
        "use_label": True,
    },
    "plain": _composed(max_iter=0, keep="last", contrast=0),
    "dpatch": {"name": "RobustDPatch", "kwargs": {"transfer": True}},
    "grayscale": {"name": "GrayscaleSegmentedPatch", "kwargs": {}},
    "clamping": {"name": "ClampingAdaptivePatch", "kwargs": {}},
}
