"""How long a release may keep production down, and what earlier runs say that it will take."""

from __future__ import annotations

import contextlib
import math
import time
from pathlib import Path

from pytest_rig.core.outcomes import Cause, InputError, Release, RigFault, unfit
from pytest_rig.plan.launch import Launch
from pytest_rig.plugin.deadline import Deadline
from pytest_rig.record.contents import RECORD
from pytest_rig.record.folder import read_record
from pytest_rig.record.model import RigRecord
from pytest_rig.report.digest import duration
from pytest_rig.runtime.budget import DEFAULT_DOWNTIME, Pace, restore_seconds
from pytest_rig.runtime.session import RigSession

_RUNS_READ = 10
_TO_COMPARE = 10
"""Seconds. A deadline ends the tests that only compare, too."""
_COMFORT = 1.3
"""A deadline that is named to the user is this much longer than the shortest, as boots and rates vary."""


class Downtime:
    """A release's budget: the time until `--rig-deadline`, or else a quarter of an hour of downtime."""

    def __init__(self, session: RigSession, deadline: Deadline, share: float) -> None:
        """`share` is the part of the time until a deadline that the budget gets. Other tests need the rest."""
        self.least: float | None = None
        """The fewest seconds of downtime that would do, once that has been measured."""
        self._session = session
        self._deadline = deadline
        self._share = share
        self._for_others = 0.0 if deadline.at is None else session.time_left * (1 - share)
        self.total = self.left(None)

    def left(self, pace: Pace | None) -> float:
        """Seconds from now until the rig must be given back."""
        if self._deadline.at is not None:
            return self._session.time_left - self._for_others - _TO_COMPARE
        return DEFAULT_DOWNTIME - self._session.lease.downtime - self._to_restore(pace)

    def has_time_to_restore(self, pace: Pace | None) -> bool:
        """Whether production can come back now, and still leave the tests that compare their time."""
        return self._session.time_left > 2 * self._to_restore(pace) + _TO_COMPARE

    def _to_restore(self, pace: Pace | None) -> float:
        return restore_seconds(pace) if pace and self._session.lease.can_stop_production else 0.0

    def require(self, pace: Pace, seconds: float) -> None:
        """Notes that the work needs that many more seconds at least, and raises RigFault if fewer are left."""
        self.least = pace.boot_seconds + seconds + self._to_restore(pace)
        if seconds > self.left(pace):
            measured = f"{pace.prefill_rate:.0f} tokens a second of prefill and {pace.decode_rate:.1f} of decode"
            raise self._too_short(self.least, f"with a boot of {duration(pace.boot_seconds)}, {measured}")

    def enforce(self, pace: Pace) -> None:
        """Ends all work on the rig when the default budget is spent, if production is down for it."""
        if self._deadline.at is None and "drained" in self._session.lease.production:
            self._session.hosts.alarm.budget_ends = time.monotonic() + self.left(pace)

    def forecast(self, baseline: Launch, runs: Path) -> str:
        """The line to show before production stops. Raises RigFault if, by an earlier run, time is too short."""
        earlier = _earlier_releases(baseline, runs)
        left = self.left(None)
        if earlier and (least := earlier[-1].least_downtime or 0) > left:
            self.least = least
            raise self._too_short(least, "going by its last run")
        line = f"the test of your launch is planned to take up to {duration(left)}"
        if self._session.lease.can_stop_production and self._deadline.at is None:
            line = f"production will be down for {duration(left)} at most"
        elif self._session.lease.can_stop_production:
            line = f"production will be down for up to {duration(left)} of tests; the rest of the deadline is kept"
            line += " for its start (timeouts.restore)"
        whole_runs = [rig.downtime for rig in earlier if rig.release is Release.DEPLOY and rig.downtime]
        if whole_runs and whole_runs[-1] < left:
            line += f"; last time it was {duration(whole_runs[-1])}"
        return line

    def _too_short(self, least: float, evidence: str) -> RigFault:
        minutes = math.ceil(self._deadline.needed_for(least * _COMFORT / self._share) / 60)
        problem = f"this launch needs {duration(least)} of downtime or more ({evidence}), and has less"
        return unfit(Cause.NOT_MEASURED, problem, fix=f"run it with --rig-deadline={minutes}min")


def _earlier_releases(baseline: Launch, runs: Path) -> list[RigRecord]:
    """The latest releases that measured the pace of the same launch on this rig, oldest first."""
    found = []
    with contextlib.suppress(OSError):  # `prune` may remove a run meanwhile
        for path in sorted(runs.glob(f"*/{RECORD}"), key=lambda path: path.stat().st_mtime)[-_RUNS_READ:]:
            with contextlib.suppress(InputError):
                rig = read_record(path).rigs.get(baseline.rig.name)
                if rig and rig.least_downtime and any(boot.shape == baseline.shape for boot in rig.launches):
                    found.append(rig)
    return found
