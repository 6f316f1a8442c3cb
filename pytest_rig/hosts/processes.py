"""The processes that the agents run for us, as pytest sees them."""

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
from pytest_rig.core.outcomes import Cause, RigFault, unfit
from pytest_rig.hosts import engines
from pytest_rig.hosts.alarm import Alarm
from pytest_rig.hosts.link import Link
from pytest_rig.hosts.log import Log
from pytest_rig.hosts.statuses import status_of
from pytest_rig.plan.commands import Command

_OUTPUT_LIMIT = 1 << 22
"""How many of its last characters are kept of the output of a process that has no log."""


class Process:
    """One process on a host. Its agent's events keep the attributes up to date."""

    def __init__(self, name: str, key: str, link: Link, log: Log | None) -> None:
        """`key` is the name by which the agent knows it. Without a `log`, the output is kept in `output`."""
        self.name = name
        self.key = key
        self.link = link
        self.log = log
        self.pid = 0
        self.program = ""
        self.output = ""
        self.exit_code: int | None = None
        self.exited = threading.Event()
        self.exited_at = float("inf")
        self.frozen = False
        self.is_contained = False
        """It runs in a container."""
        self.oom_killed = False
        self.was_outlived = False
        """It died while its wrapper script lived on. We then killed the wrapper, so the exit code is the wrapper's."""
        self.missing: list[str] = []
        """The DLLs that Windows could not find when it tried to start the process."""
        self._output_lock = threading.Lock()
        if log is not None:
            log.catch_up = self.catch_up

    def handle(self, event: Json) -> None:
        """Take in an event from the agent: "frozen", "exit" or "log"."""
        if event["event"] == "frozen":
            self.frozen = True
        elif event["event"] == "exit":
            self._record_exit(event)
        elif self.log is None:
            with self._output_lock:
                self.output = (self.output + event["text"])[-_OUTPUT_LIMIT:]
        else:
            self.log.add(event["text"], event["t"])

    def _record_exit(self, event: Json) -> None:
        if self.log is not None:
            self.log.end(event["t"])
        self.exit_code = event["code"]
        self.exited_at = event["t"]
        self.oom_killed = event.get("oom", False)
        self.missing = event.get("missing", [])
        self.was_outlived = event.get("outlived", False)
        self.exited.set()

    def take_output(self) -> str:
        """Return `output` and empty it, for a caller that shows it as it comes."""
        with self._output_lock:
            text = self.output
            self.output = ""
        return text

    def catch_up(self) -> None:
        """Wait until the agent has sent all that the process has written so far, and its exit if it has died."""
        if not self.exited.is_set():
            with contextlib.suppress(RigFault):
                self.link.agent.sync()

    def usage(self, *, of_router: bool = False) -> dict[str, float]:
        """Return `cpu` in seconds, `peak` and `private` in bytes, `threads`, and `files` where the host counts them.

        Under a router they describe the child that serves the model, unless `of_router` is true.
        """
        return self.link.agent.usage(self.key, of_router)

    def hold_to_one_core(self, is_held: bool) -> None:
        """Pin all its threads to one core, or give them their cores back."""
        self.link.agent.hold_to_one_core(self.key, is_held)

    def connections(self, endpoints: list[str]) -> list[Json]:
        """Return the TCP counters of its connections to these endpoints."""
        return self.link.agent.connections(key=self.key, endpoints=endpoints)

    def clients(self) -> list[Json]:
        """Return the TCP counters of all its connections."""
        return self.link.agent.clients(self.key)

    def stop(self, grace: float = 0) -> None:
        """Ask it to end, and kill it after `grace` seconds. On a lost host, the agent does that by itself."""
        with contextlib.suppress(RigFault):
            self.link.agent.stop(key=self.key, grace=grace)

    @property
    def engine_error(self) -> str | None:
        """What its container engine said, if the engine failed and not the program."""
        if not self.is_contained:
            return None
        last_lines = self.output.splitlines()[-20:] if self.log is None else list(self.log.reading.tail)
        return engines.engine_error(self.exit_code, last_lines)

    @property
    def engine_fault(self) -> RigFault | None:
        """The fault of the rig, if its container engine failed. That says nothing about the build."""
        error = self.engine_error
        if error is None:
            return None
        problem = f"the container engine cannot run {self.name}: {error}"
        return unfit(Cause.RIG_UNFIT, problem, self.name, fix=engines.fix_for(error))

    @property
    def ending(self) -> str:
        """How it ended, as words that follow its name: "exited with status 1"."""
        code = self.exit_code or 0
        if self.oom_killed and self.is_contained:
            return "was ended by the kernel's OOM killer, which a container's memory limit also calls"
        if self.oom_killed:
            return "was ended by the kernel's OOM killer"
        if self.was_outlived:
            return "ended behind a wrapper that lived on"
        windows_status = status_of(code)
        if windows_status:
            meaning = windows_status.means
            if self.missing:
                meaning += f": {', '.join(self.missing)}"
            return f"exited with status 0x{code & 0xFFFFFFFF:08X} ({meaning})"
        if code >= 0:
            return f"exited with status {code}"
        if code == -signal.SIGKILL:
            return "was ended by SIGKILL, not ours: by a user or the kernel's OOM killer"
        if -code in set(signal.Signals):
            return f"was ended by {signal.Signals(-code).name}"
        return f"was ended by signal {-code}"


