"""Verdicts on a ratio, and the planning of pairs."""

import json
import math
import random
from collections import Counter
from dataclasses import asdict

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pytest_rig.stats.ratio import ALPHA, Speed, Terms, boot_order, judge_ratio, look_alpha
from pytest_rig.stats.sequential import Race, Track, log_ratios


def noisy(ratio, wobble, pairs):
    """Pairs whose ratio is alternately `wobble` above and below `ratio`."""
    return [math.log(ratio) + wobble * (-1) ** pair for pair in range(pairs)]


def judged(logs, higher_is_better=True, last=False, **terms):
    return judge_ratio(logs, Terms(**terms), higher_is_better=higher_is_better, last=last)


def planned(boots, bias, jitters, budget=1e6):
    """The rounds of each request in the pair after the fourth."""
    race, rng = Race({str(n): Track(n) for n in range(len(jitters))}, Terms(margin=0.02), budget), random.Random(0)
    for pair in range(4):
        logs = {str(n): [rng.gauss(bias * (-1) ** pair, each) for _ in range(20)] for n, each in enumerate(jitters)}
        race.add(logs, dict.fromkeys(range(len(jitters)), 2.0), boots + 2 * len(jitters))
    return [next(count for count in range(999) if race.has_enough(n, count, 0, 0, 0)) for n in range(len(jitters))]


def test_rounds_go_where_they_narrow_the_interval_most():
    quiet, loud = planned(5, 0.01, [0.02, 0.1])
    assert loud > 5 * quiet
    assert planned(180, 0.01, [0.1])[0] > 3 * planned(1, 0.01, [0.1])[0]  # dear boots
    assert planned(5, 0.01, [0.1])[0] > 3 * planned(5, 0.2, [0.1])[0]  # noise that only boots average out


def test_a_decided_metric_is_sampled_no_further_and_a_loss_ends_the_race():
    def raced(ratio, **options):
        race = Race({"a": Track("a"), "b": Track("b")}, Terms(), 1e6, **options)
        for a, b in zip(noisy(ratio, 0.001, 3), noisy(1, 0.2, 3), strict=True):
            race.add({"a": [a], "b": [b]}, {"a": 1, "b": 1}, 3)
        return race.requests, race.is_over

    assert [raced(1), raced(0.6), raced(0.6, ends_at_a_loss=False)] == [(["b"], False), (["b"], True), (["b"], False)]


@pytest.mark.parametrize("final", [2, 4, 8, 48, 200])
def test_the_looks_together_err_in_at_most_one_run_in_a_hundred_wherever_they_end(final):
    draws, erred = numpy.random.default_rng(0).standard_normal((40000, final)), False
    sums, squares = draws.cumsum(axis=1), (draws**2).cumsum(axis=1)
    for n in range(2, final + 1):
        mean = sums[:, n - 1] / n
        t = mean / numpy.sqrt((squares[:, n - 1] / n - mean**2) / (n - 1))
        erred |= t > stats.t.isf(look_alpha(n, last=n == final), n - 1)
    assert ALPHA / 2 < erred.mean() < 0.01


def test_the_bounds_are_students_and_only_that_of_a_loss_is_shared_among_metrics():
    logs = log_ratios([100, 104, 97, 101], [91, 92, 90, 88])
    low = stats.ttest_1samp(logs, 0, alternative="greater").confidence_interval(1 - look_alpha(4)).low
    high = stats.ttest_1samp(logs, 0, alternative="less").confidence_interval(1 - look_alpha(4) / 3).high
    result = judged(logs, family=3)
    assert (result.low, result.high) == pytest.approx((math.exp(low), math.exp(high)))


@pytest.mark.parametrize(
    ("ratio", "higher_is_better", "verdict"),
    [
        (0.67, True, Speed.SLOWER),
        (0.67, False, Speed.FASTER),
        (1.5, True, Speed.FASTER),
        (1.5, False, Speed.SLOWER),
        (1.0, True, Speed.EQUIVALENT),
    ],
)
def test_verdicts(ratio, higher_is_better, verdict):
    result = judged(noisy(ratio, 0.005, 4), higher_is_better)
    assert (result.verdict, result.settled, result.ratio) == (verdict, True, pytest.approx(ratio))


