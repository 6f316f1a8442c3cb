"""What an agent has done to its host and not yet undone, kept where it survives a reboot."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator

from . import system
from .wire import Json


def state_dir() -> str:
    """Return the folder of locks and journals, and make it if need be. All users of the host share it, like /tmp."""
    path = os.environ.get("PYTEST_RIG_STATE_DIR") or system.STATE_DIR
    with contextlib.suppress(FileExistsError):
        os.makedirs(path)
        os.chmod(path, 0o1777)
    return path


def path_of(token: str) -> str:
    """Return the path of the journal with this token."""
    return os.path.join(state_dir(), f"{token}.journal")


class Journal:
    """A file of JSON lines, each with a `kind`, that is only ever appended to.

    It is locked for as long as its agent or that agent's guardian lives. Its `token` is a random name for the run.
    """

    def __init__(self, token: str, descriptor: int) -> None:
        self.token = token
        self.descriptor = descriptor
        self.entries: list[Json] = []

    @classmethod
    def create(cls) -> Journal:
        """Start a new journal. It is locked before it gets its real name, so nobody takes it for abandoned."""
        token = os.urandom(8).hex()
        draft = f"{path_of(token)}.new"
        journal = cls(token, system.open_private(draft, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_EXCL))
        system.try_lock(journal.descriptor)
        os.rename(draft, path_of(token))
        journal.note("opened", boot=system.boot_id())
        return journal

    @classmethod
    def adopt(cls, token: str) -> Journal | None:
        """Lock and read a journal whose agent is gone. None if it is in use, finished, or not this user's own.

        A journal holds commands that we will run, so one that another user could have written is never adopted.
        """
        try:
            descriptor = system.open_private(path_of(token), os.O_RDWR | os.O_APPEND)
        except OSError:
            return None
        if system.try_lock(descriptor) and os.fstat(descriptor).st_nlink:  # no links: it has just been removed
            return cls(token, descriptor).reread()
        system.unlock_and_close(descriptor)
        return None

    @staticmethod
    def tokens() -> Iterator[str]:
        """Yield the token of every journal on this host, whoever's it is."""
        for name in sorted(os.listdir(state_dir())):
            if name.endswith(".journal"):
                yield name.removesuffix(".journal")

    def reread(self) -> Journal:
        """Read `entries` from the file, skipping lines that were only half written. Returns this journal."""
        self.entries = []
        size = os.fstat(self.descriptor).st_size
        for line in system.read_at(self.descriptor, size, 0).splitlines():
            with contextlib.suppress(ValueError):
                self.entries.append(json.loads(line))
        return self

    def note(self, kind: str, **fields: object) -> None:
        """Add an entry. If it cannot be written it is kept in memory only, so that a full disk stops no clean-up."""
        entry = {"kind": kind, **fields}
        self.entries.append(entry)
        with contextlib.suppress(OSError):
            self._append(entry)

    def commit(self, kind: str, **fields: object) -> None:
        """Add an entry that must survive a power cut. Raises OSError unless it is safely on disk."""
        entry = {"kind": kind, **fields}
        self._append(entry)
        os.fsync(self.descriptor)
        system.sync_folder(state_dir())
        self.entries.append(entry)

    def _append(self, entry: Json) -> None:
        line = f"\n{json.dumps(entry)}\n".encode()  # the first newline ends a half-written line before it
        if os.write(self.descriptor, line) != len(line):
            raise OSError("the disk is full")

    def of(self, *kinds: str) -> list[Json]:
        """Return the entries of these kinds, oldest first."""
        return [entry for entry in self.entries if entry["kind"] in kinds]

    @property
    def is_from_this_boot(self) -> bool:
        """False if the host has rebooted since, so that the pids in the journal mean nothing."""
        return all(system.is_this_boot(entry["boot"]) for entry in self.of("opened"))

    def close(self, *, finished: bool) -> None:
        """Unlock the journal. A finished one is removed; any other stays for a later run to finish."""
        if finished:
            with contextlib.suppress(OSError):
                system.remove_while_open(path_of(self.token))
        system.unlock_and_close(self.descriptor)
