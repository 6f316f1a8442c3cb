"""What ends the live launch from outside it: a breach of a floor, a lost host, or the deadline."""

from __future__ import annotations

from pytest_rig.agent.wire import Json
from pytest_rig.config.units import MIB, show_size
from pytest_rig.core.outcomes import Cause, DeadlineReached, Finding, RigFault
from pytest_rig.hosts.devices import Devices
from pytest_rig.hosts.link import Link


class Alarm:
    def __init__(self, devices: Devices) -> None:
        self.finding: Finding | None = None
        self.breach: Json | None = None
        """As the agent reported it, with its trace."""
        self.past_deadline = False
        self._devices = devices

    def check(self) -> None:
        if self.past_deadline:
            raise DeadlineReached
        if self.finding:
            raise RigFault(self.finding)

    def sound(self, link: Link, event: Json) -> None:
        if event["event"] == "lost":
            self.finding = link.lost
        elif not self.finding:
            self.breach = event
            self.finding = _explain(event, self._devices.user_of(link.host, event["device"]))


def _explain(breach: Json, process: str | None) -> Finding:
    device = breach["device"]
    if breach["error"]:
        message = f"{device} could not be read ({breach['error']}), so our processes were killed"
        return Finding(Cause.FLOOR_UNMEASURABLE, message, process)
    trace = breach["trace"][:: -max(1, len(breach["trace"]) // 5)][::-1]
    lines = tuple(f"{when - breach['t']:+.3f} s: {free / MIB:.0f} MiB free" for when, free in trace)
    reading = f"{device} fell to {show_size(breach['free'])} free, under its floor of {show_size(breach['floor'])}"
    return Finding(Cause.FLOOR_BREACHED, f"{reading}; our processes were killed", process, lines)
