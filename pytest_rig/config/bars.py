"""A limit on a named metric."""

from __future__ import annotations

import math
from typing import Self

from pydantic import model_validator

from pytest_rig.config.fields import Limit, Table


class Bar(Table):
    """The limits within which a metric must lie."""

    min: Limit | None = None
    """The least value that passes."""
    max: Limit | None = None
    """The greatest value that passes."""
    reference: Limit | None = None
    """A usual value."""
    below: Limit | None = None
    """The share of `reference` by which a value may lie under it."""
    above: Limit | None = None
    """The share by which it may lie over it."""
    gating: bool = True
    """If false, the value is shown against the bar and never fails."""

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.reference is None and (self.below is not None or self.above is not None):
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
        """The least value that passes: the stricter of `min` and the reference less `below`."""
        limits = [] if self.min is None else [self.min]
        if self.reference is not None and self.below is not None:
            limits.append(self.reference - abs(self.reference) * self.below)
        return max(limits, default=None)

    @property
    def highest(self) -> float | None:
        """The greatest value that passes: the stricter of `max` and the reference plus `above`."""
        limits = [] if self.max is None else [self.max]
        if self.reference is not None and self.above is not None:
            limits.append(self.reference + abs(self.reference) * self.above)
        return min(limits, default=None)

    def holds(self, value: float) -> bool:
        """Whether a value lies within the limits. NaN never does."""
        if math.isnan(value):
            return False
        if self.lowest is not None and value < self.lowest:
            return False
        return self.highest is None or value <= self.highest

    def __str__(self) -> str:
        limits = {"at least": self.lowest, "at most": self.highest, "reference": self.reference}
        text = ", ".join(f"{words} {limit:g}" for words, limit in limits.items() if limit is not None)
        return text if self.gating else f"{text} (recorded only)".lstrip()


def at_least(limit: float | str, *, gating: bool = True) -> Bar:
    """A bar with a lower limit: a number, a share such as "80%", or a size."""
    return Bar.model_validate({"min": limit, "gating": gating})


def at_most(limit: float | str, *, gating: bool = True) -> Bar:
    """A bar with an upper limit: a number, a share such as "80%", or a size."""
    return Bar.model_validate({"max": limit, "gating": gating})


def near(reference: float, *, below: float | None = None, above: float | None = None, gating: bool = True) -> Bar:
    """A bar around a usual value. `below` and `above` are the shares of it by which a metric may differ."""
    return Bar(reference=reference, below=below, above=above, gating=gating)
