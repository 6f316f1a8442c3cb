"""Fetched builds on this host: what a build is made of, and putting a new one in place, whole or not at all."""

from __future__ import annotations

import base64
import contextlib
import errno
import glob
import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from . import files, system
from .unpack import check_links, unpack
from .wire import Json, Refusal

ORIGIN = "pytest-rig-origin.json"
"""The file that marks a build's folder as ours. It says where the build came from, and lists its `files`."""
_PROGRAMS = ("llama-server", "llama", "ggml-rpc-server", "rpc-server")
_OWN_LIBRARY = re.compile(r"(lib)?(ggml|llama)[\w-]*\.(so|dll)$")
_CHUNK = 4 << 20
_LONGEST_TEXT = 256
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/dri/renderD*")


class BuildRequests:
    """The part of `Service` that deals with fetched builds. A store is a folder that holds one folder a build."""

    def describe_build(self, path: str, texts: list[str]) -> Json | None:
        """Describe the build that has this folder or program. None if there is no such build.

        Returns its real `folder`, the `names` in that and in ../lib, its `origin` if it is ours, the path of its
        `cmake_cache` if it has one, whether its programs are all scripts (`is_script`), and those of the `texts` that
        its programs and libraries hold.
        """
        folder = _folder_of_programs(Path(os.path.realpath(path)))
        if folder is None:
            return None
        beside = [*folder.iterdir(), *folder.parent.glob("lib/libggml*"), *folder.parent.glob("lib64/libggml*")]
        programs = _programs_in(folder)
        code = {os.path.realpath(file) for file in beside if file in programs or _OWN_LIBRARY.match(file.name)}
        magic = system.CONVENTIONS["program_magic"].encode("latin-1")
        return {
            "folder": system.forward_slashes(str(folder)),
            "names": sorted(file.name for file in beside),
            "origin": _origin_of(folder),
            "cmake_cache": _cmake_cache_of(folder),
            "is_script": not any(_begins_with(program, magic) for program in programs),
            "texts": sorted({text for file in code for text in _texts_in(file, texts)}),
            "host_has_gpu": os.name == "nt" or any(glob.glob(pattern) for pattern in _GPU_DEVICES),
        }

    def can_store_beside(self, link: str, store: str) -> bool:
        """Whether builds can be kept in `store`, beside a link that leads to a folder or does not exist yet."""
        folder = store if os.path.isdir(store) else os.path.dirname(store)
        return os.path.isabs(link) and not os.path.isfile(link) and os.access(folder, os.W_OK | os.X_OK)

    def has_build(self, folder: str) -> bool:
        """Whether a build is in place there. It is refused if its files have changed since."""
        if not os.path.lexists(folder):
            return False
        origin = _origin_of(Path(folder))
        if origin is None:
            raise Refusal("rig-unfit", f"{folder} is in the way, and pytest-rig did not make it; move it away")
        for name, digest in origin["files"].items():
            if files.digest(os.path.join(folder, name)) != digest:
                raise Refusal(
                    "wrong-build", f"{name} in {folder} has changed since it was fetched; move the folder away"
                )
        return True

    def append_bytes(self, path: str, data: str) -> None:
        """Add a piece, in base 64, to a file in the scratch folder."""
        with _naming_a_full_disk(os.path.dirname(path)), open(path, "ab") as file:
            file.write(base64.b64decode(data))

    def install_build(self, folder: str, archives: dict[str, str], origin: Json) -> None:
        """Unpack archives, given as paths by name, side by side into `folder`, unless a build is there already."""
        target = Path(folder)
        with _naming_a_full_disk(str(target.parent)), _work_folder_in(target.parent) as work:
            if self.has_build(folder):
                return
            build = work / "build"
            build.mkdir()
            for number, (name, path) in enumerate(archives.items()):
                unpack(path, work / str(number), name)
                for entry in _without_wrapping(work / str(number)).iterdir():
                    if not os.path.lexists(build / entry.name):
                        entry.rename(build / entry.name)
            check_links(build)
            if not _programs_in(build):
                raise Refusal("wrong-build", f"{next(iter(archives))} has no llama-server in its top folder")
            _finish(build, origin)
            build.rename(target)
            system.sync_folder(str(target.parent))

    def builds_in(self, store: str) -> list[str]:
        """Return the folders of the builds in a store, oldest first."""
        marks = sorted(Path(store).glob(f"*/{ORIGIN}"), key=os.path.getmtime)
        return [system.forward_slashes(str(mark.parent)) for mark in marks if not mark.parent.is_symlink()]

    def remove_build(self, folder: str) -> None:
        """Remove a build from its store. It is refused for a folder that `install_build` did not make."""
        target = Path(folder)
        if target.is_symlink() or _origin_of(target) is None:
            raise Refusal("rig-unfit", f"{folder} is not a build that pytest-rig fetched")
        with _store_locked(target.parent) as work:
            target.rename(work)  # first, so that a kill leaves no half of a build under its name