def test_what_might_be_faster_passes_once_it_is_not_worse():
    result = judged(noisy(1.03, 0.01, 4))
    assert (result.verdict, result.settled, result.low < 1, result.high > 1.05) == (Speed.EQUIVALENT, True, True, True)


def test_a_bad_boot_is_set_aside_but_many_are_not():
    assert judged([*noisy(1, 0.005, 7), -0.5]).verdict is Speed.EQUIVALENT
    assert judged([*noisy(1, 0.005, 6), -0.5, -0.5]).verdict is Speed.INCONCLUSIVE


def test_a_certain_loss_within_the_margin_is_equivalent():
    result = judged(noisy(0.97, 0.001, 4))
    assert result.high < 1
    assert result.verdict is Speed.EQUIVALENT
    assert judged(noisy(0.97, 0.001, 4), margin=0.02).verdict is Speed.SLOWER


def test_a_small_loss_gets_the_boots_to_prove_itself_small():
    early = judged(noisy(0.965, 0.004, 4))
    assert (early.verdict, early.settled) == (Speed.SLOWER, False)
    assert judged(noisy(0.965, 0.004, 8)).verdict is Speed.EQUIVALENT


def test_the_forecast_of_boots_comes_true():
    first = judged(noisy(0.9, 0.2, 16))
    assert first.verdict is Speed.INCONCLUSIVE
    assert f"about {first.more_boots} more boots" in str(first)
    pairs = 16 + first.more_boots // 2
    assert judged(noisy(0.9, 0.2, pairs + pairs % 2), max_pairs=999).verdict is Speed.SLOWER


def test_the_last_look_narrows_the_interval():
    assert judged(noisy(1, 0.03, 6)).low < judged(noisy(1, 0.03, 6), last=True).low


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("baseline", "candidate", "reason"),
    [
        ([], [], "too few"),
        ([100], [10], "too few"),
        ([100, 100], [90, 110], "too few"),
        ([100] * 6, [100] * 6, "very same ratio"),
        ([10, 20, 30, 70], [11, 22, 33, 77], "very same ratio"),
        *(([100, 101, 99, 100], [100, 100, 101, bad], "no positive number") for bad in (0, -1, math.nan, math.inf)),
        ([100, 101, 99, 0], [100, 100, 101, 100], "no positive number"),
    ],
)
def test_unusable_samples_give_no_verdict(baseline, candidate, reason, last):
    result = judged(log_ratios(baseline, candidate), last=last)
    assert (result.verdict, result.low, result.high) == (Speed.INCONCLUSIVE, None, None)
    assert reason in str(result)


@given(st.lists(st.tuples(st.floats(min_value=0), st.floats(min_value=0)), max_size=16), st.booleans())
def test_any_numbers_give_a_result_that_fits_in_json(pairs, last):
    result = judged(log_ratios([old for old, _ in pairs], [new for _, new in pairs]), last=last)
    json.dumps(asdict(result), allow_nan=False)
    assert result.verdict is Speed.INCONCLUSIVE if result.low is None else result.low <= result.ratio <= result.high


def test_two_variants_take_turns():
    assert ["".join(boot_order(pair, "AB")) for pair in range(5)] == ["AB", "BA", "BA", "AB", "AB"]


@pytest.mark.parametrize("variants", ["AB", "ABC", "ABCDE"])
def test_the_order_is_balanced(variants):
    orders = [boot_order(pair, variants) for pair in range(2 * len(variants))]
    places = Counter(place for order in orders for place in enumerate(order))
    assert list(places.values()) == [2] * len(variants) ** 2
    for first, second in zip(orders[::2], orders[1::2], strict=True):
        assert {first.index(each) + second.index(each) for each in variants} == {len(variants) - 1}
