"""The calls into Windows, each with its types. One that is `checked` raises OSError where it returns zero."""

from __future__ import annotations

import ctypes
import struct
from ctypes import c_size_t, c_uint64
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID, LPWSTR
from typing import Any

SELF = -1
"""The handle by which a process means itself."""
INVALID_HANDLE = HANDLE(-1).value
ALREADY_EXISTS = 183
_INFINITE = 0xFFFFFFFF
_DUPLICATE_CLOSE_SOURCE = 1
_DUPLICATE_SAME_ACCESS = 2


def _check(result: Any, *_: object) -> Any:
    if not result or result == INVALID_HANDLE:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def _call(name: str, result: Any, *arguments: Any, library: str = "kernel32", checked: bool = True) -> Any:
    """Return the function of this name from a DLL, with the types of its result and of its arguments."""
    function = ctypes.WinDLL(library, use_last_error=True)[name]
    function.restype = result
    function.argtypes = arguments
    if checked:
        function.errcheck = _check
    return function


CloseHandle = _call("CloseHandle", BOOL, HANDLE)
CreateEvent = _call("CreateEventW", HANDLE, LPVOID, BOOL, BOOL, LPCWSTR)
CreateFile = _call("CreateFileW", HANDLE, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE)
CreateJobObject = _call("CreateJobObjectW", HANDLE, LPVOID, LPCWSTR)
CreatePipe = _call("CreatePipe", BOOL, LPVOID, LPVOID, LPVOID, DWORD)
CreateProcess = _call(
    "CreateProcessW", BOOL, LPCWSTR, LPWSTR, LPVOID, LPVOID, BOOL, DWORD, LPVOID, LPCWSTR, LPVOID, LPVOID
)
CreateToolhelp32Snapshot = _call("CreateToolhelp32Snapshot", HANDLE, DWORD, DWORD)
DeleteProcThreadAttributeList = _call("DeleteProcThreadAttributeList", None, LPVOID, checked=False)
DuplicateHandle = _call("DuplicateHandle", BOOL, HANDLE, HANDLE, HANDLE, LPVOID, DWORD, BOOL, DWORD)
EnumProcessModulesEx = _call("K32EnumProcessModulesEx", BOOL, HANDLE, LPVOID, DWORD, LPVOID, DWORD)
GetExitCodeProcess = _call("GetExitCodeProcess", BOOL, HANDLE, LPVOID)
GetModuleFileNameEx = _call("K32GetModuleFileNameExW", DWORD, HANDLE, HANDLE, LPWSTR, DWORD)
GetProcessHandleCount = _call("GetProcessHandleCount", BOOL, HANDLE, LPVOID)
GetProcessMemoryInfo = _call("K32GetProcessMemoryInfo", BOOL, HANDLE, LPVOID, DWORD)
GetProcessTimes = _call("GetProcessTimes", BOOL, HANDLE, LPVOID, LPVOID, LPVOID, LPVOID)
GetTickCount64 = _call("GetTickCount64", c_uint64, checked=False)
GlobalMemoryStatusEx = _call("GlobalMemoryStatusEx", BOOL, LPVOID)
InitializeProcThreadAttributeList = _call(
    "InitializeProcThreadAttributeList", BOOL, LPVOID, DWORD, DWORD, LPVOID, checked=False
)
LocalFree = _call("LocalFree", HANDLE, HANDLE, checked=False)
OpenJobObject = _call("OpenJobObjectW", HANDLE, DWORD, BOOL, LPCWSTR)
OpenProcess = _call("OpenProcess", HANDLE, DWORD, BOOL, DWORD)
PeekNamedPipe = _call("PeekNamedPipe", BOOL, HANDLE, LPVOID, DWORD, LPVOID, LPVOID, LPVOID)
Process32First = _call("Process32FirstW", BOOL, HANDLE, LPVOID, checked=False)
Process32Next = _call("Process32NextW", BOOL, HANDLE, LPVOID, checked=False)
QueryFullProcessImageName = _call("QueryFullProcessImageNameW", BOOL, HANDLE, DWORD, LPWSTR, LPVOID)
QueryInformationJobObject = _call("QueryInformationJobObject", BOOL, HANDLE, DWORD, LPVOID, DWORD, LPVOID)
ResumeThread = _call("ResumeThread", DWORD, HANDLE, checked=False)
SetConsoleCtrlHandler = _call("SetConsoleCtrlHandler", BOOL, LPVOID, BOOL, checked=False)
SetErrorMode = _call("SetErrorMode", DWORD, DWORD, checked=False)
SetEvent = _call("SetEvent", BOOL, HANDLE)
SetInformationJobObject = _call("SetInformationJobObject", BOOL, HANDLE, DWORD, LPVOID, DWORD)
SetStdHandle = _call("SetStdHandle", BOOL, DWORD, HANDLE)
TerminateJobObject = _call("TerminateJobObject", BOOL, HANDLE, DWORD)
TerminateProcess = _call("TerminateProcess", BOOL, HANDLE, DWORD, checked=False)  # fails for one that has ended
UpdateProcThreadAttribute = _call(
    "UpdateProcThreadAttribute", BOOL, LPVOID, DWORD, c_size_t, LPVOID, c_size_t, LPVOID, LPVOID
)
WaitForMultipleObjects = _call("WaitForMultipleObjects", DWORD, DWORD, LPVOID, BOOL, DWORD, checked=False)

