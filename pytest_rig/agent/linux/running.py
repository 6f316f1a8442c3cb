"""The llama.cpp programs that run on this host, whoever started them."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import time

from ..wire import Json
from . import procfs

_PROGRAM = re.compile(r"(llama|llama-server|(ggml-)?rpc-server)( \(deleted\))?")


def running_programs(port: int | None = None) -> list[Json]:
    """Describe each server and RPC worker that this user may look into; with a port, only those that listen on it.

    Each has its `pid`, `start` and `boot`, which name it for good, its `exe`, and the code that it has `mapped`.
    """
    listeners = set()
    if port:
        listeners = {found.inode for found in procfs.sockets_on(port) if found.listening}
    programs = []
    for pid in procfs.pids():
        with contextlib.suppress(OSError):
            exe = os.readlink(f"/proc/{pid}/exe")
            if not _PROGRAM.fullmatch(os.path.basename(exe)):
                continue
            if port and not listeners.intersection(procfs.sockets_of(pid)):
                continue
            identity = {"pid": pid, "start": procfs.start_time(pid), "boot": procfs.boot_id()}
            programs.append({**identity, "exe": exe, "mapped": sorted(procfs.mapped_files(pid))})
    return programs


def deadlocked_servers(port: int) -> list[int]:
    """Return the pids of the servers on this port that are stuck in their handler of SIGTERM or SIGINT.

    llama-server's handler takes the lock of the task queue, which the thread that it interrupts may be holding. The
    server then answers `/health` for good, and no request. A second signal ends it.
    """

    def is_in_handler(pid: int) -> bool:
        return procfs.is_handling(pid, signal.SIGTERM) or procfs.is_handling(pid, signal.SIGINT)

    suspects = [program["pid"] for program in running_programs(port) if is_in_handler(program["pid"])]
    if suspects:
        time.sleep(1)  # a handler that gets its lock returns at once
    return [pid for pid in suspects if is_in_handler(pid)]
