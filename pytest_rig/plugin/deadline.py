"""`--rig-deadline`: ends the tests early enough that production is back by then."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import DeadlineReached

_AGENT_GRACE = 2.0
"""The agents act this much later, and only if pytest has not."""


class Deadline:
    """The moment, on the monotonic clock, at which a rig's tests must end."""

    def __init__(self, rig: RigConfig, origin: float, seconds: float | None) -> None:
        """The rig must be given back `seconds` after `origin`. None sets no deadline."""
        restore = rig.timeouts.restore if rig.production and rig.production.stop else 0
        self._to_give_back = rig.timeouts.stop + _AGENT_GRACE + restore
        self._origin = origin
        self.at: float | None = None
        if seconds is not None:
            self.at = origin + seconds - min(self._to_give_back, seconds / 2)  # the tests get at least half

    def needed_for(self, seconds: float) -> float:
        """The shortest `--rig-deadline` under which a run like this one would now have that many seconds left."""
        for_tests = time.monotonic() - self._origin + seconds
        return for_tests + min(self._to_give_back, for_tests)

    @property
    def for_agents(self) -> float | None:
        return None if self.at is None else self.at + _AGENT_GRACE

    @property
    def has_passed(self) -> bool:
        return self.at is not None and time.monotonic() >= self.at

    @contextlib.contextmanager
    def enforced(self) -> Iterator[None]:
        """Raises DeadlineReached in the block, wherever it waits. It uses SIGUSR2, as pytest-timeout has SIGALRM."""
        if self.at is None or self.has_passed or threading.current_thread() is not threading.main_thread():
            yield
            return
        armed = True

        def interrupt(*_: object) -> None:
            if armed:
                raise DeadlineReached

        signal.signal(signal.SIGUSR2, interrupt)
        timer = threading.Timer(
            self.at - time.monotonic(), signal.pthread_kill, (threading.get_ident(), signal.SIGUSR2)
        )
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            armed = False
            timer.cancel()
