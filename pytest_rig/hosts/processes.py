"""The processes that the agents run for us."""

from __future__ import annotations

import contextlib
import itertools
import signal
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from pytest_rig.agent.secrets import Secrets
from pytest_rig.agent.threads import in_background
from pytest_rig.agent.wire import Json
from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import Cause, RigFault
from pytest_rig.hosts.alarm import Alarm
from pytest_rig.hosts.link import Link
from pytest_rig.hosts.log import Log
from pytest_rig.hosts.statuses import status_of
from pytest_rig.plan.commands import Command


class Process:
    def __init__(self, name: str, key: str, link: Link, log: Log | None) -> None:
        """Without a log, the output is kept in `output`."""
        self.name, self.key, self.link, self.log = name, key, link, log
        self.pid = 0
        self.output = self.program = ""
        self.exit_code: int | None = None
        self.exited = threading.Event()
        self.exited_at = float("inf")
        self.frozen = self.is_contained = False
        self.oom_killed = False
        self.was_outlived = False
        """By its wrapper, which we then ended. The exit code is that one's."""
        self.missing: list[str] = []
        """The DLLs for want of which it did not start."""
        if log is not None:
            log.catch_up = self.catch_up

    def handle(self, event: Json) -> None:
        if event["event"] == "frozen":
            self.frozen = True
        elif event["event"] == "exit":
            if self.log is not None:
                self.log.end(event["t"])
            self.exit_code, self.exited_at = event["code"], event["t"]
            self.oom_killed, self.missing = event.get("oom", False), event.get("missing", [])
            self.was_outlived = event.get("outlived", False)
            self.exited.set()
        elif self.log is None:
            self.output = (self.output + event["text"])[-(1 << 22) :]
        else:
            self.log.add(event["text"], event["t"])

    def catch_up(self) -> None:
        if not self.exited.is_set():
            with contextlib.suppress(RigFault):
                self.link.agent.sync()

    def usage(self, *, of_router: bool = False) -> dict[str, float]:
        """`cpu` in seconds; `peak` and `private` in bytes; `threads`; and `files`, where the host counts them."""
        return self.link.agent.usage(self.key, of_router)

    def hold_to_one_core(self, is_held: bool) -> None:
        self.link.agent.hold_to_one_core(self.key, is_held)

    def connections(self, endpoints: list[str]) -> list[Json]:
        return self.link.agent.connections(key=self.key, endpoints=endpoints)

    def clients(self) -> list[Json]:
        return self.link.agent.clients(self.key)

    def stop(self, grace: float = 0) -> None:
        """A lost host's agent does this by itself."""
        with contextlib.suppress(RigFault):
            self.link.agent.stop(key=self.key, grace=grace)

    @property
    def ending(self) -> str:
        code = self.exit_code or 0
        if self.oom_killed:
            return (
                "was ended by the kernel's OOM killer"
                + ", which a container's memory limit also calls" * self.is_contained
            )
        if self.was_outlived:
            return "ended behind a wrapper that lived on"
        if status := status_of(code):
            which = f": {', '.join(self.missing)}" * bool(self.missing)
            return f"exited with status 0x{code & 0xFFFFFFFF:08X} ({status.means}{which})"
        if code >= 0:
            return f"exited with status {code}"
        name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
        return f"was ended by {name}" + (", not ours: by a user or the kernel's OOM killer" if code == -9 else "")


class Processes:
    def __init__(
        self, rig: RigConfig, links: Mapping[str | None, Link], secrets: Secrets, alarm: Alarm, origin: float
    ) -> None:
        self.logs: list[Log] = []
        self._rig, self._links, self._secrets, self._alarm, self._origin = rig, links, secrets, alarm, origin
        self._running: dict[str, Process] = {}
        self._numbers = itertools.count(1)

    def start(self, command: Command, log_path: Path | None = None, container: Json | None = None) -> Process:
        link, key = self._links[command.host], f"{command.process}#{next(self._numbers)}"
        command.masked(self._secrets)  # so that its keys are known before its first line
        log = Log(log_path, self._rig.logs, self._secrets, self._origin) if log_path else None
        self.logs += [log] if log is not None else []
        process = self._running[key] = Process(command.process, key, link, log)
        process.pid = link.agent.spawn(key, command.argv, command.env, str(self._rig.file.parent), container)
        process.program, process.is_contained = command.argv[0], bool(container)
        return process

    def run(self, command: Command, timeout: float) -> Process:
        return self.finish(self.start(command), timeout)

    def finish(self, process: Process, timeout: float) -> Process:
        """To its end, under the floor like any other process of ours."""
        end = time.monotonic() + timeout
        try:
            while not process.exited.wait(0.05) and not process.link.lost:
                if time.monotonic() > end:
                    raise RigFault.of(Cause.STALLED, f"{process.program} did not end in {timeout:g} s", process.name)
        finally:
            process.stop()
        self._alarm.check()
        return process

    def handle(self, event: Json) -> None:
        if process := self._running.get(event["key"]):
            process.handle(event)
            if event["event"] == "exit":
                del self._running[event["key"]]

    def stop_all(self) -> None:
        for process in list(self._running.values()):
            in_background(process.stop)
