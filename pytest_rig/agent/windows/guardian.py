"""The process that cleans up after an agent."""

from __future__ import annotations

import contextlib
import msvcrt
import os
import pickle
import subprocess
from collections.abc import Callable

from . import api, filelocks, jobs
from .host import prepare_process
from .tasks import KILLED, Task

# What the guardian's Python runs. It reads three pickles from stdin: our modules, a function, and its arguments.
_BEGIN = (
    "import pickle, sys; modules = pickle.load(sys.stdin.buffer); exec(modules['rig_agent.loader']); install(modules); "
    "pickle.load(sys.stdin.buffer)(*pickle.load(sys.stdin.buffer))"
)


class Guardian:
    """A second Python that shares the agent's locks, and cleans up if the agent dies or freezes.

    It leaves the job in which sshd runs us, since that ends with the login shell.
    """

    def __init__(self, clean_up: Callable[[int], None], journal: int, patience: float) -> None:
        """Start it. It calls `clean_up` with the journal if we die, or send no pulse for `patience` seconds."""
        reading, writing = jobs.pipe()
        with os.fdopen(writing, "wb") as its_stdin:
            try:
                self._task = _start_python(reading)
            finally:
                os.close(reading)
            self.pid = self._task.pid
            self._pulse = api.CreateEvent(None, False, False, None)
            self._relieved = api.CreateEvent(None, False, False, None)
            our_handles = (api.SELF, self._pulse, self._relieved, msvcrt.get_osfhandle(journal))
            its_handles = [api.duplicate(handle, self._task.handle) for handle in our_handles]
            self.share([journal])
            pickle.dump(globals()["__loader__"].sources, its_stdin)  # the text of all our modules: see loader.py
            pickle.dump(_guard, its_stdin)
            pickle.dump((clean_up, patience, *its_handles), its_stdin)

    def pulse(self) -> None:
        """Tell it that we are alive."""
        api.SetEvent(self._pulse)

    def share(self, descriptors: list[int]) -> None:
        """Lend it the locks on these files, so that they stay locked while it cleans up."""
        for descriptor in descriptors:
            with contextlib.suppress(OSError):
                filelocks.lend_lock(descriptor, self._task.handle)

    def relieve(self) -> None:
        """Tell it that the clean-up is done. It stays until we exit, because we could still freeze."""
        api.SetEvent(self._relieved)


def _start_python(stdin: int) -> Task:
    """Start the guardian's Python, outside our job if that is allowed."""
    line = jobs.python_line(_BEGIN)
    flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_BREAKAWAY_FROM_JOB
    try:
        return jobs.start(line, os.environ, None, stdin=stdin, flags=flags)
    except PermissionError:  # then production will not be stopped either: see shell.py
        return jobs.start(line, os.environ, None, stdin=stdin)


def _guard(
    clean_up: Callable[[int], None], patience: float, agent: int, pulse: int, relieved: int, journal: int
) -> None:
    """The guardian's life: wait until the agent exits or falls silent, kill it, and clean up unless it has.

    The last four arguments are handles: of the agent's process, of its two events, and of its journal.
    """
    prepare_process()
    while api.first_signalled([agent, pulse], patience) == 1:  # a pulse
        pass
    api.TerminateProcess(agent, KILLED)
    api.first_signalled([agent], 10)
    if api.first_signalled([relieved], 0) is None:
        clean_up(msvcrt.open_osfhandle(journal, os.O_APPEND))
