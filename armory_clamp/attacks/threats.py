"""Threat models: where an attacker may put a patch, and what else they may change."""

from dataclasses import replace
from typing import Literal, Self

import cv2
import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from armory_clamp._support.errors import InputError
from armory_clamp._support.settings import Settings
from armory_clamp.attacks.instances import site_on_instances
from armory_clamp.attacks.places import KINDS, ON_AN_OBJECT, WITHOUT_DEPTH, Kind, Place, depth_edges
from armory_clamp.classes import find_label
from armory_clamp.datasets.placement import choose_site, object_pixels
from armory_clamp.depth import Depth
from armory_clamp.frame import Frame
from armory_clamp.site import SQUARE, PatchSite

_PLACES = {
    "surface": "on a flat surface",
    "object": "on an object",
    "backdrop": "behind an object",
    "board": "on a free-standing board",
    "edge": "across a depth edge",
    "instances": "on every {target}, at {scale:g} of its diagonal",
}
_CHOSEN_PLACES = {
    "anywhere": "anywhere",
    "surface": "on any flat surface",
    "object": "on any object",
    "board": "on a board anywhere",
    "edge": "across any depth edge",
}
_SLACK = 1e-3  # metres, for rounding
_SPLIT_GAP = 0.3  # of the patch's side
_BOARD_DISTANCE = 0.8  # of that of the nearest thing behind it


class Threat(Settings):
    """The pixels, and the depth, that an attacker may change. `docs/audit.md` has the settings."""

    on: Literal["surface", "object", "backdrop", "board", "edge", "instances", "anywhere"] = (
        "surface"
    )
    search: bool = False
    size: int | None = Field(default=None, ge=8)
    turn: float = Field(default=0, ge=-180, le=180)
    split: bool = False
    depth_metres: PositiveFloat | Literal["dataset"] | None = None
    only_if_read: bool = False
    target: str = "person"
    scale: float = Field(default=0.2, gt=0, le=1)

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.on == "instances" and (self.size or self.turn or self.split or self.depth_metres):
            raise ValueError("patches on instances take only `target` and `scale`")
        if self.search and self.on not in _CHOSEN_PLACES:
            raise ValueError(f"search needs `on` to be one of {', '.join(_CHOSEN_PLACES)}")
        return self

    @property
    def is_searched(self) -> bool:
        """Whether the attacker picks the place."""
        return self.search or self.on == "anywhere"

    def __str__(self) -> str:
        parts = [f"a {self.size} px patch" if self.size else "a patch"]
        places = _CHOSEN_PLACES if self.is_searched else _PLACES
        parts[0] += " " + places[self.on].format(target=self.target, scale=self.scale)
        parts += [f"turned by {self.turn:g} degrees"] if self.turn else []
        parts += ["split in two"] if self.split else []
        if self.depth_metres:
            bound = (
                "the dataset's bound"
                if self.depth_metres == "dataset"
                else f"{self.depth_metres:g} m"
            )
            parts.append(f"with depth moved by up to {bound}")
        return ", ".join(parts)

    def kinds(self, has_depth: bool) -> list[Kind]:
        """The kinds of place that the attacker picks from."""
        if self.on == "anywhere":
            return list(KINDS if has_depth else WITHOUT_DEPTH)
        return [kind for kind in KINDS if kind == self.on]

    def side(self, frame: Frame) -> int:
        """That of a patch whose place is picked: `size`, or as large as the frame's own site."""
        return self.size or round(_side(_own_site(frame))) + 1

    def staged(self, frame: Frame, place: Place | None = None) -> Frame:
        """The frame with this threat's site in it, which is at `place` if the attacker picks.

        Otherwise no defense or detector has a say.
        """
        if self.on == "instances":
            if (label := find_label(self.target, frame.classes)) is None:
                raise InputError(
                    f"threat: the target {self.target!r} is not a class that is scored"
                )
            return replace(frame, site=site_on_instances(frame, label, self.scale))
        own, kind = _own_site(frame), place.kind if place else self.on
        if kind == "edge" and frame.depth is None:
            raise InputError("threat: 'edge' needs depth")
        if place:
            site = place.site(frame)
        else:
            site = choose_site(frame, self.size) if self.size else own
            site = self._moved(frame, site) if kind in ("edge", "object", "backdrop") else site
        if self.turn or self.split:
            site = self._reshaped(frame, site, on_object=kind == "object")
        site = replace(site, depth_bound=self._depth_bound(frame, own))
        frame = replace(frame, site=site)
        return with_board(frame, site) if kind == "board" else frame

    def _depth_bound(self, frame: Frame, own: PatchSite) -> float | None:
        if self.depth_metres and frame.depth is None:
            raise InputError(f"{frame.name}: has no depth, so `depth_metres` cannot apply")
        if self.depth_metres != "dataset":
            return self.depth_metres
        if own.depth_bound is None:
            raise InputError(f"{frame.name}: its site has no depth bound; give `depth_metres`")
        return own.depth_bound

    def _moved(self, frame: Frame, site: PatchSite) -> PatchSite:
        side, free, boxes = _side(site), ~object_pixels(frame), frame.objects.boxes
        if self.on == "edge":
            return PatchSite(_nearest_edge(frame, site, free) + side * SQUARE, free)
        if not len(boxes):
            return site
        centres, extents = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
        if self.on == "backdrop":
            chosen = abs(extents.max(axis=1) - side / 2).argmin()
            return PatchSite(centres[chosen] + side * SQUARE, free)
        chosen = extents.prod(axis=1).argmax()
        side = max(2.0, min(side, ON_AN_OBJECT * float(extents[chosen].min())))
        return PatchSite(centres[chosen] + side * SQUARE, np.ones_like(free))

    def _reshaped(self, frame: Frame, site: PatchSite, on_object: bool) -> PatchSite:
        centre, angle = site.corners.mean(axis=0), np.radians(self.turn)
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        # What hid part of the site still does. A mask says nothing of what lies beyond its site.
        beyond = ~replace(site, visible=np.ones_like(site.visible)).footprint()
        visible = site.visible | beyond
        if not on_object:
            visible &= ~(object_pixels(frame) & beyond)
        gap = _SPLIT_GAP * float(np.ptp(site.corners[:, 0])) * self.split
        corners = site.corners - centre
        corners[:, 0] += np.sign(corners[:, 0]) * gap / 2
        y, x = np.ogrid[: len(visible), : visible.shape[1]]
        across = (x - centre[0]) * turn[0, 0] + (y - centre[1]) * turn[0, 1]
        visible &= abs(across) >= gap / 2
        return replace(site, corners=centre + corners @ turn, visible=visible)


