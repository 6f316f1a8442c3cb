"""Files that several users share, and locks on them that die with their last holder.

A lock on a file's bytes ends with the process that took it, so the guardian could not keep it. Here a lock is a named
event: whoever made it holds the lock, and it exists for as long as any process has it open.
"""

from __future__ import annotations

import contextlib
import ctypes
import msvcrt
import os
import stat
import struct
from ctypes.wintypes import DWORD, HANDLE, LPVOID, LPWSTR

from ..wire import Refusal
from . import api

SCRATCH_PARENT = None
"""The scratch folder is made in the user's temporary folder, which is on a disk."""
STATE_DIR = os.path.join(os.environ.get("PROGRAMDATA", r"C:\ProgramData"), "pytest-rig")
_READ_AND_WRITE = 0xC0000000
_SHARE_ALL = 7
_NOT_THROUGH_A_LINK = 0x200000
_CREATE_NEW = 1
_OPEN_EXISTING = 3
_OPEN_ALWAYS = 4
_TOKEN_QUERY = 0x8
_TOKEN_USER = 1
_SE_FILE_OBJECT = 1
_OWNER_SECURITY_INFORMATION = 1
_SECURITY_ATTRIBUTES = "IPi0P"
_held: dict[int, list[tuple[int, int]]] = {}
"""By descriptor: each process that has its lock open, and the handle there."""


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    """Lock an open file without waiting, and tell whether that worked.

    `shared` makes no difference here: such a lock is only ever held for an instant.
    """
    info = os.fstat(descriptor)
    # From Python 3.12 on both numbers have more bits, and every Python must arrive at the same name.
    volume = info.st_dev % (1 << 32)
    file = info.st_ino % (1 << 64)
    try:
        event = api.CreateEvent(None, False, False, f"Global\\pytest-rig-{volume:x}-{file:x}")
    except PermissionError:  # it is another user's
        return False
    if ctypes.get_last_error() == api.ALREADY_EXISTS:
        api.CloseHandle(event)
        return False
    _held[descriptor] = [(api.SELF, event)]
    return True


def lend_lock(descriptor: int, process: int) -> None:
    """Have another process hold one of our locks too, so that it stays if we die."""
    _, our_event = _held[descriptor][0]
    _held[descriptor].append((process, api.duplicate(our_event, process)))


def unlock_and_close(descriptor: int) -> None:
    """Drop the lock, also in every process that it was lent to, and close the file."""
    for process, event in _held.pop(descriptor, ()):
        with contextlib.suppress(OSError):
            api.close_in(process, event)
    os.close(descriptor)


def _sid_text(sid: int | None) -> str:
    """Return a security identifier as text: "S-1-5-..."."""
    text = LPWSTR()
    api.ConvertSidToStringSid(sid, ctypes.byref(text))
    try:
        return text.value or ""
    finally:
        api.LocalFree(ctypes.cast(text, HANDLE))


def _our_sid() -> str:
    """Return the security identifier of the user that we run as."""
    token = HANDLE()
    api.OpenProcessToken(api.SELF, _TOKEN_QUERY, ctypes.byref(token))
    try:
        user = ctypes.create_string_buffer(256)
        api.GetTokenInformation(token, _TOKEN_USER, user, len(user), ctypes.byref(DWORD()))
        return _sid_text(struct.unpack_from("P", user)[0])
    finally:
        api.CloseHandle(token)


def _owner(descriptor: int) -> str:
    """Return the security identifier of an open file's owner."""
    owner = LPVOID()
    security = LPVOID()
    handle = msvcrt.get_osfhandle(descriptor)
    error = api.GetSecurityInfo(
        handle,
        _SE_FILE_OBJECT,
        _OWNER_SECURITY_INFORMATION,
        ctypes.byref(owner),
        None,
        None,
        None,
        ctypes.byref(security),
    )
    if error:
        raise ctypes.WinError(error)
    try:
        return _sid_text(owner.value)
    finally:
        api.LocalFree(security)


def _open(path: str, flags: int, rights: str) -> int:
    """Open a file as `os.open` does, but so that it can be renamed and removed while it is open.

    A new file gets the access `rights`, which are written in Windows' language for that, SDDL.
    """
    if flags & os.O_EXCL:
        how = _CREATE_NEW
    elif flags & os.O_CREAT:
        how = _OPEN_ALWAYS
    else:
        how = _OPEN_EXISTING
    security = LPVOID()
    api.ConvertStringSecurityDescriptor(rights, 1, ctypes.byref(security), None)
    try:
        attributes = api.packed(_SECURITY_ATTRIBUTES, struct.calcsize(_SECURITY_ATTRIBUTES), security.value or 0)
        handle = api.CreateFile(path, _READ_AND_WRITE, _SHARE_ALL, attributes, how, _NOT_THROUGH_A_LINK, None)
    finally:
        api.LocalFree(security)
    return msvcrt.open_osfhandle(handle, (flags & os.O_APPEND) | os.O_NOINHERIT)


def _is_plain(descriptor: int) -> bool:
    """Tell whether an open file is no link, neither a hard nor a symbolic one."""
    info = os.fstat(descriptor)
    return info.st_nlink == 1 and not info.st_file_attributes & stat.FILE_ATTRIBUTE_REPARSE_POINT


def open_shared(path: str) -> int:
    """Open a file that any user may write, and make it if need be. A link is refused: it could lead to our files."""
    descriptor = _open(path, os.O_CREAT, "D:P(A;;FA;;;AU)(A;;FA;;;SY)")  # every user, and the system
    if not _is_plain(descriptor):
        os.close(descriptor)
        raise Refusal("rig-unfit", f"{path} is not a lock file; remove it")
    return descriptor


def open_private(path: str, flags: int) -> int:
    """Open a file, or raise OSError if it is not ours. Only we, the system and administrators may use a new one."""
    us = _our_sid()
    descriptor = _open(path, flags, f"O:{us}D:P(A;;FA;;;{us})(A;;FA;;;SY)(A;;FA;;;BA)")
    try:
        if not _is_plain(descriptor) or _owner(descriptor) != us:
            raise PermissionError(f"others can write {path}")
        if flags & os.O_TRUNC:
            os.ftruncate(descriptor, 0)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def remove_while_open(path: str) -> None:
    """Remove an open file. It is renamed first, since it may keep its name until its last handle is closed."""
    os.rename(path, f"{path}.gone")
    os.unlink(f"{path}.gone")


def sync_folder(path: str) -> None:
    """Do nothing: NTFS writes a file's entry when the file is flushed."""


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    """As `os.pread`, which Windows lacks."""
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.read(descriptor, size)


def write_at(descriptor: int, data: bytes, offset: int) -> int:
    """As `os.pwrite`, which Windows lacks."""
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.write(descriptor, data)
