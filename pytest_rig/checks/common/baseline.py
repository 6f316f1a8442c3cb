"""Runs the candidate's tests on the baseline, to learn which faults are old, which are fixed and what was lost.

The second run has the same seed, and the user's own fixtures keep their values. A test is not repeated if one of those
rests on ours, or if it takes `request`. Its findings then count against the candidate, as do those of a comparison of
the two builds, of a test that boots a third variant, and of a breach of the floor.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from pytest_rig.config.rig import BASELINE, CANDIDATE
from pytest_rig.core.outcomes import Cause, Finding, NotApplicable, RigFault, Verdict
from pytest_rig.judge.results import Result
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.repeatable import BaselineRun, RepeatableTest
from pytest_rig.runtime.rig import Rig

RunOnBaseline = Callable[[RepeatableTest], BaselineRun]

_SECONDS_FOR_LATER_GATES = 600
_QUICK_SECONDS = 5


@contextlib.contextmanager
def on_the_baseline(rig: Rig) -> Iterator[RunOnBaseline]:
    """Gives a function that runs tests on the baseline. This is the only way to do that.

    The candidate is stopped for the first test that the baseline has not been given ahead of time. The baseline's
    faults and memory readings are kept out of the candidate's record.
    """
    session = rig.session
    has_begun = False

    def run(test: RepeatableTest) -> BaselineRun:
        nonlocal has_begun
        if test.name in session.run_ahead:
            return session.run_ahead[test.name]
        if not has_begun:
            has_begun = True
            session.stop_live(rig.test)
            stack.enter_context(session.hosts.telemetry.aside())
            stack.callback(session.hosts.sample)
            stack.callback(session.stop_live)
            if rig.shared_boots and test.cell is None:
                rig.shared_boots.visit(is_reference=True)  # so that this boot serves the comparisons too
        return _run(rig, test)

    with contextlib.ExitStack() as stack:
        yield run


def _run(rig: Rig, test: RepeatableTest) -> BaselineRun:
    ours = rig.test
    # The same name and seed give the same prompts.
    context = TestContext(test.name, ours.seed, ours.folder / "baseline", ours.origin, ours.say)
    context.time_share = ours.time_share
    context.allowance = test.allowance
    baseline = Rig(rig.session, context, test.cell, rig.config)
    baseline.as_candidate = BASELINE
    baseline.judge.goes_on = rig.judge.goes_on

    raised: list[Finding] = []
    try:
        test.run(baseline)
    except RigFault as fault:
        raised = list(fault.findings)
    except NotApplicable:
        if not baseline.judge.raised:
            return BaselineRun(None, context)
    except Exception as error:
        raised = [Finding(Cause.HARNESS_ERROR, f"{type(error).__name__}: {error}")]
    return BaselineRun(list(dict.fromkeys([*raised, *baseline.judge.raised, *context.faults])), context)


def against_the_baseline(rig: Rig) -> Result:
    """Gives the baseline the cheap tests that the candidate has passed or skipped in this run of gate_release.

    What only the baseline fails has been fixed. What it passes and the candidate skips, the candidate has lost.
    """
    tests = [test for test in rig.session.left_for_baseline if test.on_stand_in == rig.config.is_stand_in]
    if not tests:
        raise NotApplicable("it belongs to a run with --rig-gate=gate_release")
    if rig.plan(BASELINE).is_twin_of(rig.plan(CANDIDATE)):
        raise NotApplicable("the baseline and the candidate are the same")
    rig.test.can_be_carried = False
    result = Result("The same tests on the baseline")
    fixed = []

    # Tests of one cell share a boot. The skipped ones go first, as only they can block the release.
    tests.sort(key=lambda test: (test.cell or "", not test.skip_reason))
    with on_the_baseline(rig) as run:
        for test in tests:
            if not test.skip_reason and not _is_worth_the_time(rig, test):
                result.notes = ["to save time, it did not look for all that the candidate fixes"]
                continue
            rig.test.say(f"running {test.name} on the baseline")
            findings = run(test).findings
            if findings is None:
                continue
            if test.skip_reason:
                _report_lost_ability(result, test, findings)
            elif fault := _first_fault(findings):
                fixed.append({"test": test.name, "cause": fault.cause, "baseline": fault.message})
    result.tables["mended"] = fixed
    return result


def _is_worth_the_time(rig: Rig, test: RepeatableTest) -> bool:
    """Whether to give the baseline a test that the candidate has passed. That can find only what has been fixed."""
    if test.name in rig.session.run_ahead:
        return True
    if rig.test.allowance.is_limited or rig.session.time_left <= _SECONDS_FOR_LATER_GATES:
        return False
    return not test.on_stand_in or test.seconds <= _QUICK_SECONDS


def _report_lost_ability(result: Result, test: RepeatableTest, findings: list[Finding]) -> None:
    """For a test that the candidate skips and the baseline does not. `findings` are the baseline's."""
    key = f"skips[{test.name}]"
    if findings:
        message = f"for the candidate {test.skip_reason}, while the baseline tries {test.name}, and does not pass"
        result.find(None, message, lines=str(findings[0]).splitlines()[:3], key=key)
    else:
        message = f"the baseline passes {test.name}, but for the candidate {test.skip_reason}"
        result.find(Cause.UNSUPPORTED, message, key=key)


def _first_fault(findings: list[Finding]) -> Finding | None:
    """The first finding that blames the build, and not the rig."""
    for finding in findings:
        if finding.cause and finding.cause.verdict is Verdict.FAIL:
            return finding
    return None
