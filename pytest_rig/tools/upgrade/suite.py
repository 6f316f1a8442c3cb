"""Runs the release of an upgrade: the project's own rigtests/ or else the packaged one, in an ordinary pytest."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import pytest_rig
from pytest_rig.config.gates import STANDARD_GATES
from pytest_rig.config.rig import RigConfig
from pytest_rig.core import lifeline
from pytest_rig.core.outcomes import InputError, Verdict
from pytest_rig.core.runs_folder import RUNS
from pytest_rig.record.contents import RECORD
from pytest_rig.record.folder import read_record
from pytest_rig.record.model import RunRecord
from pytest_rig.tools.upgrade.trust import PLAN, Plan

_SUITE = "rigtests"
_QUIETLY = ("-q", "--no-header", "--no-summary", "--tb=no", "-p", "no:cacheprovider")


def shipped_folder() -> Path:
    """The folder of the files that we ship: `starter` inside a wheel, or else the root of the checkout."""
    package = Path(pytest_rig.__file__).parent
    return package / "starter" if (package / "starter").is_dir() else package.parent


def _root(rig: RigConfig) -> Path:
    """The folder that holds the suite."""
    project = rig.file.parent
    return project if (project / _SUITE).is_dir() else shipped_folder()


def pytest_options(rig: RigConfig, plan: Plan) -> list[str]:
    """The options that make a pytest this upgrade's release, but for the candidate's build and the run's folder."""
    options = [f"--rig={rig.name}", f"--rig-config={rig.file}", "--rig-upgrade", f"--rootdir={_root(rig)}"]
    options += [f"--rig-gate={name}" for name, gate in STANDARD_GATES.items() if gate.decides]
    if _root(rig) != rig.file.parent:  # no file around the installed package may configure the run
        options += ["-c", os.devnull, "--noconftest"]
    values = {"baseline": plan.old_folder, "candidate-args": plan.args, "candidate-model": plan.model}
    options += [f"--rig-{name}={value}" for name, value in values.items() if value is not None]
    return options


def run_release(rig: RigConfig, plan: Plan, folder: Path, more: Sequence[str]) -> RunRecord:
    """Run the release into a folder, with its progress on our terminal. `more` are further options.

    Raises InputError if it did not begin.
    """
    argv = [sys.executable, "-m", "pytest", str(_root(rig) / _SUITE), *pytest_options(rig, plan), *more, *_QUIETLY]
    if candidate := plan.new_folder or plan.old_folder:
        argv.append(f"--rig-candidate={candidate}")
    argv.append(f"--rig-out={folder}")
    began = time.time()
    sys.stdout.flush()
    with (
        lifeline.held() as options,
        subprocess.Popen(argv, stdin=subprocess.DEVNULL, process_group=0, **options) as process,
    ):
        try:
            status = process.wait()
        except BaseException:
            process.terminate()  # in a group of its own, it has had no Ctrl-C
            process.wait()  # until it has given the rig back
            raise
    record = read_record(folder) if (folder / RECORD).exists() else None
    if record is None or record.started < began:
        with contextlib.suppress(OSError):
            (folder / PLAN).unlink()
            if folder.parent.name == RUNS:  # and so not the user's own
                folder.rmdir()
        raise InputError(f"pytest could not begin the test (exit status {status}); production was not touched")
    if record.verdict is not Verdict.INTERRUPTED and status and record.succeeded:
        raise InputError(f"pytest ended with status {status} although its tests passed; see the lines above")
    return record
