"""The sizes of a comparison by measured rounding."""

import pytest

from pytest_rig.checks.parity.asking import Questions
from pytest_rig.checks.parity.workload import USUAL_DEPTH, Workload
from pytest_rig.config.layers import Sizes
from pytest_rig.runtime.allowance import Allowance

FULL = Workload.full(Sizes().lengths)


@pytest.mark.parametrize("allowance", [Allowance(), Allowance(35, 30_000, 600)])
def test_nothing_is_cut_where_all_fits(allowance):
    assert FULL.within(allowance, 4) == FULL


def test_on_a_slow_rig_the_passages_are_cut_and_the_depth_stays():
    slow = Allowance(35, 600, 25)
    workload = FULL.within(slow, 2)
    assert 30 < workload.seconds(slow, 2) <= 35
    assert (workload.depth, workload.forced >= 64) == (USUAL_DEPTH, True)


def test_a_workload_that_fits_a_slot_is_the_same_in_it():
    small = FULL.in_slot(1024)
    assert (small.depth, max(small.lengths), small.in_slot(1024)) == (830, 512, small)
    assert FULL.in_slot(512).depth == 0


def test_the_greedy_sample_shrinks_but_is_still_asked_twice_and_warm():
    questions = Questions((512,) * 4, (2048,), 32, 2, warm=True, every_slot=False)
    assert questions.within(Allowance()) == questions
    assert questions.within(Allowance(5, 600, 25)) == Questions((333,), (), 20, 2, warm=True, every_slot=False)
