"""A limit on a named metric."""

from __future__ import annotations

from typing import Self

from pydantic import model_validator

from pytest_rig.config.fields import Limit, Table


class Bar(Table):
    min: Limit | None = None
    max: Limit | None = None
    reference: Limit | None = None
    below: Limit | None = None
    """How far under the reference a value may lie, as a share of it."""
    above: Limit | None = None
    gating: bool = True
    """False: the value is shown against the bar, and never fails."""

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        tolerances = [share for share in (self.below, self.above) if share is not None]
        if self.reference is None and tolerances:
            raise ValueError("`below` and `above` are tolerances of a `reference`; add one")
        if self.below is not None and self.below > 1:
            raise ValueError(f'`below` is a share of the reference; write "{self.below:g}%"')
        if self.gating and self.lowest is None and self.highest is None:
            raise ValueError(
                "this bar could never be missed; give `min`, `max`, or a `reference` with `below` or `above`, "
                "or say `gating = false`"
            )
        if self.lowest is not None and self.highest is not None and self.lowest > self.highest:
            raise ValueError("no value can meet this bar: its lower limit lies above its upper one")
        return self

    @property
    def lowest(self) -> float | None:
        return max(self._limits(self.min, self.below, -1), default=None)

    @property
    def highest(self) -> float | None:
        return min(self._limits(self.max, self.above, +1), default=None)

    def _limits(self, plain: float | None, tolerance: float | None, sign: int) -> list[float]:
        limits = [] if plain is None else [plain]
        if self.reference is not None and tolerance is not None:
            limits.append(self.reference + sign * abs(self.reference) * tolerance)
        return limits

    def holds(self, value: float) -> bool:
        """Written so that NaN holds nothing."""
        low, high = self.lowest, self.highest
        return value == value and (low is None or value >= low) and (high is None or value <= high)

    def __str__(self) -> str:
        limits = {"at least": self.lowest, "at most": self.highest, "reference": self.reference}
        text = ", ".join(f"{words} {limit:g}" for words, limit in limits.items() if limit is not None)
        return text if self.gating else f"{text} (recorded only)".lstrip()


def at_least(limit: float | str, *, gating: bool = True) -> Bar:
    return Bar.model_validate({"min": limit, "gating": gating})


def at_most(limit: float | str, *, gating: bool = True) -> Bar:
    return Bar.model_validate({"max": limit, "gating": gating})


def near(reference: float, *, below: float | None = None, above: float | None = None, gating: bool = True) -> Bar:
    return Bar(reference=reference, below=below, above=above, gating=gating)
