"""The verdict of a test that has findings, and when the baseline is asked about them."""

from dataclasses import replace

import pytest

from pytest_rig.config.gates import STANDARD_GATES
from pytest_rig.config.protocol import KnownFailure
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.decision.failures import Rules

LEAK = Finding(Cause.LEAK, "it leaks", key="leak")
CRASH = Finding(Cause.SERVER_DIED, "it died", key="signal=sigsegv")
SLOWER = Finding(Cause.SLOWER, "it is slow", key="decode")
BREACH = Finding(Cause.FLOOR_BREACHED, "no memory")
DOUBT = Finding(None, "too noisy", key="noise")
WEAK = Finding(None, "too weak", key="recall", may_be_the_model=True)


def rules(gate="gate_api", is_release=True, has_baseline=True):
    return Rules([STANDARD_GATES[gate]], is_release, has_baseline)


@pytest.mark.parametrize(
    ("given", "finding", "variants", "is_asked"),
    [
        (rules(), CRASH, ["candidate"], True),
        (rules(), DOUBT, ["candidate"], True),
        (rules("gate_perf"), CRASH, ["baseline", "candidate"], True),
        (rules(is_release=False), LEAK, ["candidate"], True),
        (rules(is_release=False), WEAK, ["candidate"], True),
        (rules(is_release=False), CRASH, ["candidate"], False),
        (rules(is_release=False), DOUBT, ["candidate"], False),
        (rules(has_baseline=False), CRASH, ["candidate"], False),
        (rules(), BREACH, ["candidate"], False),
        (rules(), CRASH, ["control"], False),
        (rules("gate_b"), CRASH, ["candidate"], False),
        (rules("gate_perf"), SLOWER, ["baseline", "candidate"], False),
        (rules("gate_soak"), DOUBT, ["candidate"], False),
        (rules("gate_r"), Finding(Cause.FEATURE_INACTIVE, "it is off"), ["candidate"], False),
    ],
)
def test_the_baseline_is_asked_only_where_its_answer_counts(given, finding, variants, is_asked):
    assert given.wants_baseline([finding], variants) == is_asked


@pytest.mark.parametrize(
    ("given", "ours", "theirs", "verdict", "is_shared"),
    [
        (rules(), [LEAK], [LEAK], "known-failure", True),
        (rules(), [LEAK, DOUBT], [LEAK, DOUBT], "known-failure", True),
        (rules(), [LEAK, CRASH], [LEAK], "fail", False),
        (rules(), [LEAK], None, "fail", False),
        (rules("gate_r"), [LEAK], [LEAK], "fail", True),
        (rules(is_release=False), [LEAK], [LEAK], "fail", True),
        (rules(), [DOUBT], [DOUBT], "skipped", False),
        (rules(), [DOUBT], [], "inconclusive", False),
        (rules("gate_perf"), [DOUBT], [DOUBT], "inconclusive", False),
        (rules(is_release=False), [WEAK], [WEAK], "skipped", False),
        (rules(is_release=False), [WEAK, replace(WEAK, size=9)], [WEAK], "skipped", False),
        (rules(is_release=False), [WEAK], None, "inconclusive", False),
        (rules(has_baseline=False), [WEAK], None, "skipped", False),
        (rules(has_baseline=False), [DOUBT], None, "inconclusive", False),
    ],
)
def test_the_verdict_follows_from_both_builds_findings(given, ours, theirs, verdict, is_shared):
    conclusion = given.conclude(ours, theirs, None)
    assert (conclusion.verdict, conclusion.pre_existing) == (verdict, is_shared)


@pytest.mark.parametrize(
    ("cause", "finding", "why_not"),
    [(None, DOUBT, "was not decided"), (Cause.LEAK, CRASH, "only leak"), (None, BREACH, "breach of the floor")],
)
def test_an_entry_of_known_failures_that_does_not_apply_says_why(cause, finding, why_not):
    conclusion = rules("gate_perf").conclude([finding], None, KnownFailure(test="*", reason="listed", cause=cause))
    assert conclusion.verdict == finding.verdict
    assert why_not in conclusion.notes[0]
