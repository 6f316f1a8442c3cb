"""Ends a pytest that one of our commands has started, if that command is killed."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

_VARIABLE = "PYTEST_RIG_LIFELINE"


@contextlib.contextmanager
def held() -> Iterator[dict[str, Any]]:
    """Gives the options for `subprocess.Popen` with which the child can tell when this process has gone."""
    reading, writing = os.pipe()
    try:
        yield {"pass_fds": [reading], "env": os.environ | {_VARIABLE: str(reading)}}
    finally:
        os.close(reading)
        os.close(writing)


def watch() -> None:
    """If this process was started with a lifeline, sends it SIGTERM once its parent has gone."""
    descriptor = os.environ.pop(_VARIABLE, None)
    if descriptor is None:
        return

    def wait() -> None:
        os.read(int(descriptor), 1)  # nothing is ever written, so this returns when the pipe closes
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait, name="rig-lifeline", daemon=True).start()
