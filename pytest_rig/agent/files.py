"""Sizes, digests and removal of files on this host."""

from __future__ import annotations

import contextlib
import functools
import glob
import hashlib
import os
import threading

from .wire import FileFacts

_CHUNK = 1 << 20
_SAMPLED_PIECES = 17
_hashing = threading.Lock()


def inspect(path: str) -> FileFacts | None:
    """Return a file's size, time, first bytes and whether it can be run. None if there is no such file."""
    if not os.path.isfile(path):
        return None
    info = os.stat(path)
    magic = None
    with contextlib.suppress(PermissionError), open(path, "rb") as file:
        magic = file.read(4).decode("latin-1")
    return {"size": info.st_size, "mtime": info.st_mtime_ns, "executable": os.access(path, os.X_OK), "magic": magic}


def remove_all(prefix: str) -> None:
    """Remove every file whose path begins with `prefix`: a fork may write more files than the one it was asked for."""
    for path in glob.glob(f"{glob.escape(prefix)}*"):
        with contextlib.suppress(OSError):
            os.unlink(path)


def _version(path: str) -> tuple[int, ...]:
    """Return numbers that change whenever the file does. They are part of the key under which a digest is cached."""
    info = os.stat(path)
    return info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns


def sampled_digest(path: str) -> str | None:
    """Return the SHA-256 of a file's size and of pieces spread evenly over it, or None if it cannot be read.

    It is meant for models, which are too large to read whole for every run.
    """
    try:
        return _sampled_digest(path, _version(path))
    except OSError:
        return None


@functools.lru_cache(maxsize=512)
def _sampled_digest(path: str, version: tuple[int, ...]) -> str:
    size = os.path.getsize(path)
    hasher = hashlib.sha256(str(size).encode())
    with open(path, "rb") as file:
        last_offset = max(0, size - _CHUNK)
        for piece in range(_SAMPLED_PIECES):
            file.seek(last_offset * piece // (_SAMPLED_PIECES - 1))
            hasher.update(file.read(_CHUNK))
    return hasher.hexdigest()


def digest(path: str) -> str | None:
    """Return the SHA-256 of a whole file, or None if it cannot be read.

    CUDA's library is large, has three names, and is asked for by several processes at once. The lock and the
    resolved path make sure that it is still read only once.
    """
    try:
        with _hashing:
            # /proc/PID/root leads into a container. Resolving that link would give the host's file instead.
            resolved = path if path.startswith("/proc/") else os.path.realpath(path)
            return _digest(resolved, _version(path))
    except OSError:
        return None


@functools.lru_cache(maxsize=512)
def _digest(path: str, version: tuple[int, ...]) -> str:
    hasher = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK):
            hasher.update(chunk)
    return hasher.hexdigest()
