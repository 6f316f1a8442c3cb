"""What went wrong in a run, and the command that repeats it, in plain text."""

from __future__ import annotations

import shlex

from pytest_rig.core.outcomes import Cause, Release, Verdict
from pytest_rig.record.model import RunRecord, TestRecord
from pytest_rig.report import digest

_OPTIONS_TO_REPLAY = (
    "--rig-config",
    "--rig-baseline",
    "--rig-candidate",
    "--rig-candidate-args",
    "--rig-candidate-model",
    "--rootdir",
)


def first_problem(record: RunRecord) -> TestRecord | None:
    """The bad test that a reader should look at first. None if no test is bad."""
    bad_tests = [test for test in record.tests if test.verdict in digest.BAD]
    for test in bad_tests:
        if test.cause in (Cause.WRONG_BUILD, Cause.BUILD_SKEW):  # explains whatever failed before it was found
            return test
    return bad_tests[0] if bad_tests else None


def finding_keys(test: TestRecord) -> list[str]:
    """The key of each of the test's findings, once each, and with its size where that is not 1: "recall (size 3)".

    A key that only repeats the cause or the verdict is left out.
    """
    keys = []
    for finding in test.findings:
        if finding.key in ("", finding.cause, finding.verdict):
            continue
        if finding.size is None or finding.size == 1:
            keys.append(finding.key)
        else:
            keys.append(f"{finding.key} (size {finding.size:.4g})")
    return list(dict.fromkeys(keys))


def run_problem(record: RunRecord) -> str | None:
    """Why the run's verdict is neither `pass` nor `inconclusive`, if no bad test shows that. Otherwise None."""
    if record.succeeded or record.verdict in (Verdict.PASS, Verdict.INCONCLUSIVE) or first_problem(record):
        return None
    if record.verdict is Verdict.INTERRUPTED:
        return "; ".join(["the run ended early", *record.notes])
    return "; ".join(record.notes) or "no test passed, so nothing was shown to hold"


def run_problem_as_test(record: RunRecord) -> TestRecord | None:
    """A made-up bad test for a run that did not succeed and yet has no bad test. Otherwise None.

    JUnit and Allure show nothing but tests. Without this entry, such a run would look green in them.
    """
    if record.succeeded or first_problem(record):
        return None
    verdict = record.verdict if record.verdict in digest.BAD else Verdict.ERROR
    message = run_problem(record) or _why_undecided(record)
    return TestRecord(id="the_run", rig="the run", verdict=verdict, message=message)


def _why_undecided(record: RunRecord) -> str:
    """Why a run did not succeed although its verdict is `pass` or `inconclusive`."""
    reasons = []
    for name, rig in record.rigs.items():
        if rig.release not in (None, Release.DEPLOY):
            reasons.append(f"the release verdict on rig {name} is {rig.release}")
    undecided = [digest.name_of(test) for test in record.tests if test.verdict is Verdict.INCONCLUSIVE]
    if undecided:
        reasons.append(f"the run is inconclusive: {digest.some_of(undecided)} did not decide")
    return "; ".join([*reasons, *record.notes]) or "the run did not decide what it was asked to"


def replay_command(record: RunRecord, test: TestRecord) -> str:
    """The shell command that runs this test again with the same seed and binaries, or that finishes a restore."""
    if digest.is_restore_failure(test):
        return digest.recover_command(record, test.rig)
    argv = ["pytest", test.selector or test.id, f"--rig={test.rig}", f"--rig-seed={record.seed}"]
    for name, value in digest.option_values(record.command, _OPTIONS_TO_REPLAY).items():
        argv.append(f"{name}={value}")
    return shlex.join(argv)
