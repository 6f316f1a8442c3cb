"""What /proc says about processes and their sockets: see proc(5)."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import signal
from collections.abc import Iterator
from typing import NamedTuple

_DEADLY_SIGNALS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS)
_DEADLY_MASK = sum(1 << (number - 1) for number in _DEADLY_SIGNALS)
_TCP_ROW_BYTES = 150
_TCP_LISTEN = b"0A"


class Stat(NamedTuple):
    """Of /proc/PID/stat. `cpu` is the time that it has used and `start` the time since boot, both in clock ticks."""

    pid: int
    state: str
    parent: int
    session: int
    cpu: int
    threads: int
    start: int

    @property
    def is_zombie(self) -> bool:
        return self.state in "ZX"

    @property
    def is_stopped(self) -> bool:
        """By a signal or a debugger."""
        return self.state in "Tt"

    @property
    def alive(self) -> bool:
        """True until its memory is free. A zombie with threads left is still giving its memory back."""
        return not self.is_zombie or self.threads > 1


def read(path: str) -> bytes:
    """Return a file's contents, or nothing if it is gone or is not ours to read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def boot_id() -> str:
    """Return a text that differs after every reboot."""
    return read("/proc/sys/kernel/random/boot_id").decode().strip()


def is_this_boot(boot: str) -> bool:
    """Tell whether the host has not rebooted since `boot_id` returned this."""
    return boot == boot_id()


def cpu_model() -> str:
    """Return the CPU's name, or "" where the kernel gives none, as on most Arm boards."""
    for line in read("/proc/cpuinfo").decode(errors="replace").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return ""


def oom_kills() -> int:
    """Return how many processes the kernel has killed for lack of memory since boot, in any cgroup."""
    for line in read("/proc/vmstat").splitlines():
        if line.startswith(b"oom_kill "):
            return int(line.split()[1])
    return 0


def pids() -> list[int]:
    """Return the pid of every process on the host."""
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def stat(pid: int) -> Stat | None:
    """Describe a process, or return None if there is none with this pid."""
    # The program's name, in brackets, may hold spaces and brackets. Field 0 here is the one after it.
    fields = read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if len(fields) < 20:
        return None
    return Stat(
        pid=pid,
        state=fields[0].decode(),
        parent=int(fields[1]),
        session=int(fields[3]),
        cpu=int(fields[11]) + int(fields[12]),
        threads=int(fields[17]),
        start=int(fields[19]),
    )


def _all_processes() -> dict[int, Stat]:
    table = {}
    for pid in pids():
        found = stat(pid)
        if found:
            table[pid] = found
    return table


def start_time(pid: int) -> int:
    """Return when a process started, or -1 if it is gone. Pids are reused, but a pid with this names one for good."""
    found = stat(pid)
    return found.start if found else -1


def is_running(pid: int, start: int) -> bool:
    """Tell whether the very process with this pid and start time is alive."""
    found = stat(pid)
    return found is not None and found.start == start and found.alive


def is_doomed(pid: int) -> bool:
    """Tell whether a process has been sent a deadly signal or is exiting, though it may not be a zombie yet."""
    status = read(f"/proc/{pid}/status")
    if b"\nVmRSS:" not in status or b"\nCoreDumping:\t1" in status:  # an exiting process gives up its memory first
        return True
    for line in status.splitlines():
        is_pending_mask = line.startswith((b"SigPnd", b"ShdPnd"))
        if is_pending_mask and int(line.split()[1], 16) & _DEADLY_MASK:
            return True
    return False


def is_handling(pid: int, number: int) -> bool:
    """Tell whether a process's main thread is in the handler of this signal.

    A handler blocks its own signal in its own thread, so that is all that sets its mask apart from another thread's.
    """

    def blocked(thread: str) -> int | None:
        found = re.search(rb"\nSigBlk:\s*(\w+)", read(f"/proc/{pid}/task/{thread}/status"))
        return int(found[1], 16) if found else None

    main = blocked(str(pid))
    bit = 1 << (number - 1)
    if not main or not main & bit:
        return False
    with contextlib.suppress(OSError):
        return any(blocked(thread) == main & ~bit for thread in os.listdir(f"/proc/{pid}/task"))
    return False


def environment(pid: int) -> dict[str, str]:
    """Return the variables with which a process started, or none if we may not read them."""
    variables = {}
    for entry in read(f"/proc/{pid}/environ").split(b"\0"):
        if entry:
            name, _, value = os.fsdecode(entry).partition("=")
            variables[name] = value
    return variables


