"""A rig's hosts, connected: their agents, devices, programs and processes."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from pytest_rig.agent.secrets import Secrets
from pytest_rig.agent.threads import side_by_side
from pytest_rig.agent.wire import Json
from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import Cause, RigFault
from pytest_rig.hosts.alarm import Alarm
from pytest_rig.hosts.devices import Devices
from pytest_rig.hosts.link import Link
from pytest_rig.hosts.processes import Processes
from pytest_rig.hosts.programs import Programs
from pytest_rig.hosts.telemetry import Telemetry


class Hosts:
    """Holds the parts, and hands each event of an agent to the part that it concerns."""

    def __init__(self, rig: RigConfig, folder: Path, origin: float | None = None) -> None:
        """`origin` is the zero of the time axis, on the monotonic clock."""
        self.rig, self.folder = rig, folder
        self.origin = time.monotonic() if origin is None else origin
        self.links: dict[str | None, Link] = {}
        self.secrets = Secrets()
        self.secrets.learn(rig.model_dump())
        self.telemetry = Telemetry(folder / "telemetry.jsonl", self.origin)
        self.devices = Devices(rig)
        self.alarm = Alarm(self.devices)
        self.processes = Processes(rig, self.links, self.secrets, self.alarm, self.origin)
        self.programs = Programs(rig, self.links, self.devices, self.processes)

    def connect(self, host: str | None) -> Link:
        link = self.links[host] = Link.open(self.rig, host, self._on_event)
        self.devices.learn(host, link.agent.gpus())
        return link

    def close(self) -> None:
        side_by_side(Link.close, self.links.values())

    @property
    def reachable(self) -> list[Link]:
        return [link for link in self.links.values() if not link.lost]

    def sample(self) -> None:
        """Brings the telemetry up to now."""
        with contextlib.suppress(RigFault):
            side_by_side(lambda link: link.agent.sample(), self.reachable)

    def forget_breach(self) -> None:
        """A breach ends one launch, and says nothing about what comes after it."""
        if self.alarm.finding and self.alarm.finding.cause is not Cause.HOST_LOST:
            with contextlib.suppress(RigFault):
                side_by_side(lambda link: link.agent.disarm(), self.reachable)
            self.alarm.finding = next((link.lost for link in self.links.values() if link.lost), None)

    def _on_event(self, link: Link, event: Json) -> None:
        kind = event["event"]
        if kind == "sample":
            names = [key.partition("#")[0] for key in event["processes"]]
            processes = dict(zip(names, event["processes"].values(), strict=True))
            self.telemetry.add(event["t"], self.devices.with_foreign(event["devices"], names), processes)
        elif kind == "deadline":
            self.alarm.past_deadline = True
        elif kind not in ("breach", "lost"):
            self.processes.handle(event)
        elif self.links.get(link.host) is link:  # else it never connected, and `connect` says so
            self.alarm.sound(link, event)
            self.processes.stop_all()  # one rank's end is the whole launch's
