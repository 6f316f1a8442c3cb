"""Slowdowns in some requests or boots, on made-up log ratios."""

import math

import pytest

from pytest_rig.stats.occasional import Certainty, SlowRequests, slow_boots

HALF = math.log(0.5)


def rounds(candidate=(), baseline=()):
    """Thirty log ratios. In the rounds with these numbers, that side ran at half speed."""
    return [HALF * (number in candidate) - HALF * (number in baseline) for number in range(30)]


def judged(*pairs, last=False, matters=0.05):
    counter = SlowRequests(matters)
    for logs in pairs:
        counter.add({"decode": logs})
    return counter.judge(last=last)


EVERY_FIFTH = range(0, 30, 5)


def test_slow_requests_in_both_boots_are_confirmed_while_there_is_time_and_fail_when_there_is_none():
    pairs = [rounds(EVERY_FIFTH)] * 2
    assert judged(*pairs).certainty is Certainty.LIKELY
    for found in (judged(*pairs, last=True), judged(*pairs * 2)):
        assert (found.certainty, found.tracks) == (Certainty.SHOWN, ("decode",))
        assert found.lost == pytest.approx(1 / 6)


@pytest.mark.parametrize(
    "pairs",
    [
        [rounds(EVERY_FIFTH, range(1, 30, 5))] * 6,
        [rounds(range(0, 28, 2)), rounds()],
        [rounds(range(12))] * 2,
        [rounds(baseline=EVERY_FIFTH)] * 6,
    ],
    ids=["both sides", "one boot", "one long disturbance a boot", "the baseline"],
)
def test_what_a_noisy_host_does_is_no_finding(pairs):
    assert judged(*pairs, last=True) is None


def test_slow_requests_are_found_among_a_hosts_own():
    assert judged(*[rounds(EVERY_FIFTH, [2])] * 6).certainty is Certainty.SHOWN


def test_a_wide_margin_allows_them():
    assert judged(*[rounds(EVERY_FIFTH)] * 6, matters=0.4) is None


@pytest.mark.parametrize(
    ("pairs", "candidate", "baseline", "certainty"),
    [
        (5, 1, 0, Certainty.POSSIBLE),
        (11, 1, 0, Certainty.UNLIKELY),
        (20, 4, 0, Certainty.LIKELY),
        (40, 9, 0, Certainty.SHOWN),
        (40, 9, 7, None),
    ],
)
def test_slow_boots_must_come_again_and_on_one_side(pairs, candidate, baseline, certainty):
    logs = [HALF] * candidate + [-HALF] * baseline + [0.0] * (pairs - candidate - baseline)
    found = slow_boots({"decode": dict(enumerate(logs))}, 0.05)
    assert (found and found.certainty) == certainty