def family(leaders: dict[int, int], mark: str) -> list[Stat]:
    """Return the living processes in the leaders' sessions or with the mark, and all their descendants.

    `leaders` maps each pid to its start time. `mark` is the beginning of an entry of the environment, "NAME=value".
    It finds a wrapper's child after that has left both its session and its parent.
    """
    table = _all_processes()
    sessions = {pid for pid, start in leaders.items() if pid in table and table[pid].start == start}
    oldest_start = min(leaders.values(), default=0)
    members = set()
    for pid, process in table.items():
        # A process that is older than every leader cannot be ours, which spares reading most environments.
        if process.session in sessions or (process.start >= oldest_start and _has_mark(pid, mark)):
            members.add(pid)
    while True:
        children = {pid for pid, process in table.items() if process.parent in members}
        if children <= members:
            return [table[pid] for pid in sorted(members) if table[pid].alive]
        members |= children


def _has_mark(pid: int, mark: str) -> bool:
    return b"\0" + mark.encode() in b"\0" + read(f"/proc/{pid}/environ")


def in_session(leader: int) -> list[Stat]:
    """Return the living processes of the session that this pid began."""
    return [process for process in _all_processes().values() if process.session == leader and process.alive]


def writers_to(pipe: int) -> dict[int, int]:
    """Return the start time, by pid, of each process whose standard output is the pipe with this inode."""
    found = {}
    for pid in pids():
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/fd/1") == f"pipe:[{pipe}]":
                found[pid] = start_time(pid)
    return found


def _sizes(pid: int) -> dict[str, int]:
    """Return the sizes in /proc/PID/status in bytes, by their names there."""
    sizes = {}
    for line in read(f"/proc/{pid}/status").splitlines():
        words = line.split()
        if len(words) == 3 and words[1].isdigit() and words[2] == b"kB":
            sizes[words[0].decode().rstrip(":")] = int(words[1]) * 1024
    return sizes


def resources(pid: int) -> dict[str, int]:
    """Return a process's `peak` and `private` bytes, and its numbers of open `files` and of `threads`.

    `private` leaves out mapped files, whose pages come and go with the page cache.
    """
    sizes = _sizes(pid)
    process = stat(pid)
    open_files = 0
    with contextlib.suppress(OSError):
        open_files = len(os.listdir(f"/proc/{pid}/fd"))
    return {
        "peak": sizes.get("VmHWM", 0),
        "private": sizes.get("RssAnon", 0) + sizes.get("RssShmem", 0) + sizes.get("VmSwap", 0),
        "files": open_files,
        "threads": process.threads if process else 0,
    }


def memory(pid: int) -> dict[str, int]:
    """Return a process's resident, pinned and swapped bytes."""
    sizes = _sizes(pid)
    # The kernel counts CUDA's pinned host buffers as shared memory, not as locked.
    pinned = sizes.get("VmLck", 0) + sizes.get("VmPin", 0) + sizes.get("RssShmem", 0)
    return {"rss": sizes.get("VmRSS", 0), "pinned": pinned, "swap": sizes.get("VmSwap", 0)}


def mapped_files(pid: int) -> set[str]:
    """Return the paths of the files that a process has mapped as code: its program and its libraries."""
    paths = set()
    for line in read(f"/proc/{pid}/maps").splitlines():
        fields = line.split(None, 5)  # address, permissions, offset, device, inode and path
        if len(fields) == 6 and b"x" in fields[1] and fields[5].startswith(b"/"):
            paths.add(os.fsdecode(fields[5]))
    return paths


class Socket(NamedTuple):
    inode: str
    listening: bool
    unread: int
    """Bytes that have arrived and that its process has not read."""


def sockets_on(port: int) -> Iterator[Socket]:
    """Yield the TCP sockets with this local port.

    The table is read a row at a time: listeners come first, and the kernel takes milliseconds to find the rest.
    """
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError), open(table, "rb", buffering=_TCP_ROW_BYTES) as file:
            for line in itertools.islice(file, 1, None):  # after the heading
                _, local_address, _, state, queues, _, _, _, _, inode = line.split()[:10]
                if int(local_address.rpartition(b":")[2], 16) == port:
                    unread = int(queues.partition(b":")[2], 16)
                    yield Socket(inode.decode(), state == _TCP_LISTEN, unread)


def sockets_of(pid: int) -> Iterator[str]:
    """Yield the inode of each socket that a process has open."""
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                target = os.readlink(f"/proc/{pid}/fd/{descriptor}")
                if target.startswith("socket:["):
                    yield target.removeprefix("socket:[").removesuffix("]")


def unread_on(port: int) -> int:
    """Return how many bytes wait to be read on the connections to a local port."""
    return sum(found.unread for found in sockets_on(port) if not found.listening)