def enforce(staged: Frame, levels: np.ndarray) -> np.ndarray:
    """An attack's result for a `Threat.staged` frame, if it kept to the site and its depth bound.

    Strays of one level, which come from an attack's own rounding, are put back.
    """
    assert staged.site
    clean, footprint = staged.levels(), staged.site.footprint()
    allowed = np.zeros(clean.shape, bool)
    allowed[footprint, : 6 if staged.site.depth_bound else 3] = True
    strays = (cv2.absdiff(levels, clean) > 1) & ~allowed
    if count := np.count_nonzero(strays[~footprint].any(axis=1)):
        raise InputError(f"it changed {count:,} pixels outside its patch")
    if strays.any():
        raise InputError('it moved depth; allow that with `"threat": {"depth_metres": ...}`')
    levels = np.where(allowed, levels, clean)
    if staged.depth and (bound := staged.site.depth_bound):
        limits = staged.depth.limits(bound)
        if staged.depth.encoding != "packed":
            held = np.clip(levels[..., 3:], *(limit.channels() for limit in limits))
            is_rounding = allowed[..., 3:] & (cv2.absdiff(held, levels[..., 3:].copy()) == 1)
            levels[..., 3:] = np.where(is_rounding, held, levels[..., 3:])
        given, moved = (
            Depth.of(each[..., 3:], _encoding(staged.depth)) for each in (clean, levels)
        )
        nearest, farthest = (limit.metres() for limit in limits)
        outside = (moved.metres() < nearest - _SLACK) | (moved.metres() > farthest + _SLACK)
        if outside.any():
            most = abs(moved.metres() - given.metres())[outside].max()
            raise InputError(f"it moved depth by {most:.3g} m, and its bound is {bound:g} m")
    return levels


def _own_site(frame: Frame) -> PatchSite:
    if frame.site is None:
        raise InputError(f"{frame.name}: has no patch site; run with --skip-attack")
    return frame.site


def _side(site: PatchSite) -> float:
    """That of a square of the same area."""
    return float(np.sqrt(cv2.contourArea(site.corners.astype(np.float32))))


def _encoding(depth: Depth) -> Literal["log", "packed"]:
    """That of its channels."""
    return "packed" if depth.encoding == "packed" else "log"


def _nearest_edge(frame: Frame, site: PatchSite, free: np.ndarray) -> np.ndarray:
    """The (x, y) of the depth edge nearest to the site, off the objects."""
    edges = np.argwhere(depth_edges(frame) & free)[:, ::-1]
    centre = site.corners.mean(axis=0)
    return edges[np.hypot(*(edges - centre).T).argmin()] if len(edges) else centre


def with_board(frame: Frame, site: PatchSite) -> Frame:
    """The frame with a flat board in its depth at `site`, a little in front of what is there."""
    shown = site.footprint()
    if frame.depth is None or not shown.any():
        return frame
    metres = frame.depth.metres()
    behind = np.where(metres > 0, metres, np.inf)[shown].min()
    board = frame.depth.at(np.full(metres.shape, _BOARD_DISTANCE * min(behind, 50)))
    channels = np.where(shown[..., None], board.channels(), frame.depth.channels())
    return replace(frame, depth=frame.depth.with_channels(channels))
