"""The run folder: making it, locking it, and reading and writing its files.

run.json is replaced atomically before and after every test, and says `interrupted` until the run has ended. A record of
over 1 MiB may lag by a second for each MiB. A file of over 256 MiB is refused as no record.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from pydantic import ValidationError

from pytest_rig.core.outcomes import InputError
from pytest_rig.core.runs_folder import make_output_folder, make_runs_folder
from pytest_rig.record.contents import EARLIER, FOLDERS, RECORD, files_of_run, remove_empty_parents
from pytest_rig.record.model import FORMAT, RunRecord

LARGEST_RECORD = 256 << 20
"""Bytes."""


@contextlib.contextmanager
def try_lock(folder: Path) -> Iterator[bool]:
    """Lock a run's folder against other runs and `prune`. Yields False if one of them has the lock already."""
    descriptor = os.open(folder, os.O_RDONLY)
    is_ours = True
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            is_ours = False
        except OSError:
            pass  # NFS cannot lock a folder, which is no reason to refuse a run
        yield is_ours
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def new_folder(root: Path, chosen: Path | None, rigs: Sequence[str]) -> Iterator[Path]:
    """Yield the locked folder of a new run: `chosen`, or else a new one among the runs of the project `root`.

    A run that is already in the chosen folder moves to earlier/ or earlier-N/ inside it.
    """
    with contextlib.ExitStack() as stack:
        try:
            if chosen:
                folder = make_output_folder(chosen)
            else:
                name = f"{time.strftime('%Y%m%d-%H%M%S')}-{'+'.join(rigs)[:80]}"
                folder = _make_numbered_folder(make_runs_folder(root), name)
            if not stack.enter_context(try_lock(folder)):
                raise InputError(f"another run is writing to {folder}; give each run a --rig-out of its own")
            earlier_files = _files_of_earlier_run(folder)
            _refuse_to_overwrite(folder, rigs, earlier_files)
            _move_aside(folder, earlier_files)
        except OSError as error:
            problem = f"the run folder {error.filename} cannot be made: {error.strerror}"
            raise InputError(f"{problem}; see --rig-out") from None
        yield folder


def _files_of_earlier_run(folder: Path) -> list[Path]:
    """The files of the run that is in the folder, with its record last. Empty if the folder holds no run."""
    try:
        record = read_record(folder)
    except InputError:
        return []
    return [*files_of_run(folder, record.rigs), folder / RECORD]


def _refuse_to_overwrite(folder: Path, rigs: Sequence[str], earlier_files: list[Path]) -> None:
    """Raise InputError if a run on these rigs would replace a file that is not among those of the earlier run."""
    needed = [*files_of_run(folder, rigs), folder / RECORD]
    for name in FOLDERS:
        path = folder / name
        if path.is_symlink() or not path.is_dir():
            needed.append(path)
    will_move = set(earlier_files)
    in_the_way = [path for path in needed if os.path.lexists(path) and path not in will_move]
    if in_the_way:
        names = ", ".join(str(path.relative_to(folder)) for path in in_the_way[:3])
        fix = f"give --rig-out a folder of its own, such as {folder / 'rig'}"
        raise InputError(f"{folder} holds files that a run would replace, and that no run wrote ({names}); {fix}")


def _move_aside(folder: Path, files: list[Path]) -> None:
    """Move these files of the folder into a new subfolder, with the same layout."""
    if not files:
        return
    subfolder = _make_numbered_folder(folder, EARLIER)
    for path in files:
        target = subfolder / path.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
        remove_empty_parents(path, folder)


def _make_numbered_folder(parent: Path, name: str) -> Path:
    """Make and return the first of NAME, NAME-2, NAME-3 and so on that does not exist yet."""
    folder = parent / name
    number = 1
    while True:
        try:
            folder.mkdir()
        except FileExistsError:
            number += 1
            folder = parent / f"{name}-{number}"
        else:
            return folder


@contextlib.contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a file whose content replaces `path` once the block has ended well.

    After any error, such as a full disk, `path` is as it was and no draft is left. An OSError names `path`.
    """
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_atomically(path: Path, text: str) -> None:
    """Replace `path` with this text in UTF-8, whole or not at all."""
    with open_atomically(path) as file:
        file.write(text.encode(errors="replace"))


def read_bounded(path: Path) -> bytes:
    """All the bytes of a file. Raises InputError if it is larger than any record can be."""
    if path.stat().st_size > LARGEST_RECORD:
        raise InputError(f"{path}: is larger than {LARGEST_RECORD >> 20} MiB; is it the right file?")
    with path.open("rb") as file:
        return file.read(LARGEST_RECORD)  # a device reports no size, and may never end


def folder_of(run: Path) -> Path:
    """The folder of a run, given that folder or its run.json."""
    return run.parent if run.is_file() else run


def read_record(run: str | os.PathLike[str]) -> RunRecord:
    """The record of a run, given its folder or its run.json. Raises InputError if that is not a record."""
    path = Path(run) if Path(run).is_file() else Path(run, RECORD)
    try:
        data = json.loads(read_bounded(path))
        if not isinstance(data, dict) or not {"format", "verdict", "tests"} <= data.keys():
            raise ValueError("it lacks `format`, `verdict` or `tests`")
        if data["format"] != FORMAT:
            raise InputError(f"{path}: has format {data['format']!r}, and this pytest-rig reads {FORMAT}; upgrade it")
        return RunRecord.model_validate(data)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}; give the folder of a run") from None
    except ValidationError as error:
        first = error.errors()[0]
        location = ".".join(map(str, first["loc"]))
        raise InputError(f"{path}: {location}: {first['msg']}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not the record of a run: {error}") from None
