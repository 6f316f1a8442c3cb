"""The system's OpenSSH client, with the user's own config. It never prompts, and host-key checks stay as they are."""

from __future__ import annotations

import contextlib
import math
import os
import re
import shlex
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO

from pytest_rig.agent.threads import in_background
from pytest_rig.config.variables import has_drive
from pytest_rig.core.outcomes import Cause, RigFault
from pytest_rig.hosts.bundle import python_argv

# They come first, and ssh keeps the first value that it is given.
_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=10",
    "RemoteCommand=none",
    "ForwardAgent=no",
    "ForwardX11=no",
    "ControlMaster=no",  # the user's shared connection is used if it is open, but ours never becomes it
    "ServerAliveCountMax=2",
)
_LOGIN_TIMEOUT = 30.0


def _as_a_command(python: str) -> str:
    """PowerShell takes a word that begins with a quote for text, so a Windows path is quoted only where it must be."""
    if has_drive(python):
        return re.sub(r"[^\w:\\.-]+", r'"\g<0>"', python.replace("/", "\\"))
    home = "~/" if python.startswith("~/") else ""
    return home + shlex.quote(python.removeprefix(home))


@dataclass(frozen=True)
class Ssh:
    destination: str
    args: Sequence[str]
    python: str
    patience: float
    """Of silence. ssh itself gives up later, which matters only once pytest is gone."""

    def client(self, *options: str) -> list[str]:
        fixed = (*_OPTIONS, f"ServerAliveInterval={math.ceil(self.patience)}")
        words = [word for option in fixed for word in ("-o", option)]
        return ["ssh", "-T", *words, *options, *self.args, "--", self.destination]

    def argv(self, code: str, *options: str) -> list[str]:
        """Runs Python code on the host. No word of a launch ever meets the host's shell: the agent starts those."""
        _, *switches, code = python_argv(self.python, code)
        return [*self.client(*options), " ".join([_as_a_command(self.python), *switches, f'"{code}"'])]

    def cancel(self, rule: str) -> None:
        """If the user's shared connection carried a forward, it would keep it for as long as it lives."""

        def ask(argv: Sequence[str]) -> str:
            return subprocess.run(argv, input="", capture_output=True, errors="replace", timeout=5).stdout

        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            if shared := re.search(r"^controlpath (.+)", ask(self.client("-G")), re.MULTILINE):
                # Without the config, or the forwards that it names would be cancelled too.
                ask(["ssh", "-F", os.devnull, "-S", shared[1].replace("%", "%%"), "-O", "cancel", "-L", rule, "host"])


def detached(argv: Sequence[str], stderr: int | IO[bytes] = subprocess.PIPE) -> subprocess.Popen[bytes]:
    """Outside pytest's process group and a CI runner's clean-up. It ends when its stdin does."""
    env = {name: value for name, value in os.environ.items() if name != "RUNNER_TRACKING_ID"}
    if argv[0] == "ssh":
        env["SSH_ASKPASS_REQUIRE"] = "never"  # the ssh that reaches a jump host does not inherit BatchMode
    pipe = subprocess.PIPE
    return subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=stderr, env=env, start_new_session=True)


def kill(ssh: subprocess.Popen[bytes]) -> None:
    """With its proxy command, which would otherwise go on waiting for a dead link."""
    if ssh.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(ssh.pid, signal.SIGKILL)


class Forward:
    """A port here that leads to one on the host, so that a remote server can stay on its loopback."""

    def __init__(self, ssh: Ssh, address: str, port: int, timeout: float) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port: int = probe.getsockname()[1]
        self._ssh, self._rule = ssh, f"127.0.0.1:{self.port}:[{address}]:{port}"
        self._closed = threading.Event()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # Like the agent, the far end leaves when stdin closes or heartbeats stop.
        hold = (
            "import faulthandler,os;print('');print('forwarding');sys.stdout.flush();"
            f"all(iter(lambda:faulthandler.dump_traceback_later({timeout},exit=True) or os.read(0,4096),None))"
        )
        # A forward in the user's config may well be taken, by their own session. Only ours has to work.
        options = ("-o", "ExitOnForwardFailure=no", "-o", "LogLevel=INFO", "-L", self._rule)
        self._process = detached(ssh.argv(hold, *options), self._log)
        self._heart = in_background(self._beat, min(1.0, timeout / 4))
        try:
            if problem := self._problem(timeout):
                raise RigFault.of(problem[0], f"{ssh.destination}: cannot forward port {port}: {problem[1]}")
        except BaseException:
            self.close()
            raise

    def _beat(self, interval: float) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            while not self._closed.wait(interval):
                os.write(self._process.stdin.fileno(), b"\n")

    def _problem(self, timeout: float) -> tuple[Cause, str] | None:
        assert self._process.stdout
        timer = threading.Timer(max(timeout, _LOGIN_TIMEOUT), kill, [self._process])
        timer.daemon = True
        timer.start()
        try:
            ready = any(line.strip() == b"forwarding" for line in self._process.stdout)
        finally:
            timer.cancel()
        if not ready:
            return Cause.HOST_LOST, self._said().rpartition("\n")[2] or "no answer"
        if f"cannot listen to port: {self.port}" in self._said():
            return Cause.PORT_IN_USE, f"port {self.port} on this machine was taken at the last moment"
        # Whether sshd allows it shows only at the first connection.
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port), timeout) as probe:
            probe.shutdown(socket.SHUT_WR)
            probe.recv(1)
        if "administratively prohibited" in self._said():
            return Cause.RIG_UNFIT, "its sshd forbids that; set AllowTcpForwarding to yes or local there"
        return None

    def _said(self) -> str:
        return os.pread(self._log.fileno(), 1 << 20, 0).decode(errors="replace").strip()

    @property
    def is_open(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        kill(self._process)
        self._heart.join()
        with self._process, self._log:
            pass
        self._ssh.cancel(self._rule)
