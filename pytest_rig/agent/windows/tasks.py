"""What Windows says about a process."""

from __future__ import annotations

import contextlib
import ctypes
import struct
from ctypes.wintypes import DWORD, HANDLE

from . import api

KILLED = 137
"""The status of a process that we end by force, as a Linux shell would give it."""
_RIGHTS = 0x100000 | 0x400 | 0x10 | 0x1
"""To wait for it, ask about it, read its memory, and end it."""
_LONGEST_PATH = 1 << 15
_COUNTERS = "II9N"
"""PROCESS_MEMORY_COUNTERS_EX. That of _EX2, since Windows 10 22H2, goes on with two more sizes."""
_ENTRY = "3IP3IiI520s0P"
"""PROCESSENTRY32W. Its third field is the pid, and its sixth the number of threads."""
_LIST_MODULES_ALL = 3
_TH32CS_SNAPPROCESS = 2


class Task(api.HandleOwner):
    """A process, held open."""

    def __init__(self, pid: int, handle: int = 0) -> None:
        """Raises OSError if there is no such process, or it is not ours to end."""
        self.pid = pid
        self.handle = handle or api.OpenProcess(_RIGHTS, False, pid)

    def _times(self) -> list[int]:
        """Return when it began and ended, and its time in the kernel and outside it, in tenths of a microsecond."""
        times = [ctypes.c_uint64() for _ in range(4)]
        api.GetProcessTimes(self.handle, *map(ctypes.byref, times))
        return [each.value for each in times]

    @property
    def start(self) -> int:
        """When it began. With the pid, this names one process for good, even across reboots."""
        return self._times()[0]

    @property
    def cpu(self) -> float:
        """The CPU seconds that it has used."""
        _, _, in_kernel, in_user = self._times()
        return (in_kernel + in_user) / 1e7

    def has_ended(self, within: float | None = 0) -> bool:
        """Tell whether it has ended and given its memory back, waiting that many seconds; None waits for ever."""
        return api.first_signalled([self.handle], within) is not None

    def status(self) -> int:
        """Return its exit status, which is 259 (STILL_ACTIVE) until it begins to end."""
        code = DWORD()
        api.GetExitCodeProcess(self.handle, ctypes.byref(code))
        return code.value

    def poll(self) -> int | None:
        """Return its exit status, or None while it runs, as `subprocess.Popen` does."""
        return self.status() if self.has_ended() else None

    returncode = property(poll)

    def kill(self) -> None:
        api.TerminateProcess(self.handle, KILLED)

    def executable(self) -> str:
        """Return the path of its program."""
        name = ctypes.create_unicode_buffer(_LONGEST_PATH)
        api.QueryFullProcessImageName(self.handle, 0, name, ctypes.byref(DWORD(len(name))))
        return name.value

    def modules(self) -> list[str]:
        """Return the paths of its program and of every DLL that it has loaded."""
        handles = (HANDLE * 4096)()
        size = DWORD()
        name = ctypes.create_unicode_buffer(_LONGEST_PATH)
        api.EnumProcessModulesEx(self.handle, handles, ctypes.sizeof(handles), ctypes.byref(size), _LIST_MODULES_ALL)
        found = []
        for module in handles[: size.value // ctypes.sizeof(HANDLE)]:
            with contextlib.suppress(OSError):  # unloaded since
                api.GetModuleFileNameEx(self.handle, module, name, len(name))
                found.append(name.value)
        return found

    def memory(self) -> dict[str, int]:
        """Return its `peak` and present (`rss`) working set, and its committed (`private`) bytes.

        `mapped` is the part of the working set that is surely of files.
        """
        counters = api.packed(f"{_COUNTERS}NQ", struct.calcsize(f"{_COUNTERS}NQ"))
        try:
            api.GetProcessMemoryInfo(self.handle, counters, len(counters))
        except OSError:  # an older Windows knows only the shorter structure
            api.GetProcessMemoryInfo(self.handle, counters, struct.calcsize(_COUNTERS))
        _, _, peak, resident, *_, committed, _, _, private_resident, shared = struct.unpack(f"{_COUNTERS}NQ", counters)
        mapped = max(0, resident - (private_resident or committed) - shared)
        return {"peak": peak, "rss": resident, "private": committed, "mapped": mapped}

    def handles(self) -> int:
        """Return how many handles it has open."""
        count = DWORD()
        api.GetProcessHandleCount(self.handle, ctypes.byref(count))
        return count.value

    def threads(self) -> int:
        """Return how many threads it has, or 0 if it is gone. Only a list of all processes tells."""
        snapshot = api.CreateToolhelp32Snapshot(_TH32CS_SNAPPROCESS, 0)
        entry = ctypes.create_string_buffer(struct.pack("I", struct.calcsize(_ENTRY)), struct.calcsize(_ENTRY))
        try:
            has_entry = api.Process32First(snapshot, entry)
            while has_entry:
                _, _, pid, _, _, threads, *_ = struct.unpack(_ENTRY, entry)
                if pid == self.pid:
                    return int(threads)
                has_entry = api.Process32Next(snapshot, entry)
            return 0
        finally:
            api.CloseHandle(snapshot)


def find(pid: int, start: int) -> Task | None:
    """Return the very process with this pid and start time, if it still runs."""
    with contextlib.suppress(OSError):
        task = Task(pid)
        if task.start == start and not task.has_ended():
            return task
    return None
