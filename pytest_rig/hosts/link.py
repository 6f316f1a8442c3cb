"""The connection to one agent: requests and answers, events, and heartbeats both ways."""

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
from pytest_rig.hosts.ssh import Ssh, kill_group, start_detached
from pytest_rig.plan.commands import expand_home

if TYPE_CHECKING:
    from pytest_rig.agent.service import Service

_START_TIMEOUT = 30.0
_SSH_FAILED = 255
_COMMAND_NOT_RUN = (126, 127)
_STORE_STUB = 9009 % 256
"""The status of the python.exe that Windows ships, which only points to the Microsoft Store."""
_PYTHONS = ("python3", "python", "py")
# A job that a shell profile left in the background shares the agent's stdout, and may write at any time.
_MESSAGE = re.compile(rb'\{"(?:id|event)": .*\n')
# What ssh adds after the reason, when that came from a jump host or a proxy command.
_SSH_AFTERTHOUGHT = re.compile(r"Connection closed by UNKNOWN|kex_exchange_identification|stdio forwarding failed")


class _PythonFailed(RigFault):
    """The login worked, but this Python did not start the agent. `is_absent`: the host does not know its name."""

    def __init__(self, finding: Finding, *, is_absent: bool) -> None:
        super().__init__(finding)
        self.is_absent = is_absent


