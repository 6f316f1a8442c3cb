"""One agent: requests and answers, events, and heartbeats both ways."""

from __future__ import annotations

import base64
import collections
import contextlib
import functools
import itertools
import json
import queue
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, cast

from pytest_rig.agent.threads import in_background
from pytest_rig.agent.wire import GREETING, Json
from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import Cause, Finding, RigFault
from pytest_rig.hosts.bundle import BOOTSTRAP, bundle, python_argv
from pytest_rig.hosts.ssh import Ssh, detached, kill
from pytest_rig.plan.commands import at_home

if TYPE_CHECKING:
    from pytest_rig.agent.service import Service

_START_TIMEOUT = 30.0
_PYTHONS = ("python3", "python", "py")
# A job that a shell profile left in the background shares the agent's stdout, and may write at any time.
_MESSAGE = re.compile(rb'\{"(?:id|event)": .*\n')
# What ssh adds after the reason, when that came from a jump host or a proxy command.
_ECHO = re.compile(r"Connection closed by UNKNOWN|kex_exchange_identification|stdio forwarding failed")


class _NoStart(RigFault):
    """The login worked, and this Python did not. `is_absent` if the host does not know its name."""

    is_absent = False


class _Remote:
    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._call, name)


class Link:
    """Events go to `on_event`, on the link's own thread, with `t` on this machine's monotonic clock.

    When the link breaks, the last event is {"event": "lost"}.
    """

    def __init__(self, rig: RigConfig, host: str | None, python: str, on_event: Callable[[Link, Json], None]) -> None:
        self.host, self.name = host, host or "this machine"
        self.ssh = Ssh(host, rig.ssh_args, python, rig.timeouts.link) if host else None
        self.agent = cast("Service", _Remote(self._call))
        """Its methods run on the host. A refusal, or the loss of the link, raises RigFault."""
        self.lost: Finding | None = None
        self.round_trip = 0.0
        self._on_event, self._patience = on_event, rig.timeouts.link
        self._pending: dict[int, Future[Any]] = {}
        self._ids = itertools.count()
        self._outgoing: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._complaints: collections.deque[str] = collections.deque(maxlen=20)
        self._losing = threading.RLock()
        self._greeted = self._closing = self._lacks_python = False
        self._status_at_start: int | None = None
        self._heard, self._offset = time.monotonic(), 0.0

        if self.ssh:
            argv = self.ssh.argv(BOOTSTRAP, "-o", "ClearAllForwardings=yes")
        else:
            argv = python_argv(sys.executable, BOOTSTRAP)
        try:
            self._process = detached(argv)
        except OSError as error:
            raise RigFault.of(Cause.HOST_LOST, f"{self.name}: cannot run {error.filename}: {error.strerror}") from None
        settings = {"link": rig.timeouts.link, "sensor": rig.timeouts.sensor}
        wants_nvml = any(process.gpu or process.memory for process in rig.processes if process.host == host)
        self._outgoing.put(bundle(settings, with_nvml=wants_nvml))
        self._listener = in_background(self._collect_complaints)
        for task in (self._write, self._read, self._beat):
            in_background(task)
        try:
            self.facts = self.agent.hello()
            self.round_trip, self._offset = min(self._compare_clocks() for _ in range(3))
        except BaseException:
            self.close()
            if self.ssh and self.lost and self._status_at_start not in (None, 126, 127, 255):
                (fault := _NoStart(self.lost)).is_absent = self._lacks_python
                raise fault from None
            raise

    @classmethod
    def open(cls, rig: RigConfig, host: str | None, on_event: Callable[[Link, Json], None]) -> Link:
        """Unless the rig names the host's Python, the names that it has on Windows are tried too."""
        given = rig.python if isinstance(rig.python, str) else rig.python.get(host or "", _PYTHONS[0])
        faults: list[_NoStart] = []
        for python in _PYTHONS if given == _PYTHONS[0] else [given]:
            try:
                return cls(rig, host, python, on_event)
            except _NoStart as fault:
                faults.append(fault)
            except RigFault:
                if not faults:
                    raise
                break
        raise RigFault(min(faults, key=lambda fault: fault.is_absent).finding)

    def _call(self, op: str, /, *args: object, **keywords: object) -> Any:
        """Waits for as long as the agent lives: the slow requests carry their own time limits."""
        future: Future[Any] = Future()
        with self._losing:
            if self.lost:
                raise RigFault(self.lost)
            number = next(self._ids)
            self._pending[number] = future
        self._outgoing.put(json.dumps({"id": number, "op": op, "args": args, "keywords": keywords}).encode() + b"\n")
        return future.result()

    def path(self, path: str) -> str:
        return at_home(path, self.facts["home"])

    def upload(self, name: str, data: bytes) -> str:
        """Into the folder that goes when the run ends. Returns the path."""
        return self.agent.write_scratch(name, base64.b64encode(data).decode())

    def close(self) -> None:
        """The agent cleans up when its stdin closes, so a local one is never killed for being slow at that."""
        self._closing = True
        self._outgoing.put(None)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if self.lost else 3)
        self._lose("the link was closed")

    def _compare_clocks(self) -> tuple[float, float]:
        asked = time.monotonic()
        theirs = self.agent.clock()
        answered = time.monotonic()
        return answered - asked, (asked + answered) / 2 - theirs if self.ssh else 0.0

    def _write(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            while (data := self._outgoing.get()) is not None:
                pipe.write(data)
                pipe.flush()

    def _collect_complaints(self) -> None:
        assert self._process.stderr
        with self._process.stderr as pipe:
            self._complaints.extend(text for line in pipe if (text := line.decode(errors="replace").strip()))

    def _read(self) -> None:
        assert self._process.stdout
        try:
            with self._process.stdout as pipe:
                greeted = any(line.strip() == GREETING.encode() for line in pipe)
                self._heard, self._greeted = time.monotonic(), greeted
                for message in filter(None, map(_MESSAGE.search, pipe)):
                    self._heard = time.monotonic()
                    self._dispatch(json.loads(message[0]))
        except Exception as error:
            self._lose(f"its messages could not be handled: {error!r}")
        code = self._process.wait()
        self._listener.join(1)
        self._lose(self._why_it_ended(code))

    def _why_it_ended(self, code: int) -> str:
        if self._greeted:
            return f"{'the connection' if self.ssh else 'the agent'} ended with status {code}"
        complaint = next((line for line in reversed(list(self._complaints)) if not _ECHO.match(line)), "").rstrip(".")
        # cmd.exe and PowerShell give 1, and name it in the user's language. The Microsoft Store's stub gives 9009.
        is_unknown = self.ssh and code == 1 and any(self.ssh.python in line for line in list(self._complaints))
        self._status_at_start, self._lacks_python = code, bool(is_unknown) or code in (126, 127, 9009 % 256)
        if self.ssh and self._lacks_python:
            return f"it has no {self.ssh.python}; install Python 3.9 or newer, or name it in the rig's `python`"
        if self.ssh and code == 255:
            return f"{complaint or 'ssh failed'}; run `ssh {self.host} true`, which must work without a prompt"
        return complaint or f"the agent did not start (status {code})"

    def _dispatch(self, message: Json) -> None:
        if "id" in message:
            future = self._pending.pop(message["id"], None)
            if future and "cause" in message:
                first, *rest = message["message"].split("\n")
                text = f"{self.host}: {first}" if self.host else first
                future.set_exception(RigFault(Finding(Cause(message["cause"]), text, None, tuple(rest), True)))
            elif future:
                future.set_result(message["result"])
        elif message["event"] == "leaving":
            self._lose("the agent was told to end, or stopped hearing from us")
        elif message["event"] != "beat" and not self.lost:
            message["t"] += self._offset
            if "trace" in message:
                message["trace"] = [(when + self._offset, free) for when, free in message["trace"]]
            self._on_event(self, message)

    def _beat(self) -> None:
        while not self.lost:
            time.sleep(min(1.0, self._patience / 4))
            self._outgoing.put(b"\n")
            patience = self._patience if self._greeted else max(self._patience, _START_TIMEOUT)
            if time.monotonic() - self._heard > patience:
                self._lose(f"nothing was heard from it for {patience:g} s")

    def _lose(self, reason: str) -> None:
        """The event goes out before any request fails, so that nobody puts that failure down to something else."""
        with self._losing:
            if self.lost:
                return
            self.lost = Finding(Cause.HOST_LOST, f"{self.name}: {reason}")
            if not self._closing:
                self._on_event(self, {"event": "lost", "t": time.monotonic()})
        self._outgoing.put(None)
        if self.ssh or not self._greeted:  # before its greeting an agent holds nothing, and has no guardian to end it
            kill(self._process)
        while self._pending:
            self._pending.popitem()[1].set_exception(RigFault(self.lost))
