"""The processes that the agent starts: by key, with nothing left behind."""

from __future__ import annotations

import threading

from .journal import Journal, state_dir
from .system import Child, Container
from .wire import Json, Outbox, Refusal


class Processes:
    """This agent's children, each under the key that pytest gave it."""

    def __init__(self, journal: Journal, outbox: Outbox) -> None:
        self._journal = journal
        self._outbox = outbox
        self._children: dict[str, Child] = {}
        self._starting = threading.Lock()
        self._closed = False

    @property
    def running(self) -> list[Child]:
        return [child for child in list(self._children.values()) if not child.gone.is_set()]

    def __getitem__(self, key: str) -> Child:
        return self._children[key]

    def start(self, key: str, argv: list[str], env: dict[str, str], cwd: str, container: Json | None = None) -> Child:
        """Start a process, in a container if one is described. Raises Refusal if it cannot start, or after `close`."""
        with self._starting:
            if self._closed:
                raise Refusal("host-lost", "the agent has given the host back")
            try:
                arguments = (key, argv, env, cwd, self._journal.token, self._journal.note, self._outbox)
                child = Container(*arguments, {**container, "state": state_dir()}) if container else Child(*arguments)
            except (OSError, ValueError) as error:
                raise Refusal("wrong-build", f"{argv[0]} cannot be run: {error}") from None
            self._children[key] = child
            child.attend()
            return child

    def stop(self, key: str, grace: float) -> list[int]:
        """Ask a process to end, and kill it after `grace` seconds. Returns the pids that outlived even that."""
        child = self._children.get(key)
        if child is None:
            return []
        child.stop(grace)
        if not child.gone.is_set() or child.survivors:
            return child.survivors or [child.leader]
        self._children.pop(key, None)
        return []

    def kill_all(self) -> None:
        """Kill every process without waiting, newest first, so that a server goes before its workers."""
        for child in reversed(self.running):
            child.kill()

    def close(self) -> None:
        """Kill every process, and let none start from now on."""
        with self._starting:
            self._closed = True
        self.kill_all()
