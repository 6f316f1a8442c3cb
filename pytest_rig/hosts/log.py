"""A process's output: on disk as it comes, each line stamped on the run's time axis, and read as it comes."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import re
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from pytest_rig.agent.secrets import Secrets
from pytest_rig.config.protocol import Logs
from pytest_rig.core.outcomes import Cause, Finding, RigFault
from pytest_rig.llama.reading import Reading, Sign
from pytest_rig.llama.router_log import RouterLog

_LONGEST_LINE = 1024**2
"""Characters. Output without a line end is cut into lines of about this length."""
_MOST_WAITING = 16 * 1024**2
"""Bytes that wait in memory while the disk is full. More is dropped."""
WITHHELD = "(the rest of this log is withheld, because it may quote private requests)"


class Appender:
    """A file that is only added to. While the disk is full the text waits in memory, and nothing stops."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        """Bytes, including those that still wait in memory."""
        self._waiting = bytearray()
        self._overflowed = False
        self._lock = threading.RLock()

    def write(self, text: str) -> None:
        with self._lock:
            if len(self._waiting) > _MOST_WAITING:
                self._overflowed = True
            else:
                data = text.encode(errors="replace")
                self._waiting += data
                self.size += len(data)
            self._flush()

    def _flush(self) -> None:
        """Writes as much of what waits as the disk takes."""
        with contextlib.suppress(OSError):
            if self.size == len(self._waiting):  # nothing has been written yet
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab", buffering=0) as file:
                while self._waiting:
                    written = file.write(self._waiting)
                    del self._waiting[:written]

    def is_whole(self) -> bool:
        """Whether the file now holds all that it was given."""
        with self._lock:
            if self._waiting:
                self._flush()
            on_disk = self.path.stat().st_size if self.path.exists() else 0
            return not self._overflowed and on_disk >= self.size


class _WithheldReading(Reading):
    """The reading of a withheld log: what it showed before, and since then only which kinds of trouble it shows.

    No text of a later line can be reached through it. No filter could tell the server's own words from a prompt's,
    since a prompt may itself hold a log.
    """

    def __init__(self, current_reading: Callable[[], Reading]) -> None:
        vars(self).update(vars(copy.deepcopy(current_reading())))
        self.tail = collections.deque([WITHHELD])
        self._current_reading = current_reading

    @property
    def signs(self) -> list[Sign]:
        return [dataclasses.replace(sign, lines=(WITHHELD,)) for sign in self._current_reading().signs]

    @property
    def crash_line(self) -> str | None:
        return WITHHELD if self._current_reading().crash_line else None


class Log:
    """`"text" in log`, `log.text` and `log.search(regex)` see all that the process has written until now."""

    def __init__(self, path: Path, own: Logs, secrets: Secrets, origin: float) -> None:
        self.path = path
        self.router = RouterLog(own)
        self.served: str | None = None
        """If the process is a router: the name of the model under test."""
        self.grew_at = time.monotonic()
        self.catch_up: Callable[[], object] = lambda: None
        """Waits until all output that the process's agent has seen has been added."""
        self._file = Appender(path)
        self._secrets = secrets
        self._origin = origin
        self._pending = ""
        """The start of a line whose end has not come yet."""
        self._withheld: _WithheldReading | None = None
        self._lock = threading.Lock()

    @property
    def reading(self) -> Reading:
        """What the log has shown so far. Of a router, what its child for the model under test has."""
        return self._withheld or self.full_reading()

    def full_reading(self) -> Reading:
        """Like `reading`, but with the lines of a withheld log. Nothing of those may be quoted."""
        child = self.router.child_to_judge(self.served)
        return child.reading if child else self.router.own

    @property
    def size(self) -> int:
        """Bytes of the file."""
        return self._file.size

    def withhold(self) -> None:
        """Keeps all further output out of the file and out of findings, however late it comes. This is final."""
        self.catch_up()
        with self._lock:
            if self._withheld is None:
                self._withheld = _WithheldReading(self.full_reading)
                self._write([WITHHELD], time.monotonic())

    def add(self, text: str, when: float) -> None:
        """Takes a piece of the process's output. `when` is on the monotonic clock."""
        self.grew_at = time.monotonic()
        with self._lock:
            *lines, self._pending = (self._pending + text).split("\n")
            if len(self._pending) > _LONGEST_LINE:
                lines.append(self._pending)
                self._pending = ""
            if lines and self._withheld is None:
                self._write(lines, when)
            reader = self.router if self.served else self.router.own
            for line in lines:
                reader.feed(line)

    def _write(self, lines: list[str], when: float) -> None:
        """Appends the lines to the file, each with its time and with its secrets masked."""
        masked = self._secrets.hide("\n".join(lines)).split("\n")
        self._file.write("".join(f"[{when - self._origin:9.3f}] {line}\n" for line in masked))

    def end(self, when: float) -> None:
        """The process has ended: takes its last line, even without a line end."""
        if self._pending:
            self.add("\n", when)

    def is_whole(self) -> bool:
        """False if a full disk has cost the file some lines."""
        return self._file.is_whole()

    def _bring_up_to_date(self) -> None:
        """Waits for the latest output. Raises if the file has a gap, which would make `"x" not in log` true."""
        self.catch_up()
        if not self.is_whole():
            raise RigFault(Finding(Cause.RIG_UNFIT, f"{self.path} lacks some of its lines; is the disk full?"))

    def lines(self) -> Iterator[str]:
        """Each line so far, without its time."""
        self._bring_up_to_date()
        with contextlib.suppress(FileNotFoundError), self.path.open(encoding="utf-8", newline="\n") as file:
            for line in file:
                yield line.partition("] ")[2].rstrip("\n")
        unended = self._pending
        if unended and self._withheld is None:
            yield self._secrets.hide(unended)

    def search(self, pattern: str) -> str | None:
        """The first line that matches the regular expression, or None."""
        regex = re.compile(pattern)
        for line in self.lines():
            if regex.search(line):
                return line
        return None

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
