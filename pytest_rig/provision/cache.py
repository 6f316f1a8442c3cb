"""The user's cache folder, and how things enter it: whole or not at all, and made by one process at a time."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from pytest_rig.core.outcomes import InputError
from pytest_rig.provision.progress import say

INSTALL_EXTRA = "install the `local` extra: pip install 'pytest-rig[local]'"


def cache_dir() -> Path:
    """The cache's absolute path: $PYTEST_RIG_CACHE, or else pytest-rig in the user's XDG cache. It may not exist."""
    chosen = os.environ.get("PYTEST_RIG_CACHE")
    if chosen:
        return Path(chosen).expanduser().absolute()
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(user_cache).absolute() / "pytest-rig"


def require_modules(purpose: str, *modules: str) -> None:
    """Raise InputError, which names `purpose`, if one of these optional modules is not installed."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise InputError(f"{purpose} needs {', '.join(missing)}; {INSTALL_EXTRA}")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for the right to write `path`, and hold it. The kernel drops the lock if its holder dies.

    An OSError within the block becomes an InputError that names `path`.
    """
    from filelock import FileLock, Timeout

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_name(f".{path.name}.lock"))
        try:
            lock.acquire(timeout=0)
        except Timeout:
            say(f"Waiting for another run that is making {path}")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()
    except BrokenPipeError:
        raise  # it is about our own output, and not about `path`
    except OSError as error:
        raise InputError(f"cannot make {path}: {error}") from error


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which becomes `path` if the block ends well. The caller holds `locked(path)`."""
    partial = path.with_name(f".{path.name}.partial")
    remove(partial)
    try:
        yield partial
        if path.is_dir():
            remove(path)
        partial.replace(path)
    finally:
        remove(partial)


def once(path: Path, make: Callable[[Path], object]) -> Path:
    """Return `path`, first having `make` write it (a file or a folder) if it is not there."""
    if os.path.exists(path):  # unlike Path.exists it never raises, and `locked` gives the clearer error
        return path
    with locked(path):
        if not path.exists():  # another run may have made it while we waited
            with staged(path) as partial:
                make(partial)
    return path


def remove(path: Path) -> None:
    """Remove a file, a link or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
