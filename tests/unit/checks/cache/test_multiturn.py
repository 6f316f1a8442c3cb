"""The measures of overlap and of each slot's rate."""

import pytest

from pytest_rig import (
    Reply,
)
from pytest_rig.checks.cache.multiturn import busy_slots, rates_while_shared, token_overlap


def test_overlap_goes_by_tokens_and_not_by_waiting():
    served, queued = Reply(sent_at=0, arrivals=[1, 2, 3]), Reply(sent_at=0, arrivals=[4, 5, 6])
    assert token_overlap([[served], [queued]]) == 0
    assert token_overlap([[served], [Reply(arrivals=[1, 2.5, 3])]]) == 1
    assert token_overlap([[Reply()], [Reply()]]) == 0


def test_busy_slots_are_those_of_the_window():
    before = {"n_decode_total": 900, "n_busy_slots_per_decode": 2.0}
    assert busy_slots(before, {"n_decode_total": 1000, "n_busy_slots_per_decode": 1.9}) == pytest.approx(1)
    assert busy_slots(before, before) is None
    assert busy_slots({}, {}) is None


def test_a_slots_rate_leaves_out_its_wait_on_the_others_prefill():
    first, second = Reply(arrivals=[0, 10, 20, 21, 22, 23]), Reply(arrivals=[20, 21, 22, 23, 24, 25])
    assert rates_while_shared([[first], [second]]) == [1, 1]
    assert rates_while_shared([[first], [Reply(arrivals=[20, 23])]]) == [1, 1 / 3]
    assert rates_while_shared([[first], [Reply(arrivals=[30, 31])]]) is None
