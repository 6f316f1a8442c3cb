"""JSON lines to pytest, written so that a stuck reader never holds up the floor or the clean-up."""

from __future__ import annotations

import contextlib
import json
import queue
import sys
import threading
import time
from typing import Any, TypedDict

from .threads import in_background, wait_until

GREETING = "pytest-rig agent ready"
"""Whatever precedes this line came from a login banner or a shell profile."""

MARK = "PYTEST_RIG_PROCESS"
"""In the environment of every process that we start; its value begins with the journal's token."""
KERNEL_CACHES = ("CUDA_CACHE_PATH", "MESA_SHADER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH")
"""The variables that tell CUDA, Mesa's Vulkan drivers and NVIDIA's where to keep the kernels that they compile."""

Json = dict[str, Any]


class Conventions(TypedDict):
    """Where a host's system differs in a way that pytest has to know."""

    program_suffix: str
    program_magic: str
    """How a file begins that is a program and no script."""
    library_path: str
    """The variable that lists the folders in which libraries are sought."""
    config_home: str
    """The variable that names the folder in which llama.cpp seeks its config.ini."""
    folds_case: bool
    """Case does not matter in the names of variables, and `describe` gives them in capitals."""
    gpu_caveat: str
    """A note for every launch that uses a card on such a host, or ""."""


class HostFacts(TypedDict):
    """What an agent says of its host when the link opens."""

    pid: int
    python: str
    """The path of the interpreter that runs the agent."""
    about: Json
    """For the record: hostname, machine, python, cores, cpu and system."""
    conventions: Conventions
    home: str
    scratch: str
    """A folder that is removed when the run ends."""
    ssh_connection: list[str]
    """The words of SSH_CONNECTION: the client's address and port, and the host's."""
    env: dict[str, str]
    """What our processes inherit."""
    free_disk: dict[str, int]


class FileFacts(TypedDict):
    size: int
    mtime: int
    executable: bool
    magic: str | None
    """Its first four bytes; None if it cannot be read."""


class Refusal(Exception):
    """An answer of "no", with the name of its cause."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class Outbox:
    """A queue of messages, which a thread of its own writes to stdout."""

    _BACKLOG = 256

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Json | None] = queue.SimpleQueue()
        self.exclusive = threading.RLock()
        """While a thread holds this, no other thread's message gets in."""
        self._writer = in_background(self._write)

    def send(self, message: Json) -> None:
        with self.exclusive:
            self._queue.put(message)

    def event(self, name: str, /, **fields: object) -> None:
        """Send a message that answers no request. Its time `t` is now, unless the fields give one."""
        self.send({"event": name, "t": time.monotonic(), **fields})

    def wait_for_room(self) -> None:
        """Wait, for at most a minute, until the queue is short. This keeps a process's output from filling memory."""
        wait_until(lambda: self._queue.qsize() < self._BACKLOG, 60)

    def close(self) -> None:
        """Write what is queued, waiting at most a second for that."""
        self._queue.put(None)
        self._writer.join(1)

    def _write(self) -> None:
        """Write the greeting, and then every message. If pytest is gone, messages are dropped."""
        text = f"\n{GREETING}"
        while True:
            with contextlib.suppress(OSError):
                sys.stdout.buffer.write(f"{text}\n".encode())
                sys.stdout.buffer.flush()
            message = self._queue.get()
            if message is None:
                return
            text = json.dumps(message)
