"""Log lines that name a cause, as signs.toml lists them. A rig's own patterns come before all of these."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass
from importlib import resources
from typing import Literal

from pytest_rig.config.protocol import LogPattern
from pytest_rig.core.outcomes import Cause

LAST_WORDS = r"exiting due to"
"""What a server logs before it gives up loading. Newer builds exit without waiting for their logger."""

EVENTS = {
    "context_shifts": r"slot context shift|input truncated",
    "evictions": r"purging slot \d+|failed to find free space in the KV cache",
}
"""Counted in every scenario, beside the rig's own."""


@dataclass(frozen=True, eq=False)
class Kind:
    """The wordings of one trouble."""

    cause: Cause
    patterns: tuple[str, ...]
    means: str = "the log shows it"
    role: Literal["cause", "end", "survived"] = "cause"
    """An `end` says that the process ended, but not why. What it `survived` explains no death."""
    until: Literal["loaded", "served"] | None = None
    """It is forgotten once the model has loaded, or also once a request has been served."""
    fatal: bool = False
    """It ends the launch even if the process lives on."""
    crash: bool = False
    """The process did not choose to end."""
    rank: int = -1

    @classmethod
    def of(cls, own: LogPattern) -> Kind:
        survived = own.cause in (Cause.CPU_FALLBACK, Cause.CONFIG_DRIFT)
        at_boot = own.cause in _BOOT_FAULTS
        role: Literal["cause", "survived"] = "survived" if survived else "cause"
        return cls(own.cause, (own.pattern,), role=role, until="loaded" if at_boot else None, fatal=own.fatal)

    @property
    def pattern(self) -> str:
        return "|".join(self.patterns)


_BOOT_FAULTS = (Cause.OUT_OF_MEMORY, Cause.BAD_MODEL, Cause.UNSUPPORTED, Cause.BAD_ARGUMENT, Cause.PORT_IN_USE)

TABLE = tomllib.loads(resources.files(__package__).joinpath("signs.toml").read_text("utf-8"))
QUOTES = tuple(pattern for pattern, _ in TABLE["quotes"])
HARMLESS = tuple(pattern for pattern, _ in TABLE["harmless"])
KINDS = {
    name: Kind(
        Cause(row["cause"]),
        tuple(pattern for pattern, _ in row["lines"]),
        rank=rank,
        **{key: value for key, value in row.items() if key not in ("cause", "lines")},
    )
    for rank, (name, row) in enumerate(TABLE["kinds"].items())
}
