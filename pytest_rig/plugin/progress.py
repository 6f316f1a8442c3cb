"""What the terminal shows while a rig test runs: one live line, or a plain line now and then."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import threading
import time
from collections.abc import Iterator

import pytest
from rich.cells import cell_len, set_cell_size

from pytest_rig.config.units import show_size
from pytest_rig.plugin.running import RunningTest
from pytest_rig.report.digest import duration, name_of, printable

_TICK = 0.5
_LEAST_ROOM_FOR_THE_PHASE = 12
_PLAIN_PAUSE = (30, 300)
"""The least and the most seconds between plain lines. In between, it is a quarter of the test's age."""
_COUNT = re.compile(r"(\d+) of (\d+)(?!.*\d+ of \d+)")

# The line stands below the cursor, which stays wherever pytest left it: so pytest's own line is never touched.
_DRAW = "\x1bD\x1b[A\x1b7\x1b[B\r\x1b[2K\x1b[2m{}\x1b[0m\x1b8"
_ERASE = "\x1b7\x1b[B\r\x1b[J\x1b8"


class Pace:
    """How long a phase such as "turn 3 of 10" has left, going by its pace so far."""

    def __init__(self) -> None:
        self.ends_at: float | None = None
        self._counted = ""
        """The phase without its count, such as "turn of 10"."""
        self._first_seen = 0.0
        self._first_count = 0
        self._last_count = 0

    def note(self, phase: str, now: float) -> None:
        """Takes in the test's new phase, and updates `ends_at`."""
        match = _COUNT.search(phase)
        if match is None:
            self._counted = ""
            self.ends_at = None
            return
        count, total = int(match[1]), int(match[2])
        counted = _COUNT.sub(r"of \2", phase)
        if counted != self._counted or count < self._last_count:  # something else is being counted
            self._counted = counted
            self._first_seen = now
            self._first_count = count
            self.ends_at = None
        elif count > self._last_count:
            seconds_each = (now - self._first_seen) / (count - self._first_count)
            self.ends_at = now + (total - count) * seconds_each
        self._last_count = count


class StatusLine:
    """The line's text. It reads what the run keeps anyway, and never asks a server or an agent."""

    def __init__(self, running: RunningTest, deadline: float | None) -> None:
        self.began = time.monotonic()
        self.phase = ""
        self.pace = Pace()
        self._running = running
        self._deadline = deadline
        self._tokens: collections.deque[tuple[float, int]] = collections.deque(maxlen=8)
        """The last few times, each with the number of tokens received by then."""

    def count_tokens(self, now: float) -> None:
        live = self._running.session.live
        count = live.client.tokens_received if live else 0
        if self._tokens and count < self._tokens[-1][1]:  # another server
            self._tokens.clear()
        self._tokens.append((now, count))

    def text(self, now: float, width: int = 200) -> str:
        """The line, cut to `width`. The figures stay whole; first the test's name gives way, and then the phase."""
        figures = printable("".join(f" | {figure}" for figure in self._figures(now)))
        phase = " ".join(printable(self._running.session.hosts.secrets.hide(self.phase)).split())
        name = " ".join(printable(name_of(self._running.record)).split())
        room = width - cell_len(figures)
        head = f"{name}: {phase}" if phase else name
        if phase and cell_len(head) > room:
            head = phase
        head = set_cell_size(head, max(room, _LEAST_ROOM_FOR_THE_PHASE)).rstrip()
        return set_cell_size(head + figures, width).rstrip()

    def _figures(self, now: float) -> Iterator[str]:
        """The speed, the least room above a floor, and the times."""
        if self._tokens:
            (first_time, first_count), (last_time, last_count) = self._tokens[0], self._tokens[-1]
            if last_count > first_count:
                yield f"{(last_count - first_count) / (last_time - first_time):.1f} t/s"

        readings = self._running.session.hosts.telemetry.latest.copy()  # another thread changes it
        if readings:
            room, device = min((reading["free"] - reading["floor"], name) for name, reading in readings.items())
            where = f" on {device}" if len(readings) > 1 else ""
            yield f"headroom {show_size(max(room, 0))}{where}"

        left = (self.pace.ends_at or 0) - now
        yield f"~{duration(left)} left" if left >= 1 else duration(now - self.began)
        if self._deadline:
            yield f"deadline in {duration(max(0, self._deadline - now))}"


