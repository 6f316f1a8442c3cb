"""The one function that turns a record into the release verdict."""

import collections
import random

import pytest

from pytest_rig.core.outcomes import Release, Verdict
from pytest_rig.decision.account import roll_up
from pytest_rig.decision.release import decide
from pytest_rig.record.model import FindingRecord, GateRecord, LaunchRecord, RigRecord, RunRecord, TestRecord

GATES = {"needed": True, "also_needed": True, "optional": False}


def fault(key="loops", size=4.0, verdict="fail", cause="degenerate-output", **more):
    return FindingRecord(verdict=verdict, cause=cause, key=key, size=size, **more)


def shared(**more):
    fields = {"findings": [fault()], "baseline_findings": [fault()]} | more
    return {"verdict": "known-failure", "pre_existing": True, **fields}


def accepted(size):
    return {"verdict": "known-failure", "findings": [fault()], "accepted_findings": [fault(size=size)]}


KINDS = {
    "passed": ({"verdict": "pass"}, "deploy"),
    "does not apply": ({"verdict": "skipped", "skipped_by": "launch"}, "deploy"),
    "skips itself": ({"verdict": "skipped", "skipped_by": "test"}, "deploy"),
    "shared": (shared(), "deploy"),
    "accepted": ({"verdict": "known-failure", "findings": [fault()]}, "deploy"),
    "accepted at its size": (accepted(4), "deploy"),
    "accepted at a smaller size": (accepted(2), "do-not-deploy"),
    "accepted, and cut short": (accepted(4) | {"cut_short": True}, "not-shown"),
    "switched off": ({"verdict": "skipped", "skipped_by": "marker"}, "not-shown"),
    "shared, and cut short": (shared(cut_short=True), "not-shown"),
    "shared, in the launch itself": (shared(verdict="fail"), "not-shown"),
    "undecided": ({"verdict": "inconclusive", "findings": [fault(verdict="inconclusive", cause=None)]}, "not-shown"),
    "the rig's fault": ({"verdict": "error", "findings": [fault(verdict="error", cause="host-lost")]}, "not-shown"),
    "blocked": ({"verdict": "blocked"}, "not-shown"),
    "not run": ({"verdict": "not-run"}, "not-shown"),
    "failed": ({"verdict": "fail", "findings": [fault()]}, "do-not-deploy"),
    "far worse than the baseline": (shared(findings=[fault(size=40)]), "do-not-deploy"),
    "another fault than the baseline's": (shared(findings=[fault("is-empty")]), "do-not-deploy"),
    "refused": (
        {"verdict": "error", "findings": [fault(verdict="error", cause="bad-argument", variant="candidate")]},
        "do-not-deploy",
    ),
}


def record_of(kinds_by_gate):
    """A finished run with one test for each of these kinds, all of which have booted the baseline."""
    record = RunRecord(verdict="pass", rigs={"r": RigRecord()})
    for gate, kinds in kinds_by_gate.items():
        record.rigs["r"].gate_details[gate] = GateRecord(title=gate, required=GATES[gate], total=len(kinds))
        for kind in kinds:
            fields = {"id": f"test_{len(record.tests)}", "rig": "r", "gates": [gate], **KINDS[kind][0]}
            test = TestRecord(launches=[LaunchRecord(variant="baseline")], **fields)
            record.tests.append(test.model_copy(deep=True))
    record.rigs["r"].verdict = roll_up(record.tests)
    return record


def verdict_of(record):
    return decide(record, "r").verdict


@pytest.mark.parametrize("kind", KINDS)
def test_one_test_beside_a_pass_gives_its_verdict(kind):
    assert verdict_of(record_of({"needed": ["passed", kind]})) == KINDS[kind][1]


@pytest.mark.parametrize(
    ("gate", "kinds", "verdict"),
    [
        ("also_needed", [], "not-shown"),
        ("also_needed", ["skips itself"], "not-shown"),
        ("also_needed", ["does not apply"], "deploy"),
        ("optional", [], "deploy"),
        ("optional", ["skips itself"], "deploy"),
    ],
)
def test_a_required_gate_needs_a_result(gate, kinds, verdict):
    assert verdict_of(record_of({"needed": ["passed"], gate: kinds})) == verdict


def test_an_accepted_crash_does_not_stand_in_for_a_required_result():
    record = record_of({"needed": ["passed"], "also_needed": ["accepted"]})
    record.tests[1].cut_short = True
    assert decide(record, "r").gaps == ["no test of also_needed ran to its end"]


def test_nothing_is_shown_without_the_baseline():
    record = record_of({"needed": ["passed"]})
    record.tests[0].launches = []
    assert verdict_of(record) == "not-shown"


def remove_a_result(record, test, rng):
    record.tests.remove(test)


def remove_a_gate_from_the_suite(record, test, rng):
    """Only a required one: what is optional and absent cannot be missed."""
    record.tests = [other for other in record.tests if other.gates != ["also_needed"]]
    record.rigs["r"].gate_details["also_needed"].total = 0


def forget_the_baselines_findings(record, test, rng):
    test.baseline_findings = []


def enlarge_a_finding(record, test, rng):
    for finding in test.findings:
        finding.size *= rng.uniform(1, 3)


def add_a_finding(record, test, rng):
    test.findings.append(fault(rng.choice(["loops", "is-empty"])))


def cut_it_short(record, test, rng):
    test.cut_short = True


def test_removing_a_result_or_making_a_finding_worse_never_leads_to_deploy():
    rng = random.Random(1)
    changes = [
        remove_a_result,
        remove_a_gate_from_the_suite,
        forget_the_baselines_findings,
        enlarge_a_finding,
        add_a_finding,
        cut_it_short,
    ]
    # Mostly passes, so that many records are one step from "deploy".
    weights = [20 if kind == "passed" else 1 for kind in KINDS]
    seen = collections.Counter()
    for _ in range(1500):
        record = record_of({gate: rng.choices(list(KINDS), weights, k=rng.randint(1, 2)) for gate in GATES})
        before = verdict_of(record)
        troubled = [test for test in record.tests if test.verdict is not Verdict.PASS]
        change = rng.choice(changes)
        change(record, rng.choice(troubled or record.tests), rng)
        if rng.random() < 0.5:
            record.rigs["r"].verdict = roll_up(record.tests)
        after = verdict_of(record)
        assert before is Release.DEPLOY or after is not Release.DEPLOY, change.__name__
        if change in (remove_a_result, remove_a_gate_from_the_suite):
            assert after is not Release.DEPLOY
        seen[before] += 1
    assert min(seen[verdict] for verdict in Release) > 200
