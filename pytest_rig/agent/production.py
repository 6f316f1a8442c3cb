"""Stops and restores the user's production service. Every step is in the journal before it happens.

A `spec` is the rig's production table: `stop`, `start`, `health`, their folder `cwd`, and two limits in seconds,
`drain` for going down and `timeout` for coming up. These kinds of journal entry tell how far things have got:

    stop, start   that command is about to run, with this pid
    stopped       production was seen down
    returned      `stop` succeeded, but production was still up; it may yet go down
    refused       `stop` failed, and production was still up
    amended       a later run brought a newer spec
    restored      nothing is owed any more
"""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import time

from .health import health, is_up, port_of
from .journal import Journal, state_dir
from .secrets import Secrets
from .system import deadlocked_servers, is_this_boot, open_private, running_programs, shell
from .threads import wait_until
from .wire import MARK, Json, Refusal

# A CI runner kills whatever carries its tracking id when the job ends, and our own clean-up whatever carries our mark.
_MARKS = ("RUNNER_TRACKING_ID", "JENKINS_NODE_COOKIE", "BUILD_ID", MARK, "PYTEST_CURRENT_TEST")
_TOKENS_FOR_RELEASES = ("GH_TOKEN", "GITHUB_TOKEN", "GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN")
_NOT_PASSED_ON = (*_MARKS, *_TOKENS_FOR_RELEASES)
_SECONDS_TO_EXIT = 10
"""For a deadlocked server to close its port after a second signal."""


def stop(journal: Journal, spec: Json, guardian: int) -> None:
    """Run `stop`, and wait until production is down. `guardian` is the pid of the agent's guardian.

    Raises Refusal if it does not go down, and before anything is run if it could not be restored for good.
    """
    shell.prepare_restore(guardian, spec["start"], port_of(spec["health"]))
    try:
        command = _run(journal, "stop", spec)
    except OSError as error:
        raise Refusal("rig-unfit", f"production was left running: the journal cannot be written ({error})") from None
    if not wait_until(lambda: command.poll() is not None, spec["drain"]):
        raise Refusal("rig-unfit", f"production's `stop` has not returned in {spec['drain']:g} s{_output(journal)}")
    has_failed = bool(command.returncode)
    if _finish_stop(journal, 1 if has_failed else spec["drain"]):
        journal.note("stopped")
        return
    journal.note("refused" if has_failed else "returned")
    raise Refusal("rig-unfit", f"production is still up after `stop` (exit {command.returncode}){_output(journal)}")


def _finish_stop(journal: Journal, seconds: float) -> bool:
    """Wait for a `stop` to take effect, and run it once more if it has deadlocked the server.

    Returns whether production was seen down.
    """
    spec = spec_of(journal)
    deadline = time.monotonic() + seconds
    while is_up(spec):
        if deadlocked_servers(port_of(spec["health"])):
            _force_stop(journal, spec)
            return wait_until(lambda: not is_up(spec), min(spec["drain"], _SECONDS_TO_EXIT), step=0.1)
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.1)
    return True


def _force_stop(journal: Journal, spec: Json) -> None:
    """Run `stop`, on a full disk too, and end it if it does not return in time."""
    command = _run(journal, "stop", spec, is_forced=True)
    if not wait_until(lambda: command.poll() is not None, spec["drain"]):
        shell.end(journal.of("stop")[-1])


def start_on_trial(journal: Journal, patience: float) -> None:
    """Run `start`, and raise Refusal unless production comes up. The restore stays owed either way.

    A server listens while it loads. So if nothing answers for `patience` seconds after `start` has returned, the
    server has died, and the rest of the time-out would only be downtime.
    """
    spec = spec_of(journal)
    command = _run(journal, "start", spec, [])
    deadline = time.monotonic() + spec["timeout"]
    last_sign_of_life = time.monotonic()
    while True:
        state, seen = health(spec["health"])
        if state == "up":
            return
        if command.poll():
            raise Refusal("restore-failed", f"`start` exited with {command.returncode}{_output(journal)}")
        now = time.monotonic()
        if state != "down" or command.returncode is None:
            last_sign_of_life = now
        if now > deadline or now - last_sign_of_life > patience:
            raise Refusal("restore-failed", f"production did not become healthy ({seen}){_output(journal)}")
        time.sleep(0.1)