def make_public_folder(path: Path) -> None:
    """Make a folder and its missing parents, open to all whatever the umask: production may run as another user."""
    for folder in (*reversed(path.parents), path):
        if not folder.exists():
            folder.mkdir(exist_ok=True)
            folder.chmod(0o755)


@contextlib.contextmanager
def _naming_a_full_disk(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise Refusal("rig-unfit", f"the disk of {folder} is full; make room for the new build") from None


@contextlib.contextmanager
def _store_locked(store: Path) -> Iterator[Path]:
    """Hold a store's lock, and yield a free path in it, which is removed afterwards or by the next holder."""
    make_public_folder(store)
    descriptor = system.open_shared(str(store / ".lock"))
    work = store / ".partial"
    try:
        while not system.try_lock(descriptor):
            time.sleep(0.1)
        shutil.rmtree(work, ignore_errors=True)
        try:
            yield work
        finally:
            shutil.rmtree(work, ignore_errors=True)
    finally:
        system.unlock_and_close(descriptor)


@contextlib.contextmanager
def _work_folder_in(store: Path) -> Iterator[Path]:
    with _store_locked(store) as work:
        work.mkdir()
        yield work


def _without_wrapping(folder: Path) -> Path:
    """The first folder from this one down that holds more than one other folder: llama-b7800, or build/bin."""
    entries = list(folder.iterdir())
    if len(entries) == 1 and entries[0].is_dir() and not entries[0].is_symlink():
        return _without_wrapping(entries[0])
    return folder


def _finish(build: Path, origin: Json) -> None:
    """Make a build's folders readable by all, and write its origin."""
    digests = {}
    for path in (build, *build.rglob("*")):
        if path.is_file():
            digests[path.relative_to(build).as_posix()] = files.digest(str(path))
        elif not path.is_symlink():
            path.chmod(0o755)
    digests.pop(ORIGIN, None)
    (build / ORIGIN).unlink(missing_ok=True)  # the archive may be a copy of a build of ours
    with (build / ORIGIN).open("w", encoding="utf-8") as file:
        json.dump({**origin, "files": digests}, file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    (build / ORIGIN).chmod(0o644)
    system.sync_folder(str(build))


def _origin_of(folder: Path) -> Json | None:
    with contextlib.suppress(OSError, ValueError):
        origin = json.loads((folder / ORIGIN).read_bytes())
        if isinstance(origin, dict) and isinstance(origin.get("files"), dict):
            return origin
    return None


def _cmake_cache_of(folder: Path) -> str | None:
    """The CMakeCache.txt of the build that made a folder of binaries: above it, or beside it as `setup` leaves it."""
    if folder.name.startswith("bin"):
        for path in (folder.parent / "CMakeCache.txt", folder.parent / "build" / "CMakeCache.txt"):
            if os.access(path, os.R_OK):
                return system.forward_slashes(str(path))
    return None


def _programs_in(folder: Path) -> list[Path]:
    """The server and the RPC worker, of which a worker's host may have only the second."""
    suffix = system.CONVENTIONS["program_suffix"]
    paths = [folder / f"{name}{suffix}" for name in _PROGRAMS]
    return [path for path in paths if os.path.isfile(path)]


def _folder_of_programs(path: Path) -> Path | None:
    """The folder that really holds a build's programs, given one of them, their folder, or the tree above that."""
    if os.path.isfile(path):
        path = path.parent
    for folder in (path, path / "bin", path / "build" / "bin"):
        programs = _programs_in(folder)
        if programs:
            return Path(os.path.realpath(programs[0])).parent
    return None


def _begins_with(path: Path, magic: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


def _texts_in(path: str, texts: list[str]) -> set[str]:
    """Those of the texts that a file holds. It is read in pieces, since CUDA's library has hundreds of megabytes."""
    found: set[str] = set()
    window = b""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        for chunk in iter(lambda: file.read(_CHUNK), b""):
            window = window[-_LONGEST_TEXT:] + chunk
            found.update(text for text in texts if text.encode() in window)
    return found
