"""The division of a release's downtime."""

import math

import pytest

from pytest_rig.checks.speed.fitted import share_of_a_boot
from pytest_rig.checks.speed.samples import SpeedCase
from pytest_rig.runtime.allowance import Allowance
from pytest_rig.runtime.budget import Pace, Work, for_a_sample
from pytest_rig.stats.ratio import Terms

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


def test_a_further_boot_for_a_speed_is_priced_by_the_ratios_that_are_open():
    shallow, deep = SpeedCase("decode", 16), SpeedCase("decode", 16, 20000)
    assert share_of_a_boot([shallow]) < share_of_a_boot([SpeedCase("ttft", 512)]) < share_of_a_boot([deep]) < 1


def test_a_release_rules_out_the_same_share_of_speed_in_a_time_as_in_a_rate():
    release = Terms(margin=0.15, tolerated=0.05)
    assert release.log_margin(higher_is_better=False) == pytest.approx(-math.log(0.85))
    assert Terms(margin=0.15).log_margin(higher_is_better=False) == pytest.approx(math.log(1.15))


@pytest.mark.parametrize(
    ("seconds", "decode_rate", "expected"), [(5, 25, 5), (100, 25, 60), (10, 300, 5), (10, 5000, 3), (1, 5000, 1)]
)
def test_a_sample_of_a_rehearsed_test_is_cut_only_where_the_rig_is_quick(seconds, decode_rate, expected):
    assert for_a_sample(Allowance(seconds, 600, decode_rate)) == Allowance(expected, 600, decode_rate)
