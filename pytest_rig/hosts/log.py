"""A process's output: on disk as it comes, each line stamped on the run's time axis, and read as it comes."""

from __future__ import annotations

import contextlib
import re
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from pytest_rig.agent.secrets import Secrets
from pytest_rig.config.protocol import Logs
from pytest_rig.core.outcomes import Cause, Finding, RigFault
from pytest_rig.llama.reading import Reading
from pytest_rig.llama.router_log import RouterLog

_LONGEST_PENDING = 1 << 20
_MOST_WAITING = 16 << 20


class Appender:
    """A file that is only added to. While the disk is full the text waits in memory, and nothing stops."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        """With what still waits."""
        self._waiting = bytearray()
        self._overflowed = False
        self._lock = threading.RLock()

    def write(self, text: str) -> None:
        with self._lock:
            if len(self._waiting) > _MOST_WAITING:
                self._overflowed = True
            else:
                self._waiting += (data := text.encode(errors="replace"))
                self.size += len(data)
            self._flush()

    def _flush(self) -> None:
        with contextlib.suppress(OSError):
            if self.size == len(self._waiting):
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab", buffering=0) as file:
                while self._waiting:
                    del self._waiting[: file.write(self._waiting)]

    def is_whole(self) -> bool:
        """Whether the file now holds all that it was given."""
        with self._lock:
            if self._waiting:
                self._flush()
            on_disk = self.path.stat().st_size if self.path.exists() else 0
            return not self._overflowed and on_disk >= self.size


class Log:
    """`"text" in log`, `log.text` and `log.search(regex)` see all that the process has written until now."""

    def __init__(self, path: Path, own: Logs, secrets: Secrets, origin: float) -> None:
        self.path, self.router = path, RouterLog(own)
        self.served: str | None = None
        """Of a router: the model under test."""
        self.grew_at = time.monotonic()
        self.catch_up: Callable[[], object] = lambda: None
        self._file, self._secrets, self._origin = Appender(path), secrets, origin
        self._pending = ""

    @property
    def reading(self) -> Reading:
        """Of a router, that of the child for the model under test."""
        child = self.router.child_to_judge(self.served)
        return child.reading if child else self.router.own

    @property
    def size(self) -> int:
        return self._file.size

    def add(self, text: str, when: float) -> None:
        self.grew_at = time.monotonic()
        *lines, self._pending = (self._pending + text).split("\n")
        if len(self._pending) > _LONGEST_PENDING:
            lines, self._pending = [*lines, self._pending], ""
        if lines:
            masked = self._secrets.hide("\n".join(lines)).split("\n")
            self._file.write("".join(f"[{when - self._origin:9.3f}] {line}\n" for line in masked))
            for line in lines:
                (self.router if self.served else self.router.own).feed(line)

    def end(self, when: float) -> None:
        if self._pending:
            self.add("\n", when)

    def is_whole(self) -> bool:
        return self._file.is_whole()

    def _bring_up_to_date(self) -> None:
        """A log with a gap would make `"x" not in log` true."""
        self.catch_up()
        if not self.is_whole():
            raise RigFault(Finding(Cause.RIG_UNFIT, f"{self.path} lacks some of its lines; is the disk full?"))

    def lines(self) -> Iterator[str]:
        self._bring_up_to_date()
        with contextlib.suppress(FileNotFoundError), self.path.open(encoding="utf-8", newline="\n") as file:
            for line in file:
                yield line.partition("] ")[2].rstrip("\n")
        if unended := self._pending:
            yield self._secrets.hide(unended)

    def search(self, pattern: str) -> str | None:
        """The first line that matches."""
        return next(filter(re.compile(pattern).search, self.lines()), None)

    @property
    def text(self) -> str:
        return "".join(f"{line}\n" for line in self.lines())

    def read_text(self) -> str:
        return self.text

    def __contains__(self, text: str) -> bool:
        return text in self.text

    def __str__(self) -> str:
        return self.text

    def __fspath__(self) -> str:
        self._bring_up_to_date()
        return str(self.path)
