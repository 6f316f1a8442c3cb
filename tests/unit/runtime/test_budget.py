"""The division of a release's downtime."""

import pytest

from pytest_rig.runtime.allowance import Allowance
from pytest_rig.runtime.budget import Pace, Work

SLOW = Pace(boot_seconds=60, prefill_rate=600, decode_rate=25)


def test_the_boots_and_all_allowances_fit_in_the_time():
    work = Work(boots=3, weight=500)
    allowed = [work.allowance(weight, SLOW, 770).seconds for weight in (250, 200, 50)]
    assert 700 < 3 * 60 + sum(allowed) < 770
    assert allowed[0] == pytest.approx(5 * allowed[2])


def test_slower_boots_or_tokens_need_more_time():
    work = Work(boots=3, weight=500)
    assert work.least_seconds(SLOW) < 300
    assert work.least_seconds(Pace(300, 600, 25)) > 900
    assert work.least_seconds(Pace(60, 20, 2)) > 900
    assert work.allowance(10, SLOW, 100).seconds == 0


def test_an_allowance_turns_seconds_into_tokens_and_never_into_more_than_are_wanted():
    allowance = Allowance(10, 600, 25)
    assert (allowance.prompt_tokens(10**6, 0.5), allowance.generated_tokens(10**6)) == (3000, 250)
    assert allowance.seconds_for(3000, 250) == 15
    assert allowance.prompt_tokens(64) == Allowance().prompt_tokens(64) == 64


def test_a_spare_boot_is_kept_in_hand_only_where_there_is_time_for_it():
    plain, with_spare = Work(3, 500), Work(3, 500, spare_weight=35)
    assert 4 * 60 + with_spare.allowance(535, SLOW, 770).seconds < 770
    assert with_spare.allowance(10, SLOW, 280) == plain.allowance(10, SLOW, 280)
