"""Stops and restores the user's production service. Every step is in the journal before it happens."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time

from . import procfs
from .journal import MARK, Journal, state_dir
from .threads import wait_until
from .wire import Json, Refusal

# The command runs only after we have written its pid down and said "go", so a successor always knows of it.
_GATED = 'read go || exit 125; exec /bin/sh -c "$0" </dev/null'
# A CI runner kills whatever carries its tracking id when the job ends.
_NOT_PASSED_ON = ("RUNNER_TRACKING_ID", "JENKINS_NODE_COOKIE", "BUILD_ID", MARK, "PYTEST_CURRENT_TEST")


def health(url: str) -> tuple[str, str]:
    """One of up, loading, silent and down, and what was seen."""
    import urllib.error
    import urllib.request

    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as response:
            return "up", f"status {response.status}"
    except urllib.error.HTTPError as error:
        with error:
            return "loading" if b"loading" in error.read(1024).lower() else "down", f"status {error.code}"
    except Exception as error:
        reason = getattr(error, "reason", error)
        return "silent" if "timed out" in str(reason) else "down", str(reason)


def is_up(spec: Json) -> bool:
    return health(spec["health"])[0] == "up"


def settled_health(spec: Json) -> tuple[bool, str]:
    """A service that is loading or too busy to answer is not down, so it is waited for."""
    end = time.monotonic() + spec["timeout"]
    while True:
        state, seen = health(spec["health"])
        if state in ("up", "down"):
            return state == "up", seen
        if time.monotonic() > end:
            raise Refusal("production-unhealthy", f"production is neither up nor down ({seen}); nothing was stopped")
        time.sleep(0.2)


def _log_path(journal: Journal) -> str:
    return os.path.join(state_dir(), f"{journal.token}.production.log")


def _output(journal: Journal) -> str:
    text = procfs.read(_log_path(journal))[-600:].decode(errors="replace").strip()
    return f"; its output ends:\n{text}" if text else ""


def _run(journal: Journal, step: str, spec: Json) -> subprocess.Popen[bytes]:
    """Detached, and writing to a file, so that it depends on neither us nor our terminal."""
    output = subprocess.DEVNULL
    with contextlib.suppress(OSError):
        output = os.open(_log_path(journal), os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
    command = subprocess.Popen(
        ["/bin/sh", "-c", _GATED, spec[step]],
        env={name: value for name, value in os.environ.items() if name not in _NOT_PASSED_ON},
        cwd=spec["cwd"] if os.path.isdir(spec["cwd"]) else None,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )
    if output != subprocess.DEVNULL:
        os.close(output)
    assert command.stdin
    with command.stdin as gate:
        write = journal.commit if step == "stop" else journal.note
        started = procfs.start_time(command.pid)
        write(step, spec=spec, pid=command.pid, start=started, boot=procfs.boot_id(), at=time.monotonic())
        gate.write(b"go\n")
    return command


def stop(journal: Journal, spec: Json) -> None:
    try:
        command = _run(journal, "stop", spec)
    except OSError as error:
        raise Refusal("rig-unfit", f"production was left running: the journal cannot be written ({error})") from None
    if not wait_until(lambda: command.poll() is not None, spec["drain"]):
        raise Refusal("rig-unfit", f"production's `stop` has not returned in {spec['drain']:g} s{_output(journal)}")
    went_down = wait_until(lambda: not is_up(spec), 1 if command.returncode else spec["drain"], step=0.1)
    journal.note("stopped")
    if not went_down:
        raise Refusal("rig-unfit", f"production is still up after `stop` (exit {command.returncode}){_output(journal)}")


def owes_restore(journal: Journal) -> bool:
    return [entry["kind"] for entry in journal.of("stop", "restored")][-1:] == ["stop"]


def _is_running(step: Json) -> bool:
    return step["boot"] == procfs.boot_id() and procfs.is_running(step["pid"], step["start"])


def restore(journal: Journal) -> None:
    """Picks up wherever the journal ends, so that agent, guardian and a later run can each finish the job."""
    if not owes_restore(journal):
        return
    stopping, last = journal.of("stop")[-1], journal.of("stop", "stopped", "start")[-1]
    spec = stopping["spec"]
    wait_until(lambda: not _is_running(stopping), spec["drain"])
    if last is stopping and journal.is_from_this_boot:
        wait_until(lambda: not is_up(spec), spec["drain"], step=0.1)  # a stop may take effect after it returns
    # A start that a dead agent began may have returned long before the service listens. It is given all its time.
    if last["kind"] == "start" and last["boot"] == procfs.boot_id():
        wait_until(lambda: is_up(spec), last["at"] + spec["timeout"] - time.monotonic(), step=0.1)
    wait_until(lambda: health(spec["health"])[0] != "loading", spec["timeout"], step=0.1)
    ending = "it is still not healthy"
    if not is_up(spec):
        command = _run(journal, "start", spec)
        wait_until(lambda: is_up(spec) or command.poll(), spec["timeout"], step=0.1)
        ending = f"`start` exited with {command.returncode}" if command.returncode else ending
    state, seen = health(spec["health"])
    if state != "up":
        journal.note("stopped")
        raise Refusal("restore-failed", f"PRODUCTION IS DOWN: {ending} ({seen}){_output(journal)}")
    journal.note("restored")
    with contextlib.suppress(OSError):
        if not os.path.getsize(_log_path(journal)):
            os.unlink(_log_path(journal))
