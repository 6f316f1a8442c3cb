"""Files that several users share, and locks on them that die with their holder."""

from __future__ import annotations

import fcntl
import os
import stat

from ..wire import Refusal

SCRATCH_PARENT = "/var/tmp"
"""Where the scratch folder is made. /tmp is often memory, which a worker's cache or a saved slot would use up."""
STATE_DIR = "/var/tmp/pytest-rig"


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    """Lock an open file without waiting, and tell whether that worked."""
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock_and_close(descriptor: int) -> None:
    """Drop the lock and close the file. Closing alone would not do, since the guardian has the same file open."""
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def open_shared(path: str) -> int:
    """Open a file that any user may write, and make it if need be. A link is refused: it could lead to our files."""
    flags = os.O_RDWR | os.O_NOFOLLOW
    try:
        descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL)
        os.fchmod(descriptor, 0o666)
    except FileExistsError:
        descriptor = os.open(path, flags)
    info = os.fstat(descriptor)
    if not stat.S_ISREG(info.st_mode) or info.st_nlink != 1:
        os.close(descriptor)
        raise Refusal("rig-unfit", f"{path} is not a lock file; remove it")
    return descriptor


def open_private(path: str, flags: int) -> int:
    """Open a file that only this user may write. Raises OSError if anybody else could have written it."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o600)
    info = os.fstat(descriptor)
    if info.st_uid != os.geteuid() or info.st_mode & 0o022:
        os.close(descriptor)
        raise PermissionError(f"others can write {path}")
    return descriptor


def sync_folder(path: str) -> None:
    """Write a folder's list of files to disk, so that a new file in it survives a power cut."""
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
