"""A test in a form that can be run again, with the baseline in the candidate's place."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RepeatableTest:
    name: str
    """The test's random numbers depend on it."""
    cell: str | None
    run: Callable[[Any], object]
    """Takes the `Rig` to run on. It raises RigFault for a failure, and NotApplicable for a skip."""
    skip_reason: str | None = None
    """Why the candidate skipped it, if it did."""