class Processes:
    """Starts processes on a rig's hosts, and passes each event of an agent to the process that it is about."""

    def __init__(
        self, rig: RigConfig, links: Mapping[str | None, Link], secrets: Secrets, alarm: Alarm, origin: float
    ) -> None:
        self.logs: list[Log] = []
        self._rig = rig
        self._links = links
        self._secrets = secrets
        self._alarm = alarm
        self._origin = origin
        self._running: dict[str, Process] = {}
        self._numbers = itertools.count(1)

    def start(
        self, command: Command, log_path: Path | None = None, container: Json | None = None, *, cwd: str | None = None
    ) -> Process:
        """Start a command on its host, by default in the folder of rigs.toml, and return without waiting for it."""
        link = self._links[command.host]
        key = f"{command.process}#{next(self._numbers)}"
        command.masked(self._secrets)  # so that its secrets are known before its first line is logged
        log = None
        if log_path:
            log = Log(log_path, self._rig.logs, self._secrets, self._origin)
            self.logs.append(log)
        process = Process(command.process, key, link, log)
        self._running[key] = process  # before the spawn, since its events may arrive before the answer
        process.pid = link.agent.spawn(key, command.argv, command.env, cwd or str(self._rig.file.parent), container)
        process.program = command.argv[0]
        process.is_contained = bool(container)
        return process

    def run(self, command: Command, timeout: float) -> Process:
        """Start a command and wait for it, as `finish` does."""
        return self.finish(self.start(command), timeout)

    def finish(self, process: Process, timeout: float) -> Process:
        """Wait for a process to exit, and return it.

        Raises RigFault on a time-out, a breach, a lost host or a failure of its container engine.
        """
        deadline = time.monotonic() + timeout
        try:
            while not process.exited.wait(0.05) and not process.link.lost:
                if time.monotonic() > deadline:
                    message = f"{process.program} did not end in {timeout:g} s"
                    raise RigFault.of(Cause.STALLED, message, process.name, key="program-did-not-end")
        finally:
            process.stop()
        self._alarm.check()
        if fault := process.engine_fault:
            raise fault
        return process

    def handle(self, event: Json) -> None:
        """Pass an agent's event to its process."""
        process = self._running.get(event["key"])
        if process is None:
            return
        process.handle(event)
        if event["event"] == "exit":
            del self._running[event["key"]]

    def stop_all(self) -> None:
        """Kill every running process. It does not wait, so a link's own thread may call it."""
        for process in list(self._running.values()):
            in_background(process.stop)
