"""Past runs' metrics in SQLite: an index of the run folders, which also keeps the figures of pruned runs.

Memory must not grow with the number of runs. So records are read one at a time, and so are series.

The database is brought up to date from the run.json files whenever it is read. If it is damaged it is rebuilt, and kept
as history.sqlite.old. One of a newer pytest-rig is refused and left alone. A record that cannot be read is named and
left out.
"""

from __future__ import annotations

import contextlib
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pytest_rig.core.outcomes import InputError
from pytest_rig.core.runs_folder import RUNS
from pytest_rig.record.contents import EARLIER, RECORD
from pytest_rig.record.folder import read_record
from pytest_rig.record.series import SeriesKey, values_in
from pytest_rig.stats.trend import Shift, shifts

DATABASE = "history.sqlite"

_LAYOUT = 1
_LOCK_TIMEOUT = 60
# SQLite's names for a database in a temporary file, and for one in memory.
_TEMPORARY = ""
_IN_MEMORY = ":memory:"

_KEY_COLUMNS = ", ".join(SeriesKey._fields)
_KEY_PLACEHOLDERS = ", ".join("?" for _ in SeriesKey._fields)
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS runs (id INTEGER PRIMARY KEY, folder TEXT, stamp TEXT, started REAL, seed TEXT);
CREATE TABLE IF NOT EXISTS series (id INTEGER PRIMARY KEY, {_KEY_COLUMNS}, unit TEXT, UNIQUE ({_KEY_COLUMNS}));
CREATE TABLE IF NOT EXISTS points (
    run INTEGER REFERENCES runs ON DELETE CASCADE, series INTEGER REFERENCES series, value REAL, build TEXT,
    PRIMARY KEY (run, series)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS points_by_series ON points (series);
PRAGMA user_version = {_LAYOUT};
PRAGMA foreign_keys = ON;
"""
_ADD_SERIES = f"""
INSERT INTO series VALUES (NULL, {_KEY_PLACEHOLDERS}, ?) ON CONFLICT DO UPDATE SET unit = excluded.unit RETURNING id
"""
_SELECT_KEYS = f"""
SELECT {_KEY_COLUMNS} FROM series WHERE EXISTS (SELECT 1 FROM points WHERE points.series = series.id) ORDER BY id
"""
_SELECT_SERIES = f"SELECT id, unit FROM series WHERE ({_KEY_COLUMNS}) = ({_KEY_PLACEHOLDERS})"
_SELECT_POINTS = """
SELECT folder, started, value, build FROM points JOIN runs ON runs.id = run
WHERE series = :series AND (:until IS NULL OR started <= :until) ORDER BY started, folder
"""


@dataclass(frozen=True)
class Point:
    """One run's value of a metric."""

    run: str
    """Its folder, within the folder of runs."""
    started: float
    value: float
    build: str


@dataclass
class Series:
    """The values of one metric over the runs in which it can be compared."""

    key: SeriesKey
    unit: str
    points: list[Point]
    """Oldest first."""

    @property
    def values(self) -> list[float]:
        return [point.value for point in self.points]

    @cached_property
    def shifts(self) -> list[Shift]:
        """The steps and drifts in the values."""
        return shifts(self.values)


@dataclass
class History:
    """An open database, and the folder of runs that it indexes. `open_history` gives one."""

    folder: Path
    database: sqlite3.Connection
    notes: list[str] = field(default_factory=list)
    """What could not be read or saved."""
    is_saved: bool = False
    """Whether the database is the file in the folder of runs, and so outlives this command."""

    def series_keys(self) -> list[SeriesKey]:
        """The key of every series that has a point."""
        return [SeriesKey(*row) for row in self.database.execute(_SELECT_KEYS)]

    def load(self, key: SeriesKey, *, until: float | None = None, last: int | None = None) -> Series:
        """The series with this key, of the runs that began no later than `until`, cut to its `last` points."""
        row = self.database.execute(_SELECT_SERIES, key).fetchone()
        if row is None:
            return Series(key, "", [])
        series_id, unit = row
        rows = self.database.execute(_SELECT_POINTS, {"series": series_id, "until": until})
        points = [Point(*row) for row in rows]
        return Series(key, unit, points[-last:] if last else points)

    def series(self) -> Iterator[Series]:
        """Every series, each loaded only when it is reached."""
        for key in self.series_keys():
            yield self.load(key)

    def catch_up(self) -> None:
        """Index the records that are new or have changed. One that cannot be read gets a note."""
        with self.database:
            self.database.execute("BEGIN IMMEDIATE")
            indexed = set(self.database.execute("SELECT folder, stamp FROM runs"))
            stamps = self._stamps_on_disk()
            for name, _ in sorted(stamps.items() - indexed):
                try:
                    self._index_run(name, stamps)
                except InputError as error:
                    self.notes.append(f"left out: {error}")

    def _stamps_on_disk(self) -> dict[str, str]:
        """For each run's folder, by its relative name, a text that changes whenever its record does."""
        stamps = {}
        for pattern in (RECORD, f"{EARLIER}*/{RECORD}", f"*/{RECORD}", f"*/{EARLIER}*/{RECORD}"):
            for path in self.folder.glob(pattern):
                if path.parent.is_symlink() and path.parent != self.folder:  # such as a link to the latest run
                    continue
                with contextlib.suppress(OSError):  # it may have been pruned just now
                    info = path.stat()
                    name = str(path.parent.relative_to(self.folder))
                    stamps[name] = f"{info.st_mtime_ns}/{info.st_size}"
        return stamps

    def _index_run(self, name: str, stamps: dict[str, str]) -> None:
        """Add the values of the run in the folder `name`. `stamps` is what `_stamps_on_disk` returned."""
        record = read_record(self.folder / name / RECORD)
        execute = self.database.execute
        identity = (record.started, str(record.seed))  # a seed may be too large for SQLite's integers

        # The same run may have been indexed while it was still going, or before its folder was moved.
        same_runs = execute("SELECT id, folder, stamp FROM runs WHERE started = ? AND seed = ?", identity).fetchall()
        for old_id, old_name, old_stamp in same_runs:
            if stamps.get(old_name) != old_stamp:
                execute("DELETE FROM runs WHERE id = ?", [old_id])

        run_id = execute("INSERT INTO runs VALUES (NULL, ?, ?, ?, ?)", [name, stamps[name], *identity]).lastrowid
        for key, (value, unit, build) in values_in(record):
            (series_id,) = execute(_ADD_SERIES, [*key, unit]).fetchone()
            execute("INSERT OR REPLACE INTO points VALUES (?, ?, ?, ?)", [run_id, series_id, value, build])


def keeps_history(folder: Path) -> bool:
    """Whether a database belongs in this folder unasked. One that merely holds a --rig-out is not ours to write in."""
    return folder.resolve().name == RUNS or (folder / DATABASE).exists()


@contextlib.contextmanager
def open_history(folder: Path, *, save: bool = True, rebuild: bool = False) -> Iterator[History]:
    """Yield the history of the runs in `folder`, brought up to date.

    With `save` it is the database in that folder, if that can be written. Otherwise it is made for this use alone.
    `rebuild` starts the saved database afresh.
    """
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder; name the one that holds the runs, such as {RUNS}")
    try:
        history = _open_saved(folder, rebuild) if save else _open(folder, _TEMPORARY)
        with contextlib.closing(history.database):
            yield history
    except sqlite3.DatabaseError as error:
        raise InputError(f"the history of {folder} cannot be read: {error}") from None


def _open_saved(folder: Path, rebuild: bool) -> History:
    """Open the folder's database. If it cannot be written, as on a full disk, index the runs in memory instead."""
    path = folder / DATABASE
    try:
        return _open_or_replace(folder, path, rebuild)
    except (OSError, sqlite3.OperationalError) as error:
        history = _open(folder, _IN_MEMORY)
        note = f"{path} cannot be used ({error}), so only the runs that still have a folder are shown"
        history.notes.insert(0, note)
        return history


def _open_or_replace(folder: Path, path: Path, rebuild: bool) -> History:
    """Open the database at `path`. If it is damaged, or `rebuild` asks for it, set it aside and make a new one."""
    try:
        _check_layout(path)
        if rebuild:
            _set_aside(path)
        return _open(folder, path)
    except sqlite3.OperationalError:
        raise  # locked, read-only or out of space, but not damaged
    except sqlite3.DatabaseError as error:
        old_file = _set_aside(path)
        history = _open(folder, path)
        history.notes.insert(0, f"{path} was rebuilt ({error}); the old file is {old_file.name}")
        return history


def _check_layout(path: Path) -> None:
    """Raise InputError if a newer pytest-rig wrote the database. A new, empty one has layout 0."""
    with contextlib.closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT)) as database:
        (layout,) = database.execute("PRAGMA user_version").fetchone()
    if layout not in (0, _LAYOUT):
        raise InputError(f"{path}: has layout {layout}, and this pytest-rig reads {_LAYOUT}; upgrade it")


def _set_aside(path: Path) -> Path:
    """Rename a database that is not empty, and return its new path.

    It may hold runs whose folders are gone, so neither it nor one that was set aside earlier is overwritten.
    """
    if path.stat().st_size == 0:
        return path
    target = path.with_name(f"{DATABASE}.old")
    number = 1
    while target.exists():
        number += 1
        target = path.with_name(f"{DATABASE}.old-{number}")
    return path.rename(target)


def _open(folder: Path, location: Path | str) -> History:
    """Connect to the database at a path or under one of SQLite's special names, and bring it up to date."""
    database = sqlite3.connect(location, timeout=_LOCK_TIMEOUT, isolation_level=None)
    try:
        database.executescript(_SCHEMA)
        history = History(folder, database, is_saved=isinstance(location, Path))
        history.catch_up()
    except BaseException:
        database.close()
        raise
    return history
