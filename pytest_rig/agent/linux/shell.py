"""Runs production's `stop` and `start`: shell commands of the user's, which must outlive us.

A `step` is the journal's entry for one such command: its `pid`, `start` time, `boot` and `mark`.
"""

from __future__ import annotations

import os
import signal
import subprocess
from collections.abc import Callable

from ..threads import wait_until
from ..wire import Json
from . import procfs, systemd
from .children import send

# The command runs only after we have written its pid down and said "go", so a successor always knows of it.
_GATED = 'read go || exit 125; exec /bin/sh -c "$0" </dev/null'
_STEP_MARK = "PYTEST_RIG_COMMAND"

Started = subprocess.Popen[bytes]


def prepare_restore(guardian: int, start: str, port: int) -> None:
    """Raise Refusal unless `start` can bring the production that listens on `port` back for good."""
    systemd.prepare_restore(guardian, start, port)


def detach(pid: int, text: str) -> list[str]:
    """Take a `start` that is about to run out of our systemd unit. Returns a note for the user if that fails."""
    problem = systemd.leave_unit(pid, "production")
    if problem is None or systemd.only_hands_over(text):
        return []
    return [f"production was restored, but will end with {problem}"]


def start(text: str, env: dict[str, str], cwd: str | None, output: int, note: Callable[..., None]) -> Started:
    """Run a command in a session of its own. `note` first gets the step's fields; if it raises, nothing runs."""
    mark = os.urandom(8).hex()
    command = subprocess.Popen(
        ["/bin/sh", "-c", _GATED, text],
        env=env | {_STEP_MARK: mark},
        cwd=cwd,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )
    assert command.stdin
    with command.stdin as gate:
        note(pid=command.pid, start=procfs.start_time(command.pid), boot=procfs.boot_id(), mark=mark)
        gate.write(b"go\n")
    return command


def is_running(step: Json) -> bool:
    """Tell whether the command itself has not returned yet."""
    return step["boot"] == procfs.boot_id() and procfs.is_running(step["pid"], step["start"])


def processes_of(step: Json) -> list[procfs.Stat]:
    """Return the command and its background jobs. A daemon that it started has its own session, and is not ours."""
    if step["boot"] != procfs.boot_id():
        return []
    has_returned = not is_running(step)
    members = procfs.in_session(step["pid"])
    if not has_returned:
        return members
    # Its pid, and so the number of its session, may have been reused. Only the mark tells its own jobs.
    return [member for member in members if procfs.environment(member.pid).get(_STEP_MARK) == step.get("mark", "")]


def end(step: Json) -> None:
    """Kill the command and its background jobs, and wait until they are gone."""

    def kill_remaining() -> bool:
        remaining = processes_of(step)
        send(remaining, signal.SIGKILL)
        return not remaining

    wait_until(kill_remaining, 10)
