"""What an attack saw on its way, for curves and diagnostics."""

from pydantic import BaseModel, Field


class Trace(BaseModel):
    """Part of a stored record; `docs/formats.md` describes it."""

    losses: list[float | None] = Field(default=[])
    damage: list[tuple[int, float]] = Field(default=[])
    zero_gradients: bool = False
    stability: float | None = None
    used_identity: bool = False
    erased: bool = False
