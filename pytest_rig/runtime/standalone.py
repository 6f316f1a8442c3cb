"""A rig outside pytest, for a script or a notebook."""

from __future__ import annotations

import contextlib
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from pytest_rig.config.load import load_config, nearest_config
from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import InputError, RigFault
from pytest_rig.core.runs_folder import make_output_folder, make_runs_folder
from pytest_rig.plan.launch import Request, with_variables
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.session import RigSession


@contextlib.contextmanager
def open_rig(
    name: str, config: str | os.PathLike[str] | None = None, *, wait: float = 0, seed: int | None = None
) -> Iterator[Rig]:
    """The rig as a test gets it: checked, locked, cleared of production and under its floor; then given back.

    `config` is a rigs.toml, by default the nearest. `wait` is how many seconds to queue for a busy rig. On leaving it
    raises RigFault if a launch died unnoticed, or production is not as it was.
    """
    path = Path(config).expanduser() if config else nearest_config()
    rig = with_variables(load_config(path).rig(name))
    with hold(rig, Request(), wait=wait, seed=seed) as held:
        yield held


@contextlib.contextmanager
def hold(
    rig: RigConfig,
    expected: Request,
    folder: Path | None = None,
    *,
    wait: float = 0,
    seed: int | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> Iterator[Rig]:
    """Take a rig and give it back at the end. `expected` is the launch that is checked before anything is stopped.

    The logs go to `folder`, or to a new one in rig-runs/up/. `say` gets lines of progress.
    """
    folder = _make_log_folder(rig, folder)
    if seed is None:
        seed = secrets.randbits(32)
    session = RigSession(rig, folder, [expected], wait=wait, say=say)
    test = TestContext(rig.name, seed, folder, session.hosts.origin, say)
    try:
        session.take()
        yield Rig(session, test)
        session.look_after_live(test)
    finally:
        session.release()
        if session.lease.problems:
            raise RigFault(*session.lease.problems)
    if test.faults:
        raise RigFault(*test.faults)


def _make_log_folder(rig: RigConfig, chosen: Path | None) -> Path:
    """Make the folder that the user chose, or else a new one that is named after the time and the rig."""
    try:
        if chosen:
            make_output_folder(chosen)
            return chosen
        parent = make_runs_folder(rig.file.parent) / "up"
        parent.mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=f"{time.strftime('%Y%m%d-%H%M%S')}-{rig.name}-", dir=parent))
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be made: {error.strerror}; name another folder") from None
