"""One step of a bisection: build a commit, and run the selected tests on it."""

from __future__ import annotations

import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_rig.core.outcomes import Cause, InputError, Verdict
from pytest_rig.provision import BuildError, build
from pytest_rig.record.contents import RECORD
from pytest_rig.record.folder import open_atomically, read_record
from pytest_rig.record.model import RunRecord
from pytest_rig.tools.bisect.git import Worktree
from pytest_rig.tools.bisect.symptoms import describe

# Errors that a commit can bring with it. Any other is the rig's, and would spoil every later step too.
_ERRORS_OF_A_COMMIT = (
    Cause.BAD_ARGUMENT,
    Cause.BAD_MODEL,
    Cause.WRONG_BUILD,
    Cause.NOT_MEASURED,
    Cause.RPC_VERSION_MISMATCH,
    Cause.BUILD_SKEW,
    Cause.CONTEXT_OVERFLOW,
)


@dataclass
class Steps:
    """Builds and tests commits. All share one build folder, and each step has a run folder of its own in `out`."""

    tree: Worktree
    build_folder: Path
    cmake_options: Sequence[str]
    pytest_args: list[str]
    out: Path
    count: int = field(default=0, init=False)

    def new_folder(self, commit: str) -> Path:
        """Make and return the run folder of the next step, which tests this commit."""
        self.count += 1
        folder = self.out / f"{self.count:02}-{commit[:10]}"
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def build(self, commit: str, folder: Path) -> Path:
        """Build the commit and return the folder of its binaries. Raises BuildError, and keeps its log in `folder`."""
        self.tree.check_out(commit)
        try:
            return build(self.tree.folder, self.build_folder, self.cmake_options)
        except BuildError as error:
            with error.log.open("rb") as log, open_atomically(folder / "build.log") as copy:
                shutil.copyfileobj(log, copy)
            raise

    def test(self, binaries: Path, folder: Path) -> RunRecord:
        """Run the selected tests on these binaries, as `run_step` does."""
        return run_step(binaries, folder, self.pytest_args)


def run_step(binaries: Path | str, folder: Path, pytest_args: Sequence[str]) -> RunRecord:
    """Run the selected tests with these binaries as the candidate, and return the run's record.

    Raises InputError for a run that says nothing about any build: it did not end, or the rig was at fault.
    """
    log = folder / "pytest.log"
    status = _run_pytest([f"--rig-candidate={binaries}", f"--rig-out={folder}", *pytest_args], log)
    record = read_record(folder) if (folder / RECORD).exists() else None
    if record is None or not record.tests or record.verdict is Verdict.INTERRUPTED:
        lines = log.read_text(errors="replace").strip().splitlines()
        last_lines = "".join(f"\n    {line}" for line in lines[-8:])
        raise InputError(f"pytest ran no rig test to its end (exit status {status}); see {log}{last_lines}")
    for test in record.tests:
        if test.verdict is Verdict.ERROR and test.cause not in _ERRORS_OF_A_COMMIT:
            raise InputError(f"the rig is at fault, not the build: {describe(test)}; see {folder}")
    return record


def _run_pytest(args: Sequence[str], log: Path) -> int:
    """Run pytest with its output in `log`, and return its exit status."""
    argv = [sys.executable, "-m", "pytest", *args]
    # In a process group of its own, pytest gets no Ctrl-C from the terminal. It gets one signal from us instead.
    with (
        log.open("wb") as file,
        subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=file, stderr=file, process_group=0) as process,
    ):
        try:
            return process.wait()
        except BaseException:
            process.terminate()
            process.wait()  # until it has given the rig back
            raise
