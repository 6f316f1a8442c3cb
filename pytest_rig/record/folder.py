"""The run folder: making it, and reading and writing its record."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import ValidationError

from pytest_rig.core.outcomes import InputError
from pytest_rig.record.contents import FOLDERS, RECORD, remove_empty_parents, written
from pytest_rig.record.model import FORMAT, RunRecord

RUNS = "rig-runs"
LARGEST_RECORD = 256 << 20


@contextlib.contextmanager
def held(folder: Path) -> Iterator[bool]:
    """Keeps other runs, and `prune`, out of the folder. False if one of them is in it."""
    descriptor, is_ours = os.open(folder, os.O_RDONLY), True
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            is_ours = not isinstance(error, BlockingIOError)  # NFS cannot lock a folder
        yield is_ours
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def new_folder(root: Path, chosen: Path | None, rigs: Sequence[str]) -> Iterator[Path]:
    """A run that is already in the chosen folder moves to earlier-N inside it."""
    with contextlib.ExitStack() as stack:
        try:
            (chosen or root / RUNS).mkdir(parents=True, exist_ok=True)
            folder = chosen or _new(root / RUNS, f"{time.strftime('%Y%m%d-%H%M%S')}-{'+'.join(rigs)[:80]}")
            if not stack.enter_context(held(folder)):
                raise InputError(f"another run is writing to {folder}; give each run a --rig-out of its own")
            _make_room(folder, rigs)
        except OSError as error:
            problem = f"the run folder {error.filename} cannot be made: {error.strerror}"
            raise InputError(f"{problem}; see --rig-out") from None
        yield folder


def _make_room(folder: Path, rigs: Sequence[str]) -> None:
    earlier = []
    with contextlib.suppress(InputError):
        earlier = [*written(folder, read_record(folder).rigs), folder / RECORD]
    taken = [folder / RECORD, *(folder / name for name in FOLDERS if not _is_folder(folder / name))]
    in_the_way = [path for path in (*written(folder, rigs), *taken) if os.path.lexists(path) and path not in earlier]
    if in_the_way:
        names = ", ".join(str(path.relative_to(folder)) for path in in_the_way[:3])
        fix = f"give --rig-out a folder of its own, such as {folder / 'rig'}"
        raise InputError(f"{folder} holds files that a run would replace, and that no run wrote ({names}); {fix}")
    if earlier:
        aside = _new(folder, "earlier")
        for path in earlier:
            (aside / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            path.rename(aside / path.relative_to(folder))
            remove_empty_parents(path, folder)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _new(parent: Path, name: str) -> Path:
    for number in itertools.count(1):
        folder = parent / (name if number == 1 else f"{name}-{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("w", encoding="utf-8", errors="replace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_bounded(path: Path) -> bytes:
    """For the files that are read whole."""
    size = path.stat().st_size
    if size > LARGEST_RECORD:
        raise InputError(f"{path}: is larger than {LARGEST_RECORD >> 20} MiB; is it the right file?")
    with path.open("rb") as file:
        return file.read(LARGEST_RECORD)


def folder_of(run: Path) -> Path:
    """RUN may be the folder or its run.json."""
    return run.parent if run.is_file() else run


def read_record(run: str | os.PathLike[str]) -> RunRecord:
    """The record of a run, given its folder or its run.json. Raises InputError if it is none."""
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
        raise InputError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not the record of a run: {error}") from None
