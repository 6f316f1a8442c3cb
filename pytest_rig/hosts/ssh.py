"""The system's OpenSSH client, with the user's own config. It never prompts, and host-key checks stay as they are."""

from __future__ import annotations

import contextlib
import os
import shlex
import socket
import subprocess
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_rig.outcomes import Cause, RigFault

_OPTIONS = ("BatchMode=yes", "ConnectTimeout=10", "RemoteCommand=none", "ForwardAgent=no", "ForwardX11=no")


@dataclass(frozen=True)
class Ssh:
    destination: str
    args: Sequence[str] = ()

    def argv(self, command: Sequence[str], *options: str) -> list[str]:
        fixed = [word for option in _OPTIONS for word in ("-o", option)]
        return ["ssh", "-T", *fixed, *options, *self.args, "--", self.destination, shlex.join(command)]


def detached(argv: Sequence[str]) -> subprocess.Popen[bytes]:
    """Outside pytest's process group and a CI runner's clean-up. It ends when its stdin does."""
    env = {name: value for name, value in os.environ.items() if name != "RUNNER_TRACKING_ID"}
    pipe = subprocess.PIPE
    return subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True)


def end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
    for pipe in (process.stdin, process.stdout, process.stderr):
        with contextlib.suppress(OSError):
            assert pipe
            pipe.close()


class Forward:
    """A port here that leads to one on the host, so that a remote server can stay on its loopback."""

    def __init__(self, ssh: Ssh, address: str, port: int, timeout: float) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port: int = probe.getsockname()[1]
        rule = f"127.0.0.1:{self.port}:[{address}]:{port}"
        options = ("-o", "ExitOnForwardFailure=yes", "-o", "LogLevel=ERROR", "-L", rule)
        self._process = detached(ssh.argv(["sh", "-c", "echo; echo forwarding; exec cat"], *options))
        assert self._process.stdout
        assert self._process.stderr
        timer = threading.Timer(timeout, self._process.kill)
        timer.start()
        ready = any(line.strip() == b"forwarding" for line in self._process.stdout)
        timer.cancel()
        if not ready:
            reason = self._process.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
            self.close()
            raise RigFault.of(
                Cause.HOST_LOST, f"{ssh.destination}: cannot forward port {port}: {reason or 'no answer'}"
            )
        # ssh reports every refused connection, and would block on a full pipe.
        threading.Thread(target=self._discard_complaints, daemon=True).start()

    def _discard_complaints(self) -> None:
        assert self._process.stderr
        with contextlib.suppress(OSError, ValueError):
            while os.read(self._process.stderr.fileno(), 4096):
                pass

    @property
    def is_open(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        end(self._process)
