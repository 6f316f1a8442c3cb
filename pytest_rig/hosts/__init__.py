"""A rig's hosts, connected: their agents, devices, programs and processes.

A Windows host shows less than a Linux one:

- A process's pinned and swapped memory and the host's swap are not read, so a bar on one is not measured.
- RPC traffic is counted at the Linux end. Between two Windows processes it is unknown.
- A suspended process, and a worker's unread requests, both read as a stalled server.
- The desktop's programs may count as other users of a card, whose growth and peak are then not judged.
- The DLLs that llama-perplexity loads are unknown, so its base is made again in each run.
- An attached worker that is busy may refuse the connection, and then reads as unreachable.
- Containers are refused. WSL's sshd can be the host instead, but WSL has locks of its own.
"""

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
from pytest_rig.hosts.cuda import cuda_order
from pytest_rig.hosts.devices import Devices, follows_cuda
from pytest_rig.hosts.link import Link
from pytest_rig.hosts.processes import Processes
from pytest_rig.hosts.programs import Programs
from pytest_rig.hosts.telemetry import Telemetry


class Hosts:
    """Holds the parts, and hands each event of an agent to the part that it concerns."""

    def __init__(self, rig: RigConfig, folder: Path, origin: float | None = None) -> None:
        """`origin` is the zero of the time axis, on the monotonic clock."""
        self.rig = rig
        self.folder = folder
        self.origin = time.monotonic() if origin is None else origin
        self.links: dict[str | None, Link] = {}
        """By ssh destination. None is this machine."""
        self.secrets = Secrets()
        self.secrets.learn(rig.model_dump())
        self.telemetry = Telemetry(folder / "telemetry.jsonl", self.origin)
        self.devices = Devices(rig)
        self.alarm = Alarm(self.devices)
        self.processes = Processes(rig, self.links, self.secrets, self.alarm, self.origin)
        self.programs = Programs(rig, self.links, self.devices, self.processes)

    def connect(self, host: str | None) -> Link:
        """Start an agent on a host and learn its GPUs. The new link replaces any earlier one."""
        link = Link.open(self.rig, host, self._on_event)
        self.links[host] = link
        self.devices.learn(host, link.agent.gpus())
        for process in self.rig.owned_on(host):
            if follows_cuda(process) and process.name not in self.devices.cuda_orders:
                order = cuda_order(self.rig, process, self.devices.gpus[host], link, self.processes)
                self.devices.cuda_orders[process.name] = order
        return link

    def close(self) -> None:
        """Close every link. Each agent then gives its host back, if it has not yet."""
        side_by_side(Link.close, self.links.values())

    @property
    def reachable(self) -> list[Link]:
        return [link for link in self.links.values() if not link.lost]

    def sample(self) -> None:
        """Bring the telemetry up to now."""
        with contextlib.suppress(RigFault):
            side_by_side(lambda link: link.agent.sample(), self.reachable)

    def forget_breach(self) -> None:
        """Clear the alarm of a breach, which ends only one launch. The alarm of a lost host stays."""
        finding = self.alarm.finding
        if finding is None or finding.cause is Cause.HOST_LOST:
            return
        with contextlib.suppress(RigFault):
            side_by_side(lambda link: link.agent.disarm(), self.reachable)
        losses = [link.lost for link in self.links.values() if link.lost]
        self.alarm.finding = losses[0] if losses else None

    def _on_event(self, link: Link, event: Json) -> None:
        kind = event["event"]
        if kind == "sample":
            self._add_sample(event)
        elif kind == "deadline":
            self.alarm.past_deadline = True
        elif kind in ("breach", "lost"):
            if self.links.get(link.host) is link:  # else it never connected, and `connect` says so
                self.alarm.sound(link, event)
                self.processes.stop_all()  # a launch cannot go on without any one of its processes
        else:
            self.processes.handle(event)

    def _add_sample(self, event: Json) -> None:
        names = [key.partition("#")[0] for key in event["processes"]]  # a key is NAME#NUMBER
        memory_by_name = dict(zip(names, event["processes"].values(), strict=True))
        self.telemetry.add(event["t"], self.devices.with_foreign_counts(event["devices"], names), memory_by_name)