GetExtendedTcpTable = _call(
    "GetExtendedTcpTable", DWORD, LPVOID, LPVOID, BOOL, DWORD, DWORD, DWORD, library="iphlpapi", checked=False
)

ConvertSidToStringSid = _call("ConvertSidToStringSidW", BOOL, LPVOID, LPVOID, library="advapi32")
ConvertStringSecurityDescriptor = _call(
    "ConvertStringSecurityDescriptorToSecurityDescriptorW", BOOL, LPCWSTR, DWORD, LPVOID, LPVOID, library="advapi32"
)
GetSecurityInfo = _call(
    "GetSecurityInfo", DWORD, HANDLE, DWORD, DWORD, *[LPVOID] * 5, library="advapi32", checked=False
)
GetTokenInformation = _call("GetTokenInformation", BOOL, HANDLE, DWORD, LPVOID, DWORD, LPVOID, library="advapi32")
OpenProcessToken = _call("OpenProcessToken", BOOL, HANDLE, DWORD, LPVOID, library="advapi32")


def packed(layout: str, *values: int) -> ctypes.Array[ctypes.c_char]:
    """Return a structure that Windows may write to. `layout` is a `struct` format; fields left out are zero."""
    zeros = struct.unpack(layout, bytes(struct.calcsize(layout)))
    data = struct.pack(layout, *values, *zeros[len(values) :])
    return ctypes.create_string_buffer(data, len(data))


def first_signalled(handles: list[int], seconds: float | None) -> int | None:
    """Wait until one of the handles is signalled, and return its index. None if the time runs out."""
    milliseconds = _INFINITE if seconds is None else int(seconds * 1000)
    array = (HANDLE * len(handles))(*handles)
    index: int = WaitForMultipleObjects(len(handles), array, False, milliseconds)
    return index if index < len(handles) else None


def duplicate(handle: int, into: int = SELF, *, inheritable: bool = False) -> int:
    """Give the process `into` a copy of one of our handles, and return the copy's number there."""
    copy = HANDLE()
    DuplicateHandle(SELF, handle, into, ctypes.byref(copy), 0, inheritable, _DUPLICATE_SAME_ACCESS)
    return copy.value or 0


def close_in(process: int, handle: int) -> None:
    """Close a handle that belongs to another process, or to this one."""
    copy = HANDLE()
    DuplicateHandle(process, handle, SELF, ctypes.byref(copy), 0, False, _DUPLICATE_CLOSE_SOURCE)
    CloseHandle(copy)


class HandleOwner:
    """Closes its handle when it is dropped. While it holds a process's handle, that pid cannot be reused."""

    handle = 0

    def __del__(self) -> None:
        if self.handle:
            CloseHandle(self.handle)
