"""A release times many replies, and a sound model says something odd in a few of them."""

import pytest

from pytest_rig.checks.speed.workload import is_odd_by_chance
from pytest_rig.core.outcomes import Cause, Finding


@pytest.mark.parametrize(
    ("key", "share", "replies", "wanted"),
    [
        ("degenerate-replies[repetition]", 1 / 12, 12, True),
        ("degenerate-replies[repetition]", 1, 1, True),
        ("degenerate-replies[broken text]", 0.75, 12, False),
        ("timed-reply-is-empty", 1, 1, False),
    ],
)
def test_odd_text_is_a_fault_only_in_most_of_several_replies(key, share, replies, wanted):
    assert is_odd_by_chance(Finding(Cause.DEGENERATE_OUTPUT, "", key=key, size=share), replies) == wanted
