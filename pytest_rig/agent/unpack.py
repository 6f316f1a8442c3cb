"""Unpacks a tar or zip archive that may come from anywhere. Nothing is written outside the target folder."""

from __future__ import annotations

import os
import posixpath
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from .wire import Refusal

MOST_MEMBERS = 20_000
LARGEST_RATIO = 50
"""Programs pack to a third or so of their size. What unpacks to this many times its own size is no build."""
ALWAYS_ALLOWED = 64 << 20
"""Bytes to which even the smallest archive may unpack."""
_LONGEST_LINK = 4096


class _Member(NamedTuple):
    """A file or a link. Folders are made as their files need them."""

    name: str
    size: int = 0
    is_executable: bool = False
    content: IO[bytes] | None = None
    link: str = ""
    """For a link: where it leads, from the folder that holds it."""


class _BadArchive(Exception):
    pass


def unpack(archive: str, target: Path, shown_name: str) -> None:
    """Unpack into the new folder `target`, readable by all. Raises Refusal if the archive is damaged or unsafe."""
    room = max(ALWAYS_ALLOWED, LARGEST_RATIO * os.path.getsize(archive))
    target.mkdir()
    links = {}
    try:
        for member in _members(archive):
            path = target.joinpath(*_parts_of(member.name))
            if member.content is None:
                links[path] = member.link
                continue
            room -= member.size
            if room < 0:
                raise _BadArchive(f"it unpacks to more than {LARGEST_RATIO} times its size")
            _write_file(path, member.content, member.is_executable)
        # Links come last, so that no file can be written through one.
        _make_links(links, target)
    except (FileExistsError, NotADirectoryError, IsADirectoryError):
        raise Refusal("wrong-build", f"{shown_name} cannot be unpacked: it has two files of one name") from None
    except (_BadArchive, tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise Refusal("wrong-build", f"{shown_name} cannot be unpacked: {reason}") from None


def _members(archive: str) -> Iterator[_Member]:
    with open(archive, "rb") as file:
        magic = file.read(2)
    if magic == b"PK":
        return _zip_members(archive)
    if magic == b"\x1f\x8b":
        return _tar_members(archive)
    raise _BadArchive("it is neither a .tar.gz nor a .zip")


def _tar_members(archive: str) -> Iterator[_Member]:
    with tarfile.open(archive, "r:gz") as tar:
        for count, entry in enumerate(tar, 1):
            _refuse_too_many(count)
            if entry.isreg():
                yield _Member(entry.name, entry.size, bool(entry.mode & stat.S_IXUSR), tar.extractfile(entry))
            elif entry.issym():
                yield _Member(entry.name, link=entry.linkname)
            elif entry.islnk():  # a hard link names its file from the top of the archive
                own_folder = posixpath.join("/", *_parts_of(entry.name)[:-1])
                file = posixpath.join("/", *_parts_of(entry.linkname))
                yield _Member(entry.name, link=posixpath.relpath(file, own_folder))
            elif not entry.isdir():
                raise _BadArchive(f"{entry.name!r} is no file, folder or link")
        _check_gzip_trailer(tar)


def _check_gzip_trailer(tar: tarfile.TarFile) -> None:
    """Read to the end, where gzip keeps its checksum. tarfile stops before that, and would miss a damaged byte."""
    assert tar.fileobj is not None
    try:
        if len(tar.fileobj.read(ALWAYS_ALLOWED)) == ALWAYS_ALLOWED:
            raise _BadArchive("it has data after its last file")
    except OSError as error:
        raise _BadArchive(str(error)) from None


def _zip_members(archive: str) -> Iterator[_Member]:
    with zipfile.ZipFile(archive) as zipped:
        _refuse_too_many(len(zipped.infolist()))
        for entry in zipped.infolist():
            name = entry.filename.replace("\\", "/")
            if name.endswith("/"):
                continue
            mode = entry.external_attr >> 16
            with zipped.open(entry) as content:
                if stat.S_ISLNK(mode):
                    yield _Member(name, link=content.read(_LONGEST_LINK).decode(errors="replace"))
                else:  # many zips have lost their files' modes, so any file may be a program
                    yield _Member(name, entry.file_size, True, content)


def _refuse_too_many(count: int) -> None:
    if count > MOST_MEMBERS:
        raise _BadArchive(f"it has more than {MOST_MEMBERS:,} files")


def _parts_of(name: str) -> list[str]:
    """The steps of a member's path. Raises _BadArchive for one that could lead elsewhere on Linux or on Windows."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if not parts or name.startswith("/") or ".." in parts or set(name) & set("\\:\0"):
        raise _BadArchive(f"the name {name!r} leads out of its folder")
    return parts


def _write_file(path: Path, content: IO[bytes], is_executable: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        shutil.copyfileobj(content, file)
        file.flush()
        os.fsync(file.fileno())
    path.chmod(0o755 if is_executable else 0o644)


def _make_links(links: dict[Path, str], top: Path) -> None:
    """Make the links, of which each must lead to a file in `top`."""
    for path in links:  # while no link exists, so that none of these folders is reached through one
        path.parent.mkdir(parents=True, exist_ok=True)
    for path, destination in links.items():
        if not destination or destination.startswith("/") or set(destination) & set("\\:\0"):
            raise _BadArchive(f"the link {path.name!r} leads out of its folder")
        path.symlink_to(destination)
    check_links(top)


def check_links(top: Path) -> None:
    """Raise Refusal if a link in the folder leads out of it."""
    real_top = Path(os.path.realpath(top))
    for path in top.rglob("*"):
        if path.is_symlink() and real_top not in Path(os.path.realpath(path)).parents:
            raise Refusal("wrong-build", f"the archive's link {path.name!r} leads out of its folder")
