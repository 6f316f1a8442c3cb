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
"""Patterns whose lines are counted in every scenario, beside the rig's own."""

_BOOT_FAULTS = (Cause.OUT_OF_MEMORY, Cause.BAD_MODEL, Cause.UNSUPPORTED, Cause.BAD_ARGUMENT, Cause.PORT_IN_USE)


@dataclass(frozen=True, eq=False)
class Kind:
    """One kind of trouble, with the patterns of all the lines that show it."""

    cause: Cause
    patterns: tuple[str, ...]
    means: str = "the log shows it"
    """What such a line tells, in words for the user."""
    role: Literal["cause", "end", "survived"] = "cause"
    """A `cause` can explain a death. An `end` says that the process ended, but not why. `survived` explains none."""
    until: Literal["loaded", "served"] | None = None
    """The sign is forgotten once the model has loaded; with `served`, also once a request has been served."""
    fatal: bool = False
    """The line ends the launch even if the process lives on."""
    crash: bool = False
    """The line shows that the process did not choose to end."""
    reads_quotes: bool = False
    """Its patterns may look into the text that a line quotes. A user can forge that, so it must explain no death."""
    rank: int = -1
    """The place in signs.toml, where the most telling kind comes first. A rig's own pattern has -1."""
    name: str = ""
    """The name in signs.toml."""

    @classmethod
    def of(cls, own: LogPattern) -> Kind:
        """Return the kind for one of the `logs.patterns` of a rig."""
        role: Literal["cause", "survived"] = "cause"
        if own.cause in (Cause.CPU_FALLBACK, Cause.CONFIG_DRIFT):
            role = "survived"
        until: Literal["loaded"] | None = "loaded" if own.cause in _BOOT_FAULTS else None
        return cls(own.cause, (own.pattern,), role=role, until=until, fatal=own.fatal)

    @property
    def pattern(self) -> str:
        """One regular expression that matches any of the kind's lines."""
        return "|".join(self.patterns)

    @property
    def is_from_rig(self) -> bool:
        """Whether the kind is a pattern from rigs.toml rather than a built-in one."""
        return self.rank < 0


@dataclass(frozen=True)
class Sign:
    """A kind of trouble that one log shows, with the first lines that show it."""

    cause: Cause
    fatal: bool
    """It ends the launch even if the process lives on."""
    lines: tuple[str, ...]
    kind: Kind


def _patterns(entries: list[list[str]]) -> tuple[str, ...]:
    """Return the patterns of a list in signs.toml, in which each stands beside a sample line."""
    return tuple(pattern for pattern, _sample in entries)


def _built_in_kinds() -> dict[str, Kind]:
    """Return the kinds of signs.toml by name, in the file's order."""
    kinds = {}
    for rank, (name, row) in enumerate(TABLE["kinds"].items()):
        options = {key: value for key, value in row.items() if key not in ("cause", "lines")}
        kinds[name] = Kind(Cause(row["cause"]), _patterns(row["lines"]), rank=rank, name=name, **options)
    return kinds


TABLE = tomllib.loads(resources.files(__package__).joinpath("signs.toml").read_text("utf-8"))
QUOTES = _patterns(TABLE["quotes"])
HARMLESS = _patterns(TABLE["harmless"])
KINDS = _built_in_kinds()
