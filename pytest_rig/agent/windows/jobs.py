"""Job Objects, and starting a process that is in one from its first moment."""

from __future__ import annotations

import contextlib
import ctypes
import msvcrt
import os
import struct
import subprocess
import sys
from collections.abc import Callable, Mapping
from ctypes.wintypes import HANDLE

from . import api
from .tasks import KILLED, Task

# The limits JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION, _BREAKAWAY_OK and _KILL_ON_JOB_CLOSE.
NO_CRASH_DIALOG = 0x400
MAY_BREAK_AWAY = 0x800
ENDS_WITH_US = 0x2000

_LIMITS = "2qI2NIN2I6Q4N"
"""JOBOBJECT_EXTENDED_LIMIT_INFORMATION. The limits are its third field."""
_STARTUP = "I3P8I2H5P"
"""STARTUPINFOEXW."""
_PROCESS_INFORMATION = "2P2I"
_CREATE_SUSPENDED = 0x4
_CREATE_UNICODE_ENVIRONMENT = 0x400
_EXTENDED_STARTUPINFO_PRESENT = 0x80000
_ATTRIBUTE_HANDLE_LIST = 0x20002
_ATTRIBUTE_JOB_LIST = 0x2000D
_QUERY_AND_TERMINATE = 0x4 | 0x8
_BASIC_PROCESS_ID_LIST = 3
_EXTENDED_LIMIT_INFORMATION = 9
_MOST_PROCESSES = 1024


class Job(api.HandleOwner):
    """A group of processes. All that they start joins it too."""

    def __init__(self, handle: int) -> None:
        self.handle = handle

    @classmethod
    def create(cls, limits: int, name: str | None = None) -> Job:
        """Make an empty job with these limits."""
        job = cls(api.CreateJobObject(None, name))
        job.limit(limits)
        return job

    @classmethod
    def named(cls, name: str) -> Job | None:
        """Open the job with this name, if there is one. A name lasts only while some process holds the job open."""
        with contextlib.suppress(OSError):
            return cls(api.OpenJobObject(_QUERY_AND_TERMINATE, False, name))
        return None

    def limit(self, limits: int) -> None:
        """Replace the job's limits."""
        information = api.packed(_LIMITS, 0, 0, limits)
        api.SetInformationJobObject(self.handle, _EXTENDED_LIMIT_INFORMATION, information, len(information))

    def members(self) -> list[Task]:
        """Return its living processes."""
        listed = ctypes.create_string_buffer(struct.calcsize(f"2I{_MOST_PROCESSES}N"))
        api.QueryInformationJobObject(self.handle, _BASIC_PROCESS_ID_LIST, listed, len(listed), None)
        (count,) = struct.unpack_from("4xI", listed)
        found = []
        for pid in struct.unpack_from(f"8x{count}N", listed):
            with contextlib.suppress(OSError):
                found.append(Task(pid))
        return [task for task in found if not task.has_ended()]

    def kill(self) -> None:
        """Kill all its processes, without waiting."""
        api.TerminateJobObject(self.handle, KILLED)


def pipe() -> tuple[int, int]:
    """As `os.pipe`, with room enough that a process does not wait for us to read its log."""
    reading = HANDLE()
    writing = HANDLE()
    api.CreatePipe(ctypes.byref(reading), ctypes.byref(writing), None, 1 << 20)
    return msvcrt.open_osfhandle(reading.value or 0, os.O_RDONLY), msvcrt.open_osfhandle(writing.value or 0, 0)


def _environment_block(env: Mapping[str, str]) -> ctypes.Array[ctypes.c_wchar]:
    """Return variables as CreateProcess takes them: sorted. Of names that differ only in case, the last counts."""
    entries = {name.upper(): f"{name}={value}" for name, value in env.items()}
    if any("\0" in entry for entry in entries.values()):
        raise ValueError("embedded null character")
    return ctypes.create_unicode_buffer("".join(f"{entries[name]}\0" for name in sorted(entries)) + "\0")


