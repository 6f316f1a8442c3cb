"""One step of a bisection: build a commit, run the selection on it, and say what the record shows."""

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
from pytest_rig.record.folder import read_record
from pytest_rig.record.model import RunRecord, TestRecord
from pytest_rig.tools.bisect.git import Mark, Worktree

Symptoms = set[tuple[str, str | None]]
"""The tests that fail at the bad end, each with its cause."""

# Errors that a commit can bring with it. Any other is the rig's, and would spoil every later step too.
_OF_THE_COMMIT = (
    *(Cause.BAD_ARGUMENT, Cause.BAD_MODEL, Cause.WRONG_BUILD, Cause.NOT_MEASURED),
    *(Cause.RPC_VERSION_MISMATCH, Cause.BUILD_SKEW, Cause.CONTEXT_OVERFLOW),
)


def symptoms_in(record: RunRecord) -> Symptoms:
    return {(test.id, test.cause) for test in record.tests if test.verdict is Verdict.FAIL}


def account(test: TestRecord) -> str:
    return f"{test.name}: {test.message.partition(chr(10))[0] or test.verdict}"


def mark_of(record: RunRecord, symptoms: Symptoms) -> tuple[Mark, str]:
    """Bad if it fails as the bad end does, good if those tests pass. Another failure may be another bug."""
    for test in record.tests:
        if test.verdict is Verdict.FAIL and (test.id, test.cause) in symptoms:
            return "bad", account(test)
    tests = {test.id: test for test in record.tests}
    for name in sorted({name for name, _ in symptoms}):
        if name not in tests or tests[name].verdict is not Verdict.PASS:
            return "skip", account(tests[name]) if name in tests else f"{name} did not run"
    return "good", "passes"


@dataclass
class Steps:
    tree: Worktree
    build_folder: Path
    cmake_options: Sequence[str]
    pytest_words: list[str]
    out: Path
    count: int = field(default=0, init=False)

    def folder_for(self, commit: str) -> Path:
        self.count += 1
        folder = self.out / f"{self.count:02}-{commit[:10]}"
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def build(self, commit: str, folder: Path) -> Path:
        """Raises BuildError, with its log kept in `folder`."""
        self.tree.check_out(commit)
        try:
            return build(self.tree.folder, self.build_folder, self.cmake_options)
        except BuildError as error:
            shutil.copyfile(error.log, folder / "build.log")
            raise

    def test(self, binaries: Path, folder: Path) -> RunRecord:
        """Raises InputError for a run that says nothing about any commit."""
        argv = [sys.executable, "-m", "pytest", f"--rig-candidate={binaries}", f"--rig-out={folder}"]
        log = folder / "pytest.log"
        with (
            log.open("wb") as file,
            subprocess.Popen(
                [*argv, *self.pytest_words], stdin=subprocess.DEVNULL, stdout=file, stderr=file, process_group=0
            ) as process,
        ):
            try:
                process.wait()
            except BaseException:
                process.terminate()  # once, so that it gives the rig back before we leave
                process.wait()
                raise
        record = read_record(folder) if (folder / RECORD).exists() else None
        if record is None or not record.tests or record.verdict is Verdict.INTERRUPTED:
            said = "".join(f"\n    {line}" for line in log.read_text(errors="replace").strip().splitlines()[-8:])
            raise InputError(f"pytest ran no rig test to its end (exit status {process.returncode}); see {log}{said}")
        for test in record.tests:
            if test.verdict is Verdict.ERROR and test.cause not in _OF_THE_COMMIT:
                raise InputError(f"the rig is at fault, not the commit: {account(test)}; see {folder}")
        return record