def stop_again(journal: Journal) -> None:
    """Take down whatever `start_on_trial` has brought up, healthy or not. It goes ahead on a full disk too."""
    _wait_for_stop_to_end(journal)
    spec = spec_of(journal)
    starts = _since_stop(journal, "start")
    for entry in starts:  # `stop` would miss what a `start` has yet to bring up
        seconds = entry["at"] + spec["timeout"] - time.monotonic()
        wait_until(functools.partial(_start_has_ended, entry, spec), seconds, step=0.1)

    servers = running_programs(port_of(spec["health"]))
    _force_stop(journal, spec)
    if _finish_stop(journal, spec["drain"]):
        wait_until(lambda: health(spec["health"])[0] == "down" and have_ended(servers), spec["drain"], step=0.1)
    for entry in starts:
        shell.end(entry)
    journal.note("stopped")


def _start_has_ended(entry: Json, spec: Json) -> bool:
    """Tell whether a `start` has done its work. One that runs the server in the foreground never returns."""
    return not shell.is_running(entry) or is_up(spec)


def have_ended(programs: list[Json]) -> bool:
    """Tell whether these processes, from `running_programs`, are gone and have given their memory back."""
    return not any(shell.is_running(program) for program in programs)


def owes_restore(journal: Journal) -> bool:
    """Tell whether `stop` has been run since production was last restored."""
    entries = journal.of("stop", "restored")
    return bool(entries) and entries[-1]["kind"] == "stop"


def spec_of(journal: Journal) -> Json:
    """Return the newest spec in the journal."""
    spec: Json = journal.of("stop", "amended")[-1]["spec"]
    return spec


def restore(journal: Journal) -> list[str]:
    """Bring production back if the journal owes that, and return notes for the user. Raises Refusal if it stays down.

    It picks up wherever the journal ends, so the agent, its guardian and a later run can each finish the job.
    """
    if not owes_restore(journal):
        return []
    notes = _wait_for_stop_to_end(journal)
    spec = spec_of(journal)
    _require_no_deadlock(spec)
    _wait_for_earlier_start(journal, spec)

    failure = "it is still not healthy"
    if not is_up(spec):
        for earlier in _since_stop(journal, "start"):
            shell.end(earlier)
        command = _run(journal, "start", spec, notes)
        # An exit status of 0 does not end the wait: the service may listen long after its `start` has returned.
        wait_until(lambda: is_up(spec) or command.poll(), spec["timeout"], step=0.1)
        if command.returncode:
            failure = f"`start` exited with {command.returncode}"

    state, seen = health(spec["health"])
    if state != "up":
        if state != "loading" and _end_hung_starts(journal):
            failure = f"`start` had not returned after {spec['timeout']:g} s, and was ended"
        journal.note("stopped")
        raise Refusal("restore-failed", f"PRODUCTION IS DOWN: {failure} ({seen}){_output(journal)}")
    journal.note("restored")
    with contextlib.suppress(OSError):
        if not os.path.getsize(_log_path(journal)):
            os.unlink(_log_path(journal))
    return notes


def _wait_for_stop_to_end(journal: Journal) -> list[str]:
    """Wait for a `stop` that is still under way, and end it if it takes too long. Returns notes for the user.

    If it went on after we had found production healthy, it would take production down for good.
    """
    stop_entry = journal.of("stop")[-1]
    spec = spec_of(journal)
    went_down = bool(_since_stop(journal, "stopped", "start"))

    def has_ended() -> bool:
        if shell.is_running(stop_entry):
            return False
        # Until production has gone down, a job that `stop` left in the background may still be working on that.
        return went_down or not shell.processes_of(stop_entry) or not is_up(spec)

    notes = []
    limit = spec["drain"] + spec["timeout"]
    if not wait_until(has_ended, stop_entry["at"] + limit - time.monotonic(), step=0.1):
        shell.end(stop_entry)
        notes.append(f"production's `stop` was still running after {limit:g} s, and was ended")
    if not went_down and not _since_stop(journal, "refused") and journal.is_from_this_boot:
        _finish_stop(journal, spec["drain"])  # a stop may take effect after it returns
    return notes


