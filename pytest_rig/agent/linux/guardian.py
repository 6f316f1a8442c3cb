"""The process that cleans up after an agent."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from collections.abc import Callable

from . import procfs


class Guardian:
    """A second process that shares the agent's locks, and cleans up if the agent dies or freezes.

    It must be made before any thread, because it is a fork.
    """

    def __init__(self, clean_up: Callable[[int], None], journal: int, patience: float) -> None:
        """Fork it. It calls `clean_up(journal)` if we die, or send no pulse for `patience` seconds."""
        agent = (os.getpid(), procfs.start_time(os.getpid()))
        self._channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.pid = os.fork()
        if self.pid:
            theirs.close()
            self._channel.setblocking(False)
            return
        try:
            self._channel.close()
            _guard(theirs, lambda: clean_up(journal), agent, patience)
        finally:
            os._exit(0)

    def pulse(self) -> None:
        """Tell it that we are alive."""
        with contextlib.suppress(OSError):
            self._channel.send(b"pulse")

    def share(self, descriptors: list[int]) -> None:
        """Pass it these locked files, so that they stay locked while it cleans up."""
        with contextlib.suppress(OSError):
            socket.send_fds(self._channel, [b"hold"], descriptors)

    def relieve(self) -> None:
        """Tell it that the clean-up is done. It stays until we exit, because we could still freeze."""
        with contextlib.suppress(OSError):
            os.kill(self.pid, signal.SIGCONT)  # our own child, never reaped; if stopped, it would not see us go
            self._channel.send(b"relieved")


def _guard(channel: socket.socket, clean_up: Callable[[], None], agent: tuple[int, int], patience: float) -> None:
    """The guardian's life: wait until the agent exits or falls silent, kill it, and clean up unless it has."""
    os.setsid()
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)
    channel.settimeout(patience)
    held_locks: list[int] = []
    is_relieved = False
    with contextlib.suppress(OSError):  # the time-out
        while True:
            message, descriptors, _, _ = socket.recv_fds(channel, 16, 250)
            if not message:
                break
            if message == b"relieved":
                is_relieved = True
            if descriptors:  # the newest locks stay open, and so held, until we exit
                for descriptor in held_locks:
                    os.close(descriptor)
                held_locks = descriptors
    agent_pid, agent_start = agent
    with contextlib.suppress(ProcessLookupError):  # a dying agent may go between the look and the signal
        if procfs.is_running(agent_pid, agent_start):
            os.kill(agent_pid, signal.SIGKILL)
    if not is_relieved:
        clean_up()
