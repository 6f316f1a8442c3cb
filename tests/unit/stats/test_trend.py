"""Steps and drift in a metric's history."""

import math
import random

import pytest

from pytest_rig.core.outcomes import InputError
from pytest_rig.stats.trend import MIN_RUNS, shifts


def history(levels, noise=0.01, seed=0, outliers=0.0):
    rng = random.Random(seed)
    return [level * rng.lognormvariate(0, noise) * (0.6 if rng.random() < outliers else 1) for level in levels]


def test_a_step_has_its_place_and_size():
    (step,) = shifts(history([645] * 12 + [432] * 8))
    assert (step.kind, step.start, step.end) == ("step", 11, 12)
    assert step.change == pytest.approx(-0.33, abs=0.01)
    assert "at run 13" in str(step)


def test_a_regression_and_its_fix_are_two_steps():
    found = shifts(history([100] * 10 + [80] * 5 + [100] * 10))
    assert [(each.kind, each.end, each.change > 0) for each in found] == [("step", 10, False), ("step", 15, True)]


def test_drift_too_slow_for_any_two_runs_to_show():
    (drift,) = shifts(history([100 - 0.25 * run for run in range(41)]))
    assert (drift.kind, drift.start, drift.end) == ("drift", 0, 40)
    assert drift.change == pytest.approx(-0.10, abs=0.015)


def test_drift_that_sets_in_late_is_no_step():
    (drift,) = shifts(history([100] * 30 + [100 - 0.6 * run for run in range(30)]))
    assert drift.kind == "drift"
    assert drift.start == pytest.approx(30, abs=5)


def test_gaps_keep_their_places():
    (step,) = shifts([None, *history([100] * 8), math.nan, math.inf, *history([50] * 8)])
    assert (step.start, step.end) == (8, 11)


def test_a_count_that_leaves_zero():
    (step,) = shifts([0] * 8 + [4] * 4)
    assert (step.end, step.before, step.after, step.change) == (8, 0, 4, None)
    assert str(step) == "step at run 9 (0 to 4)"


def test_small_changes_are_flagged_only_on_request():
    exact = [100.0] * 10 + [101.0] * 10
    assert shifts(exact) == []
    assert [each.end for each in shifts(exact, min_change=0.005)] == [10]
    with pytest.raises(InputError, match="smallest change"):
        shifts(exact, min_change=-1)


@pytest.mark.parametrize(
    "values",
    [
        [],
        [0] * 20,
        [math.nan] * 20,
        [100] * 4 + [50] * (MIN_RUNS - 5),
        history([100] * 10 + [50] + [100] * 10),
        history([100] * 10 + [50, 50] + [100] * 10),
        history([100] * 20 + [50]),
    ],
    ids=["empty", "zeros", "unmeasured", "short", "odd run", "two odd runs", "odd last run"],
)
def test_nothing_to_flag(values):
    assert shifts(values) == []