class _AgentProxy:
    """Turns a call of any method into `call(name, ...)`."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._call, name)


class Link:
    """Starts an agent, here or through ssh, and talks to it over its stdin and stdout.

    Events go to `on_event`, on the link's own thread, with `t` on this machine's monotonic clock. When the link
    breaks, the last event is {"event": "lost"}.
    """

    def __init__(self, rig: RigConfig, host: str | None, python: str, on_event: Callable[[Link, Json], None]) -> None:
        self.host = host
        self.name = host or "this machine"
        self.ssh = Ssh(host, rig.ssh_args, python, rig.timeouts.link) if host else None
        self.agent = cast("Service", _AgentProxy(self._call))
        """Its methods run on the host. A refusal, or the loss of the link, raises RigFault."""
        self.lost: Finding | None = None
        self.round_trip = 0.0
        self._on_event = on_event
        self._timeout = rig.timeouts.link
        self._pending: dict[int, Future[Any]] = {}
        self._ids = itertools.count()
        self._outgoing: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._stderr_tail: collections.deque[str] = collections.deque(maxlen=20)
        self._losing = threading.RLock()
        self._greeted = False
        self._closing = False
        self._lacks_python = False
        self._status_before_greeting: int | None = None
        self._last_heard = time.monotonic()
        self._clock_offset = 0.0

        self._process = self._start_python()
        settings = {"link": rig.timeouts.link, "sensor": rig.timeouts.sensor}
        wants_nvml = any(process.gpu or process.memory for process in rig.processes if process.host == host)
        self._outgoing.put(bundle(settings, with_nvml=wants_nvml))
        self._stderr_reader = in_background(self._read_stderr)
        for task in (self._write, self._read, self._send_heartbeats):
            in_background(task)
        try:
            self.facts = self.agent.hello()
            # The quickest exchange gives the best estimate.
            self.round_trip, self._clock_offset = min(self._compare_clocks() for _ in range(3))
        except BaseException:
            self.close()
            # After these statuses, another name for Python would not help: see `open`.
            is_final = self._status_before_greeting in (None, *_COMMAND_NOT_RUN, _SSH_FAILED)
            if self.ssh and self.lost and not is_final:
                raise _PythonFailed(self.lost, is_absent=self._lacks_python) from None
            raise

    @classmethod
    def open(cls, rig: RigConfig, host: str | None, on_event: Callable[[Link, Json], None]) -> Link:
        """Return a link to a host. Unless the rig names its Python, the names that it has on Windows are tried too."""
        given = rig.python if isinstance(rig.python, str) else rig.python.get(host or "", _PYTHONS[0])
        candidates = _PYTHONS if given == _PYTHONS[0] else (given,)
        failures: list[_PythonFailed] = []
        for python in candidates:
            try:
                return cls(rig, host, python, on_event)
            except _PythonFailed as failure:
                failures.append(failure)
            except RigFault:
                if not failures:
                    raise
                break
        # A Python that exists and failed says more than one that is absent.
        existing = [failure for failure in failures if not failure.is_absent]
        raise RigFault((existing or failures)[0].finding)

    def path(self, path: str) -> str:
        """Return a path with a leading ~ replaced by the home on this link's host."""
        return expand_home(path, self.facts["home"])

    def upload(self, name: str, data: bytes) -> str:
        """Write a file into the host's scratch folder, which goes when the run ends. Returns its path there."""
        return self.agent.write_scratch(name, base64.b64encode(data).decode())

    def close(self) -> None:
        """Close the agent's stdin, at which it cleans up and exits. A local one is not killed if that takes long."""
        self._closing = True
        self._outgoing.put(None)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if self.lost else 3)
        self._lose("the link was closed")

    def _start_python(self) -> subprocess.Popen[bytes]:
        """Start the Python, or the ssh that leads to it, which will read the agent from its stdin."""
        if self.ssh:
            argv = self.ssh.argv(BOOTSTRAP, "-o", "ClearAllForwardings=yes")
        else:
            argv = python_argv(sys.executable, BOOTSTRAP)
        try:
            return start_detached(argv)
        except OSError as error:
            raise RigFault.of(Cause.HOST_LOST, f"{self.name}: cannot run {error.filename}: {error.strerror}") from None

    def _call(self, op: str, /, *args: object, **keywords: object) -> Any:
        """Send a request and return its result. It waits while the agent lives: slow requests have their own limits."""
        future: Future[Any] = Future()
        with self._losing:
            if self.lost:
                raise RigFault(self.lost)
            number = next(self._ids)
            self._pending[number] = future
        self._outgoing.put(json.dumps({"id": number, "op": op, "args": args, "keywords": keywords}).encode() + b"\n")
        return future.result()

    def _compare_clocks(self) -> tuple[float, float]:
        """Return the time of one round trip, and what must be added to the agent's clock to give ours."""
        asked = time.monotonic()
        theirs = self.agent.clock()
        answered = time.monotonic()
        offset = (asked + answered) / 2 - theirs if self.ssh else 0.0
        return answered - asked, offset

    def _write(self) -> None:
        """Write what is queued to the agent's stdin, and close that when None is queued."""
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            for data in iter(self._outgoing.get, None):
                pipe.write(data)
                pipe.flush()

    def _read_stderr(self) -> None:
        assert self._process.stderr
        with self._process.stderr as pipe:
            for line in pipe:
                text = line.decode(errors="replace").strip()
                if text:
                    self._stderr_tail.append(text)

    def _read(self) -> None:
        """Skip to the agent's greeting, handle its messages until its stdout closes, and then give the link up."""
        assert self._process.stdout
        try:
            with self._process.stdout as pipe:
                greeted = any(line.strip() == GREETING.encode() for line in pipe)
                self._last_heard = time.monotonic()
                self._greeted = greeted
                for line in pipe:
                    message = _MESSAGE.search(line)
                    if message:
                        self._last_heard = time.monotonic()
                        self._dispatch(json.loads(message[0]))
        except Exception as error:
            self._lose(f"its messages could not be handled: {error!r}")
        code = self._process.wait()
        self._stderr_reader.join(1)
        if self._greeted:
            what = "the connection" if self.ssh else "the agent"
            self._lose(f"{what} ended with status {code}")
        else:
            self._status_before_greeting = code
            self._lacks_python = self._shows_missing_python(code)
            self._lose(self._why_it_did_not_start(code))

    def _shows_missing_python(self, code: int) -> bool:
        """Tell whether this exit status, with what was written to stderr, means that the host has no such Python."""
        if code in (*_COMMAND_NOT_RUN, _STORE_STUB):
            return True
        # cmd.exe and PowerShell give 1, and name the command in a message in the user's language.
        return self.ssh is not None and code == 1 and any(self.ssh.python in line for line in list(self._stderr_tail))

    def _why_it_did_not_start(self, code: int) -> str:
        """Return the reason for the user, with its fix where we know one."""
        reasons = [line for line in list(self._stderr_tail) if not _SSH_AFTERTHOUGHT.match(line)]
        reason = reasons[-1].rstrip(".") if reasons else ""
        if self.ssh and self._lacks_python:
            return f"it has no {self.ssh.python}; install Python 3.9 or newer, or name it in the rig's `python`"
        if self.ssh and code == _SSH_FAILED:
            return f"{reason or 'ssh failed'}; run `ssh {self.host} true`, which must work without a prompt"
        return reason or f"the agent did not start (status {code})"

    def _dispatch(self, message: Json) -> None:
        """Pass an answer to the request that waits for it, or an event to `on_event`."""
        if "id" in message:
            self._resolve(message)
        elif message["event"] == "leaving":
            self._lose("the agent was told to end, or stopped hearing from us")
        elif message["event"] != "beat" and not self.lost:
            message["t"] += self._clock_offset
            if "trace" in message:
                message["trace"] = [(when + self._clock_offset, free) for when, free in message["trace"]]
            self._on_event(self, message)

    def _resolve(self, answer: Json) -> None:
        """Complete a pending request. A refusal becomes a RigFault that does not blame the build under test."""
        future = self._pending.pop(answer["id"], None)
        if future is None:
            return
        if "cause" not in answer:
            future.set_result(answer["result"])
            return
        first_line, *evidence = answer["message"].split("\n")
        text = f"{self.host}: {first_line}" if self.host else first_line
        future.set_exception(RigFault(Finding(Cause(answer["cause"]), text, lines=tuple(evidence), blameless=True)))

    def _send_heartbeats(self) -> None:
        """Send an empty line every second or so, and give the link up if the agent has been silent for too long."""
        while not self.lost:
            time.sleep(min(1.0, self._timeout / 4))
            self._outgoing.put(b"\n")
            timeout = self._timeout if self._greeted else max(self._timeout, _START_TIMEOUT)
            if time.monotonic() - self._last_heard > timeout:
                self._lose(f"nothing was heard from it for {timeout:g} s")

    def _lose(self, reason: str) -> None:
        """Mark the link as lost, once, and fail every pending request.

        The "lost" event goes out before any request fails, so that nobody blames that failure on something else.
        """
        with self._losing:
            if self.lost:
                return
            self.lost = Finding(Cause.HOST_LOST, f"{self.name}: {reason}")
            if not self._closing:
                self._on_event(self, {"event": "lost", "t": time.monotonic()})
        self._outgoing.put(None)
        if self.ssh or not self._greeted:  # before its greeting an agent holds nothing, and has no guardian to end it
            kill_group(self._process)
        while self._pending:
            _, future = self._pending.popitem()
            future.set_exception(RigFault(self.lost))
