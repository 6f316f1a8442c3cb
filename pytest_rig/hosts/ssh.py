"""The system's OpenSSH client, with the user's own config. It never prompts, and host-key checks stay as they are.

What the login's banner or profile prints is ignored. A profile must not read standard input, which carries the agent.
"""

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


def _quote_program(python: str) -> str:
    """Return a program's path as the first word of a command, quoted for the login shell that the path suggests."""
    if has_drive(python):
        # PowerShell takes a word that begins with a quote for text, so only the parts that need it are quoted.
        return re.sub(r"[^\w:\\.-]+", r'"\g<0>"', python.replace("/", "\\"))
    home = "~/" if python.startswith("~/") else ""
    return home + shlex.quote(python.removeprefix(home))


@dataclass(frozen=True)
class Ssh:
    """How to reach one host, and its Python."""

    destination: str
    args: Sequence[str]
    python: str
    link_timeout: float
    """Seconds of silence after which we give the host up. ssh waits longer, which matters once pytest is gone."""

    def client(self, *options: str) -> list[str]:
        """Return ssh's command line up to the destination: our fixed options, these, and then the user's."""
        words = []
        for option in (*_OPTIONS, f"ServerAliveInterval={math.ceil(self.link_timeout)}"):
            words += ["-o", option]
        return ["ssh", "-T", *words, *options, *self.args, "--", self.destination]

    def argv(self, code: str, *options: str) -> list[str]:
        """Return the command line that runs Python code on the host. Nothing else of ours meets the host's shell."""
        _, *switches, code = python_argv(self.python, code)
        remote_command = " ".join([_quote_program(self.python), *switches, f'"{code}"'])
        return [*self.client(*options), remote_command]

    def cancel_forward(self, rule: str) -> None:
        """Remove a forward from the user's shared connection, if there is one: it would keep the forward for life."""

        def ask(argv: Sequence[str]) -> str:
            return subprocess.run(argv, input="", capture_output=True, errors="replace", timeout=5).stdout

        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            shared = re.search(r"^controlpath (.+)", ask(self.client("-G")), re.MULTILINE)
            if shared:
                # Without the config, or the forwards that it names would be cancelled too.
                ask(["ssh", "-F", os.devnull, "-S", shared[1].replace("%", "%%"), "-O", "cancel", "-L", rule, "host"])


def start_detached(argv: Sequence[str], stderr: int | IO[bytes] = subprocess.PIPE) -> subprocess.Popen[bytes]:
    """Start a process that neither Ctrl-C nor a CI runner's clean-up reaches. It must end when its stdin closes."""
    env = {name: value for name, value in os.environ.items() if name != "RUNNER_TRACKING_ID"}
    if argv[0] == "ssh":
        env["SSH_ASKPASS_REQUIRE"] = "never"  # the ssh that reaches a jump host does not inherit BatchMode
    pipe = subprocess.PIPE
    return subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=stderr, env=env, start_new_session=True)


def kill_group(ssh: subprocess.Popen[bytes]) -> None:
    """Kill a process from `start_detached`, and with it ssh's proxy command, which would wait on a dead link."""
    if ssh.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(ssh.pid, signal.SIGKILL)


class Forward:
    """A port here that leads to one on the host, so that a remote server can stay on its loopback."""

    def __init__(self, ssh: Ssh, address: str, port: int, timeout: float) -> None:
        """Open a forward to `address` and `port`, as the host sees them. Raises RigFault if it does not work."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port: int = probe.getsockname()[1]
        self._ssh = ssh
        self._rule = f"127.0.0.1:{self.port}:[{address}]:{port}"
        self._closed = threading.Event()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # Like the agent, the far end exits when stdin closes or heartbeats stop. It has to be one line, so it
        # reads stdin in `iter`, and uses faulthandler as a timer that each heartbeat sets anew.
        hold = (
            "import faulthandler,os;print('');print('forwarding');sys.stdout.flush();"
            f"all(iter(lambda:faulthandler.dump_traceback_later({timeout},exit=True) or os.read(0,4096),None))"
        )
        # A forward in the user's config may well be taken, by their own session. Only ours has to work.
        options = ("-o", "ExitOnForwardFailure=no", "-o", "LogLevel=INFO", "-L", self._rule)
        self._process = start_detached(ssh.argv(hold, *options), self._log)
        self._heartbeats = in_background(self._send_heartbeats, min(1.0, timeout / 4))
        try:
            problem = self._problem(timeout)
            if problem:
                cause, reason = problem
                raise RigFault.of(cause, f"{ssh.destination}: cannot forward port {port}: {reason}")
        except BaseException:
            self.close()
            raise

    def _send_heartbeats(self, interval: float) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            while not self._closed.wait(interval):
                os.write(self._process.stdin.fileno(), b"\n")

    def _problem(self, timeout: float) -> tuple[Cause, str] | None:
        """Wait for the login and try the forward. Returns the cause and the reason if it does not work."""
        assert self._process.stdout
        timer = threading.Timer(max(timeout, _LOGIN_TIMEOUT), kill_group, [self._process])
        timer.daemon = True
        timer.start()
        try:
            ready = any(line.strip() == b"forwarding" for line in self._process.stdout)
        finally:
            timer.cancel()
        if not ready:
            return Cause.HOST_LOST, self._stderr().rpartition("\n")[2] or "no answer"
        if f"cannot listen to port: {self.port}" in self._stderr():
            return Cause.PORT_IN_USE, f"port {self.port} on this machine was taken at the last moment"
        # Whether sshd allows it shows only at the first connection.
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port), timeout) as probe:
            probe.shutdown(socket.SHUT_WR)
            probe.recv(1)
        if "administratively prohibited" in self._stderr():
            return Cause.RIG_UNFIT, "its sshd forbids that; set AllowTcpForwarding to yes or local there"
        return None

    def _stderr(self) -> str:
        """Return what ssh has written to stderr so far."""
        return os.pread(self._log.fileno(), 1 << 20, 0).decode(errors="replace").strip()

    @property
    def is_open(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        """End the forward. A second call does nothing."""
        if self._closed.is_set():
            return
        self._closed.set()
        kill_group(self._process)
        self._heartbeats.join()
        with self._process, self._log:
            pass  # leaving the block closes the pipes and the log, and reaps ssh
        self._ssh.cancel_forward(self._rule)
