"""What ends the live launch from outside it: a breach of a floor, a lost host, a deadline or the end of a budget."""

from __future__ import annotations

import math
import time

from pytest_rig.agent.wire import Json
from pytest_rig.config.units import MIB, show_size
from pytest_rig.core.outcomes import Cause, DeadlineReached, Finding, RigFault
from pytest_rig.hosts.devices import Devices
from pytest_rig.hosts.link import Link


class Alarm:
    """Set from a link's thread, and raised in the thread of whoever calls `check`."""

    def __init__(self, devices: Devices) -> None:
        self.finding: Finding | None = None
        self.breach: Json | None = None
        """The agent's event of the breach, with the `trace` of the readings before it."""
        self.past_deadline = False
        self.budget_ends = math.inf
        """From this moment on the monotonic clock, a release may neither boot nor send a request."""
        self._devices = devices

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() > self.budget_ends

    def check(self) -> None:
        """Raise DeadlineReached or RigFault if the launch has been ended."""
        if self.past_deadline:
            raise DeadlineReached
        if self.finding:
            raise RigFault(self.finding)

    def sound(self, link: Link, event: Json) -> None:
        """Take in a "lost" or a "breach" event. A lost host replaces an earlier finding, and a breach does not."""
        if event["event"] == "lost":
            self.finding = link.lost
        elif not self.finding:
            self.breach = event
            self.finding = _explain(event, self._devices.user_of(link.host, event["device"]))


def _explain(breach: Json, process: str | None) -> Finding:
    """Turn a "breach" event into a finding against `process`, with a few of the last readings as evidence."""
    device = breach["device"]
    if breach["error"]:
        message = f"{device} could not be read ({breach['error']}), so our processes were killed"
        return Finding(Cause.FLOOR_UNMEASURABLE, message, process)
    step = max(1, len(breach["trace"]) // 5)
    trace = reversed(breach["trace"][::-step])  # counted from the end, so that the last reading is among them
    lines = tuple(f"{when - breach['t']:+.3f} s: {free / MIB:.0f} MiB free" for when, free in trace)
    reading = f"{device} fell to {show_size(breach['free'])} free, under its floor of {show_size(breach['floor'])}"
    return Finding(
        Cause.FLOOR_BREACHED, f"{reading}; our processes were killed", process, lines, key=f"floor[{device}]"
    )
