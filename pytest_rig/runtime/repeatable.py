"""A test in a form that can be run again, with the baseline in the candidate's place."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pytest_rig.core.outcomes import Finding
from pytest_rig.runtime.allowance import Allowance
from pytest_rig.runtime.context import TestContext


@dataclass(frozen=True)
class RepeatableTest:
    name: str
    """The test's random numbers depend on it."""
    cell: str | None
    run: Callable[[Any], object]
    """Takes the `Rig` to run on. It raises RigFault for a failure, and NotApplicable for a skip."""
    skip_reason: str | None = None
    """Why the candidate skipped it, if it did."""
    allowance: Allowance = field(default_factory=Allowance)
    """The candidate's, so that both get the same work."""
    on_stand_in: bool = False
    seconds: float = 0.0
    """How long it took on the candidate."""


@dataclass(frozen=True)
class BaselineRun:
    """What came of a test on the baseline."""

    findings: list[Finding] | None
    """An empty list for a pass, and None for a skip."""
    context: TestContext
