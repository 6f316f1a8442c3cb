"""Past runs' metrics in SQLite. The run folders are the truth; this is their index, and outlives pruned ones."""

from __future__ import annotations

import contextlib
import itertools
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pytest_rig.core.outcomes import InputError
from pytest_rig.record.contents import RECORD
from pytest_rig.record.folder import read_record
from pytest_rig.record.series import Key, values_in
from pytest_rig.stats.trend import Shift, shifts

DATABASE = "history.sqlite"

_VERSION = 1
_KEY = ", ".join(Key._fields)
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS runs (id INTEGER PRIMARY KEY, folder TEXT, stamp TEXT, started REAL, seed TEXT);
CREATE TABLE IF NOT EXISTS series (id INTEGER PRIMARY KEY, {_KEY}, unit TEXT, UNIQUE ({_KEY}));
CREATE TABLE IF NOT EXISTS points (
    run INTEGER REFERENCES runs ON DELETE CASCADE, series INTEGER REFERENCES series, value REAL, build TEXT,
    PRIMARY KEY (run, series)
) WITHOUT ROWID;
PRAGMA user_version = {_VERSION};
PRAGMA foreign_keys = ON;
"""


@dataclass(frozen=True)
class Point:
    run: str
    """Its folder, within the folder of runs."""
    started: float
    value: float
    build: str


@dataclass
class Series:
    key: Key
    unit: str
    points: list[Point]
    """Oldest first."""

    @property
    def values(self) -> list[float]:
        return [point.value for point in self.points]

    @cached_property
    def shifts(self) -> list[Shift]:
        return shifts(self.values)


@dataclass
class History:
    folder: Path
    database: sqlite3.Connection
    notes: list[str] = field(default_factory=list)
    """What could not be read or kept."""
    is_on_disk: bool = False

    def series(self, rig: str | None = None, *, until: float | None = None) -> list[Series]:
        rows = self.database.execute(
            f"""SELECT {_KEY}, unit, folder, started, value, build
            FROM points JOIN series ON series.id = series JOIN runs ON runs.id = run
            WHERE (:rig IS NULL OR rig = :rig) AND (:until IS NULL OR started <= :until)
            ORDER BY series, started, folder""",
            {"rig": rig, "until": until},
        )
        width = len(Key._fields) + 1
        return [
            Series(Key(*head[:-1]), head[-1], [Point(*row[width:]) for row in group])
            for head, group in itertools.groupby(rows, key=lambda row: row[:width])
        ]

    def catch_up(self) -> None:
        """Reads the records that are new or have changed."""
        with self.database:
            self.database.execute("BEGIN IMMEDIATE")
            known = set(self.database.execute("SELECT folder, stamp FROM runs"))
            present = dict(self._records())
            for name, stamp in sorted(present.items() - known):
                try:
                    self._take_in(name, stamp, present)
                except InputError as error:
                    self.notes.append(f"left out: {error}")

    def _records(self) -> Iterator[tuple[str, str]]:
        for pattern in (RECORD, f"earlier*/{RECORD}", f"*/{RECORD}", f"*/earlier*/{RECORD}"):
            for path in self.folder.glob(pattern):
                with contextlib.suppress(OSError):
                    info = path.stat()
                    if not path.parent.is_symlink():  # such as a link to the latest run
                        yield str(path.parent.relative_to(self.folder)), f"{info.st_mtime_ns}/{info.st_size}"

    def _take_in(self, name: str, stamp: str, present: dict[str, str]) -> None:
        record, execute = read_record(self.folder / name / RECORD), self.database.execute
        identity = (record.started, str(record.seed))
        for run, *place in execute("SELECT id, folder, stamp FROM runs WHERE started = ? AND seed = ?", identity):
            if present.get(place[0]) != place[1]:  # this same run, before it went on or was moved
                execute("DELETE FROM runs WHERE id = ?", [run])
        run = execute("INSERT INTO runs VALUES (NULL, ?, ?, ?, ?)", [name, stamp, *identity]).lastrowid
        for key, (value, unit, build) in values_in(record):
            (series,) = execute(
                f"INSERT INTO series VALUES (NULL, {'?, ' * len(key)}?) "
                "ON CONFLICT DO UPDATE SET unit = excluded.unit RETURNING id",
                [*key, unit],
            ).fetchone()
            execute("INSERT OR REPLACE INTO points VALUES (?, ?, ?, ?)", [run, series, value, build])


@contextlib.contextmanager
def open_history(folder: Path, *, keep: bool = True, rebuild: bool = False) -> Iterator[History]:
    """Up to date with the runs in `folder`. Without `keep`, or where it cannot be written, it lives in memory."""
    if not folder.is_dir():
        raise InputError(f"{folder} is no folder; name the one that holds the runs, such as rig-runs")
    history = _on_disk(folder, rebuild) if keep else _open(folder, ":memory:")
    with contextlib.closing(history.database):
        yield history


def _on_disk(folder: Path, rebuild: bool) -> History:
    path, notes = folder / DATABASE, []
    try:
        try:
            with contextlib.closing(sqlite3.connect(path, timeout=60)) as database:
                layout = database.execute("PRAGMA user_version").fetchone()[0]
            if layout not in (0, _VERSION):
                raise InputError(f"{path}: has layout {layout}, and this pytest-rig reads {_VERSION}; upgrade it")
            if not rebuild:
                return _open(folder, path)
            _set_aside(path)
        except sqlite3.OperationalError:
            raise
        except sqlite3.DatabaseError as error:
            notes.append(f"{path} was rebuilt ({error}); the old file is {_set_aside(path).name}")
        history = _open(folder, path)
    except (OSError, sqlite3.OperationalError) as error:
        notes.append(f"{path} cannot be used ({error}), so only the runs that still have a folder are shown")
        history = _open(folder, ":memory:")
    history.notes[:0] = notes
    return history


def _set_aside(path: Path) -> Path:
    """It may hold runs whose folders are gone, and so may each that was set aside before."""
    names = (path.with_name(f"{DATABASE}.old{f'-{number}' * (number > 1)}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists())) if path.stat().st_size else path


def _open(folder: Path, path: Path | str) -> History:
    database = sqlite3.connect(path, timeout=60, isolation_level=None)
    try:
        database.executescript(_SCHEMA)
        history = History(folder, database, is_on_disk=isinstance(path, Path))
        history.catch_up()
    except BaseException:
        database.close()
        raise
    return history
