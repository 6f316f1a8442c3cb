"""The llama.cpp programs that run on this host, whoever started them."""

from __future__ import annotations

import contextlib
import os
import re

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
