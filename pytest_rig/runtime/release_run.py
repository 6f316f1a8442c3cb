"""What the tests of a run of gate_release leave for its later ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pytest_rig.judge.results import Result


@dataclass(frozen=True)
class Repeatable:
    """A test that can be run again with the baseline in the candidate's place."""

    name: str
    cell: str | None
    run: Callable[[Any], object]
    """Takes the `Rig` to run on."""
    skipped: str | None = None
    """Why the candidate skipped it."""


@dataclass
class ReleaseRun:
    tests: list[Repeatable] = field(default_factory=list)
    """Those that the candidate has passed or skipped by itself."""
    speeds: dict[str, Result] = field(default_factory=dict)
    """Two gates may ask for the same comparison."""