class Progress:
    """Shows what the running test is doing: on a live line in a terminal, or else as a plain line now and then."""

    def __init__(self, config: pytest.Config) -> None:
        """Call it while pytest captures nothing, so that the real terminal is found."""
        option = config.option
        shares_the_screen = (
            hasattr(config, "workerinput")
            or getattr(option, "capture", None) in ("no", "tee-sys")
            or getattr(option, "setupshow", False)
            or getattr(option, "log_cli_level", None)
            or (config.pluginmanager.has_plugin("logging") and config.getini("log_cli"))
        )
        self._is_live = os.isatty(1) and os.environ.get("TERM") != "dumb" and not shares_the_screen
        self._is_quiet = not self._is_live and config.get_verbosity() < 0
        self._fd = os.dup(1 if self._is_live else 2)
        self._lock = threading.RLock()
        self._ended = threading.Event()
        self._status: StatusLine | None = None
        self._rig = ""
        self._may_write = False
        self._is_drawn = False
        self._at_margin = False
        """The cursor is at the start of a line."""
        self._last_plain: float | None = None
        config.pluginmanager.register(self, "rig-progress")
        config.add_cleanup(self._close)
        threading.Thread(target=self._tick, name="rig-progress", daemon=True).start()

    def announce(self, text: str) -> None:
        """Prints a line that stays, such as "restoring production"."""
        with self._lock:
            self._erase()
            self._line(printable(text))

    def begin(self, running: RunningTest, deadline: float | None) -> None:
        """Starts to show a new test."""
        with self._lock:
            self._status = StatusLine(running, deadline)
            self._rig = running.record.rig
            self._may_write = True
            self._at_margin = False

    def doing(self, text: str) -> None:
        """Sets the test's phase. Any thread may call it."""
        with self._lock:
            if self._status:
                self._status.phase = text
                self._status.pace.note(text, time.monotonic())
                if self._last_plain is None and not self._is_live:
                    self._show()

    def clear(self) -> None:
        """Takes the live line away, because pytest is about to write."""
        with self._lock:
            self._may_write = False
            self._erase()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        self._may_write = True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:  # pytest writes a letter or a word
            self._at_margin = False

    def pytest_runtest_logfinish(self) -> None:
        with self._lock:
            self.clear()
            self._status = None

    @pytest.hookimpl(optionalhook=True)
    def pytest_enter_pdb(self) -> None:
        self.clear()

    def _tick(self) -> None:
        while not self._ended.wait(_TICK):
            with self._lock:
                if self._status:
                    self._status.count_tokens(time.monotonic())
                    self._show()

    def _show(self) -> None:
        """Draws the live line, or prints a plain one if that is due."""
        status = self._status
        now = time.monotonic()
        if status is None or self._is_quiet or not self._may_write:
            return
        if self._is_live:
            with contextlib.suppress(OSError):
                self._write(_DRAW.format(status.text(now, (os.get_terminal_size(self._fd).columns or 80) - 1)))
                self._is_drawn = True
            return
        least, most = _PLAIN_PAUSE
        pause = min(max(least, (now - status.began) / 4), most)
        is_the_first = self._last_plain is None and status.phase
        if is_the_first or now - (self._last_plain or status.began) >= pause:
            self._last_plain = now
            self._line(f"[{self._rig}] {status.text(now)}")

    def _erase(self) -> None:
        if self._is_drawn:
            self._write(_ERASE)
            self._is_drawn = False

    def _line(self, text: str) -> None:
        self._write(f"{text}\n" if self._at_margin else f"\n{text}\n")
        self._at_margin = True

    def _write(self, text: str) -> None:
        """Writes to the terminal. One that has gone must not end the run, least of all a restore."""
        if not self._ended.is_set():
            with contextlib.suppress(OSError):
                os.write(self._fd, text.encode())

    def _close(self) -> None:
        with self._lock:
            self.clear()
            self._ended.set()
            os.close(self._fd)