def _inheritable_handle(descriptor: int, stack: contextlib.ExitStack) -> int:
    """Return a handle to an open file, or to subprocess.DEVNULL, that a child can inherit. `stack` closes it."""
    if descriptor == subprocess.DEVNULL:
        descriptor = os.open(os.devnull, os.O_RDWR)
        stack.callback(os.close, descriptor)
    handle = api.duplicate(msvcrt.get_osfhandle(descriptor), inheritable=True)
    stack.callback(api.CloseHandle, handle)
    return handle


def _attribute_list(values: Mapping[int, ctypes.Array[HANDLE]], stack: contextlib.ExitStack) -> int:
    """Return the address of a list of attributes for CreateProcess, which lasts as long as `stack`.

    The list only points at the `values`, so the caller must keep those too.
    """
    size = ctypes.c_size_t()
    api.InitializeProcThreadAttributeList(None, len(values), 0, ctypes.byref(size))  # which only gives the size
    attributes = ctypes.create_string_buffer(size.value)
    api.InitializeProcThreadAttributeList(attributes, len(values), 0, ctypes.byref(size))
    stack.callback(api.DeleteProcThreadAttributeList, attributes)
    for kind, array in values.items():
        api.UpdateProcThreadAttribute(attributes, 0, kind, array, ctypes.sizeof(array), None, None)
    return ctypes.addressof(attributes)


def _startup_info(stdin: int, output: int, attributes: int) -> ctypes.Array[ctypes.c_char]:
    """Return a STARTUPINFOEXW with these standard handles, and the address of a list of attributes."""
    window_fields = [0] * 10
    show_and_reserved = [0] * 3
    return api.packed(
        _STARTUP,
        struct.calcsize(_STARTUP),
        *window_fields,
        subprocess.STARTF_USESTDHANDLES,
        *show_and_reserved,
        stdin,
        output,
        output,
        attributes,
    )


def start(
    line: str,
    env: Mapping[str, str],
    cwd: str | None,
    *,
    stdin: int = subprocess.DEVNULL,
    output: int = subprocess.DEVNULL,
    job: Job | None = None,
    flags: int = subprocess.CREATE_NO_WINDOW,
    before_it_runs: Callable[[Task], None] = lambda task: None,
) -> Task:
    """Start a command line, in `job` if one is given, and return its process.

    It inherits only its standard handles, and by default has a console of its own that nobody sees. It is born
    suspended, and `before_it_runs` is called with it. If that raises, it never runs.
    """
    if "\0" in line:
        raise ValueError("embedded null character")
    with contextlib.ExitStack() as stack:
        stdin_handle = _inheritable_handle(stdin, stack)
        output_handle = _inheritable_handle(output, stack)
        attribute_values = {_ATTRIBUTE_HANDLE_LIST: (HANDLE * 2)(stdin_handle, output_handle)}
        if job:
            attribute_values[_ATTRIBUTE_JOB_LIST] = (HANDLE * 1)(job.handle)
        startup = _startup_info(stdin_handle, output_handle, _attribute_list(attribute_values, stack))
        flags |= _CREATE_SUSPENDED | _CREATE_UNICODE_ENVIRONMENT | _EXTENDED_STARTUPINFO_PRESENT
        writable_line = ctypes.create_unicode_buffer(line)
        created = api.packed(_PROCESS_INFORMATION)
        api.CreateProcess(None, writable_line, None, None, True, flags, _environment_block(env), cwd, startup, created)
        process, thread, pid, _ = struct.unpack(_PROCESS_INFORMATION, created)
        stack.callback(api.CloseHandle, thread)
        task = Task(pid, process)
        try:
            before_it_runs(task)
        except BaseException:
            task.kill()
            raise
        api.ResumeThread(thread)
        return task


def python_line(code: str, *words: str) -> str:
    """Return a command line that runs Python code, with these arguments, in an isolated interpreter."""
    # A virtual environment's python.exe only starts the real one, which would not get the handles that we give.
    python = getattr(sys, "_base_executable", sys.executable)
    return subprocess.list2cmdline([python, "-I", "-S", "-c", code, *words])