def _require_no_deadlock(spec: Json) -> None:
    """Raise Refusal if the server only looks healthy. We did not start it, so ending it is left to the user."""
    pids = " ".join(str(pid) for pid in deadlocked_servers(port_of(spec["health"])))
    if pids:
        problem = "`stop` has deadlocked the server, which now answers `health` and no request"
        fix = f"run `kill -9 {pids}`, then `pytest-rig recover`"
        raise Refusal("restore-failed", f"PRODUCTION IS DOWN: {problem}; {fix}")


def _wait_for_earlier_start(journal: Journal, spec: Json) -> None:
    """Give a `start` that a dead agent began all its time, and wait while production says that it is loading."""
    last = journal.of("stop", "stopped", "start")[-1]
    if last["kind"] == "start" and is_this_boot(last["boot"]):
        wait_until(lambda: is_up(spec), last["at"] + spec["timeout"] - time.monotonic(), step=0.1)
    wait_until(lambda: health(spec["health"])[0] != "loading", spec["timeout"], step=0.1)


def _end_hung_starts(journal: Journal) -> bool:
    """Kill every `start` since the last stop that has not returned, and tell whether there was one."""
    found_one = False
    for entry in _since_stop(journal, "start"):
        if shell.is_running(entry):
            shell.end(entry)
            found_one = True
    return found_one


def _since_stop(journal: Journal, *kinds: str) -> list[Json]:
    """Return the entries of these kinds that follow the last `stop`."""
    last_stop = journal.entries.index(journal.of("stop")[-1])
    return [entry for entry in journal.entries[last_stop:] if entry["kind"] in kinds]


def _run(
    journal: Journal, step: str, spec: Json, notes: list[str] | None = None, *, is_forced: bool = False
) -> shell.Started:
    """Start the spec's "stop" or "start" command. It depends on neither us nor our terminal, and writes to a file.

    A stop runs only if the journal is safely on disk, unless it `is_forced`. A start runs whatever happens, and adds
    its caveats to `notes`.
    """
    env = {name: value for name, value in os.environ.items() if name not in _NOT_PASSED_ON}
    cwd = spec["cwd"] if os.path.isdir(spec["cwd"]) else None
    write = journal.commit if step == "stop" and not is_forced else journal.note
    write_entry = functools.partial(write, step, spec=spec, at=time.monotonic())

    def before_it_runs(pid: int, **fields: object) -> None:
        write_entry(pid=pid, **fields)
        if notes is not None:
            notes.extend(shell.detach(pid, spec[step]))

    with contextlib.ExitStack() as stack:
        output = subprocess.DEVNULL
        with contextlib.suppress(OSError):
            output = open_private(_log_path(journal), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            stack.callback(os.close, output)
        return shell.start(spec[step], env, cwd, output, before_it_runs)


def _log_path(journal: Journal) -> str:
    return os.path.join(state_dir(), f"{journal.token}.production.log")


def _output(journal: Journal) -> str:
    """Return the end of the last command's output as a clause for a message, or "" if it wrote nothing.

    Secrets are masked, since a command that traces itself prints its keys, and those of our environment.
    """
    secrets = Secrets()
    secrets.learn(dict(os.environ))
    secrets.learn([entry["spec"] for entry in journal.of("stop", "amended")])
    text = ""
    with contextlib.suppress(OSError), open(_log_path(journal), "rb") as file:
        file.seek(max(0, os.path.getsize(file.name) - (1 << 16)))
        text = file.read().decode(errors="replace")
    secrets.learn(text.split("\n"))
    text = secrets.hide(text)[-600:].strip()
    return f"; its output ends:\n{text}" if text else ""
