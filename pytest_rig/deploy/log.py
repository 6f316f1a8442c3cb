"""A process's output: on disk as it comes, each line stamped on the run's time axis, and read as it comes."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from pytest_rig.deploy.secrets import Secrets
from pytest_rig.llama.reading import Reading

_LONGEST_PENDING = 1 << 20


class Appender:
    """A file that is only added to. A full disk loses the text, and stops nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        self.lost = False

    def write(self, text: str) -> None:
        data = text.encode(errors="replace")
        try:
            if not self.size:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                file.write(data)
            self.size += len(data)
        except OSError:
            self.lost = True


class Log:
    """`"text" in log`, `log.text` and `log.search(regex)` see all that the process has written until now."""

    def __init__(self, path: Path, reading: Reading, secrets: Secrets, origin: float) -> None:
        self.path, self.reading = path, reading
        self.grew_at = time.monotonic()
        self.catch_up: Callable[[], object] = lambda: None
        self._file, self._secrets, self._origin = Appender(path), secrets, origin
        self._pending = ""

    @property
    def size(self) -> int:
        return self._file.size

    def add(self, text: str, when: float) -> None:
        self.grew_at = time.monotonic()
        *lines, self._pending = (self._pending + text).split("\n")
        if len(self._pending) > _LONGEST_PENDING:
            lines, self._pending = [*lines, self._pending], ""
        if lines:
            lines = self._secrets.hide("\n".join(lines)).split("\n")
            self._file.write("".join(f"[{when - self._origin:9.3f}] {line}\n" for line in lines))
            for line in lines:
                self.reading.feed(line)

    def end(self, when: float) -> None:
        if self._pending:
            self.add("\n", when)

    def lines(self) -> Iterator[str]:
        self.catch_up()
        with contextlib.suppress(FileNotFoundError), self.path.open(encoding="utf-8", newline="\n") as file:
            for line in file:
                yield line.partition("] ")[2].rstrip("\n")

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
        self.catch_up()
        return str(self.path)
