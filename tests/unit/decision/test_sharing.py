"""When a fault counts as the baseline's too."""

import math

import pytest

from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.decision.sharing import new_findings
from pytest_rig.record.model import FindingRecord


def finding(key="loops", size=4.0, cause=Cause.DEGENERATE_OUTPUT, process="server", message="it loops"):
    return FindingRecord.of(Finding(cause, message, process, key=key, size=size))


@pytest.mark.parametrize("ours", [finding(), finding(size=1), finding(size=5), finding(message="other words")])
def test_the_same_key_at_about_the_same_size_is_shared(ours):
    assert new_findings([ours], [finding()]) == []


@pytest.mark.parametrize(
    "ours",
    [
        finding(size=6),
        finding(key="is-empty"),
        finding(cause=Cause.LEAK),
        finding(process="worker1"),
        finding(size=math.nan, message="it is no number"),
    ],
)
def test_another_fault_or_a_much_larger_one_is_new(ours):
    assert new_findings([ours], [finding()]) == [ours]


@pytest.mark.parametrize("keywords", [{"key": None}, {"cause": Cause.ASSERTION}])
def test_without_a_size_it_must_say_the_very_same(keywords):
    one, twenty = (finding(message=f"{count} of 20 are wrong", **keywords) for count in (1, 20))
    assert (new_findings([one], [one]), new_findings([twenty], [one])) == ([], [twenty])


def test_a_finding_of_the_baseline_excuses_only_one():
    assert new_findings([finding(), finding()], [finding()]) == [finding()]
    assert new_findings([finding(size=1), finding(size=9)], [finding(size=1), finding(size=9)]) == []
