"""Runs production's `stop` and `start`: commands of the user's for cmd.exe, which must outlive us.

A `step` is the journal's entry for one such command: its `pid`, `start` time, `boot` and the name of its `job`.
"""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable

from ..threads import wait_until
from ..wire import Json, Refusal
from . import api, jobs, tasks
from .host import boot_id
from .tasks import Task

Started = Task


def prepare_restore(guardian: int, start: str, port: int) -> None:
    """Raise Refusal unless `start` can be run whole. Whether it can outlive us shows when `stop` is started."""
    _refuse_several_lines(start)


def detach(pid: int, text: str) -> list[str]:
    """Do nothing, and return no notes: `start` has already taken the command out of our job."""
    return []


def _refuse_several_lines(text: str) -> None:
    if "\n" in text.strip():
        problem = "cmd.exe runs only the first line of production's `stop` or `start`"
        raise Refusal("rig-unfit", f"{problem}; join the lines with &, or put them in a .bat file and name that")


def start(text: str, env: dict[str, str], cwd: str | None, output: int, note: Callable[..., None]) -> Task:
    """Run a command in a job of its own. `note` first gets the step's fields; if it raises, nothing runs."""
    _refuse_several_lines(text)
    name = f"Global\\pytest-rig-command-{os.urandom(8).hex()}"
    job = jobs.Job.create(jobs.ENDS_WITH_US | jobs.MAY_BREAK_AWAY, name)  # until it is written down, it ends with us
    cmd = os.path.join(os.environ["SYSTEMROOT"], "System32", "cmd.exe")
    was_created = False

    def write_down(task: Task) -> None:
        nonlocal was_created
        was_created = True
        note(pid=task.pid, start=task.start, boot=boot_id(), job=name)
        job.limit(jobs.MAY_BREAK_AWAY)
        api.duplicate(job.handle, task.handle, inheritable=True)  # so the name lasts while it or its children do

    line = f'"{cmd}" /d /s /c "{text.strip()}"'
    flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_BREAKAWAY_FROM_JOB
    try:
        return jobs.start(line, env, cwd, output=output, job=job, flags=flags, before_it_runs=write_down)
    except PermissionError:
        if was_created:  # so the error is the journal's, and not a refusal to leave our job
            raise
        problem = "this login may start nothing that outlives it, so production could not be restored"
        raise Refusal("rig-unfit", f"{problem}; use Windows' OpenSSH server, 7.7 or newer") from None


def is_running(step: Json) -> bool:
    """Tell whether the command itself has not returned yet."""
    return tasks.find(step["pid"], step["start"]) is not None


def processes_of(step: Json) -> list[Task]:
    """Return the command and what it started itself. A service or a scheduled task is not in its job, nor ours."""
    job = jobs.Job.named(step["job"])
    if job:
        return job.members()
    command = tasks.find(step["pid"], step["start"])
    return [command] if command else []


def end(step: Json) -> None:
    """Kill the command and what it started, and wait until they are gone."""

    def kill_remaining() -> bool:
        remaining = processes_of(step)
        for task in remaining:
            task.kill()
        return not remaining

    wait_until(kill_remaining, 10)
