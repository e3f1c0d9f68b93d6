"""What an attack saw on its way, for curves and diagnostics."""

from pydantic import BaseModel, Field

UNSTABLE = 0.2  # the cosine between gradients a few levels apart, under which they are of no use


class Trace(BaseModel):
    """Part of a stored record; `docs/formats.md` describes it."""

    loss: str | None = None
    path: str | None = None
    losses: list[float | None] = Field(default=[])
    damage: list[tuple[int, float]] = Field(default=[])
    moved: bool | None = None  # whether any step changed the patch
    zero_gradients: bool = False
    stability: float | None = None
    used_identity: bool = False
    erased: bool = False
    blind_to_alarm: bool = False
