import json
import math
import runpy
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_rig.judge.ratio import ALPHA, Samples, Speed, boot_order, compare, look_alpha
from pytest_rig.outcomes import InputError

sim = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "ab_simulation.py")))


def noisy(ratio, wobble, pairs, higher_is_better=True):
    """Pairs whose ratio is alternately `wobble` above and below `ratio`."""
    candidate = [100 * ratio * math.exp(wobble * (-1) ** pair) for pair in range(pairs)]
    return Samples([100.0] * pairs, candidate, higher_is_better)


def judged(samples, **options):
    return compare({"m": samples}, **options).ratios["m"]


@pytest.mark.parametrize(
    ("machine", "runs"),
    [
        (sim.Machine(0.03), 4000),
        (sim.Machine(0.12), 4000),
        (sim.Machine(0.03, drift=True, outliers=True), 2000),
        (sim.Machine(0.12, drift=True, outliers=True), 2000),
        (sim.Machine(0.12, drift=True, outliers=True, metrics=5), 1500),
    ],
    ids=str,
)
def test_at_most_one_in_a_hundred_identical_builds_is_called_different(machine, runs):
    outcomes = sim.simulate(machine, 1.0, runs, seed=1)
    assert fmean(each.false_alarm for each in outcomes) <= 0.01
    assert fmean(each.covered for each in outcomes) >= 0.99


@pytest.mark.parametrize(("loss", "pairs", "goal"), [(0.33, 4, 0.95), (0.05, 16, 0.90)])
def test_losses_are_found_in_time(loss, pairs, goal):
    outcomes = sim.simulate(sim.Machine(0.03), 1 - loss, 4000, seed=1)
    assert sim.share(outcomes, Speed.SLOWER, within=pairs) >= goal


@pytest.mark.parametrize("noise", [0.01, 0.03])
def test_a_loss_at_the_margin_rarely_passes(noise):
    assert sim.share(sim.simulate(sim.Machine(noise), 0.95, 2000, seed=1), Speed.EQUIVALENT) <= 0.0075


@pytest.mark.parametrize("final", [2, 3, 4, 5, 16, 200])
def test_the_looks_spend_exactly_alpha_wherever_they_end(final):
    assert sum(map(look_alpha, range(final))) + look_alpha(final, last=True) == pytest.approx(ALPHA)


def test_the_interval_is_students():
    from scipy.stats import ttest_rel

    old, new = [100, 104, 97, 101, 99], [91, 92, 90, 88, 93]
    test = ttest_rel([math.log(value) for value in new], [math.log(value) for value in old])
    expected = test.confidence_interval(1 - look_alpha(5) / 3)
    result = judged(Samples(old, new), family=3)
    assert (result.low, result.high) == pytest.approx((math.exp(expected.low), math.exp(expected.high)))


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
    result = compare({"m": noisy(ratio, 0.005, 4, higher_is_better)})
    assert (result.ratios["m"].verdict, result.stop) == (verdict, True)
    assert result.ratios["m"].ratio == pytest.approx(ratio)


def test_a_certain_loss_within_the_margin_is_equivalent():
    result = judged(noisy(0.97, 0.001, 4))
    assert result.high < 1
    assert result.verdict is Speed.EQUIVALENT
    assert judged(noisy(0.97, 0.001, 4), margin=0.02).verdict is Speed.SLOWER


def test_a_small_loss_gets_the_boots_to_prove_itself_small():
    early = compare({"m": noisy(0.965, 0.004, 4)})
    assert (early.ratios["m"].verdict, early.stop) == (Speed.SLOWER, False)
    assert judged(noisy(0.965, 0.004, 8)).verdict is Speed.EQUIVALENT


def test_the_forecast_of_boots_comes_true():
    first = judged(noisy(0.9, 0.2, 16))
    assert first.verdict is Speed.INCONCLUSIVE
    assert f"about {first.more_boots} more boots" in str(first)
    pairs = 16 + first.more_boots // 2
    assert judged(noisy(0.9, 0.2, pairs + pairs % 2), max_pairs=pairs + pairs % 2).verdict is Speed.SLOWER


def test_when_to_stop():
    loss, same, unclear = noisy(0.6, 0.01, 4), noisy(1, 0.001, 4), noisy(1, 0.2, 4)
    assert not compare({"a": same, "b": unclear}).stop
    assert compare({"a": same, "b": unclear}, last=True).stop
    assert compare({"a": same, "b": unclear}, max_pairs=4).stop
    assert compare({"a": loss, "b": unclear}).stop
    assert not compare({"a": loss, "b": unclear}, stop_at_loss=False).stop


def test_more_metrics_widen_the_interval_and_the_last_look_narrows_it():
    samples = noisy(1, 0.03, 6)
    assert compare({"a": samples, "b": samples}).ratios["a"] == judged(samples, family=2)
    assert judged(samples, family=2).low < judged(samples).low < judged(samples, last=True).low


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("baseline", "candidate", "reason"),
    [
        ([], [], "too few"),
        ([100], [10], "too few"),
        ([100] * 6, [100] * 6, "very same ratio"),
        ([10, 20, 30, 70], [11, 22, 33, 77], "very same ratio"),
        ([100, 101, 99, 100], [100, 100, 101], "do not pair up"),
        *(([100, 101, 99, 100], [100, 100, 101, bad], "candidate") for bad in (0, -1, math.nan, math.inf)),
        ([100, 101, 99, 0], [100, 100, 101, 100], "baseline"),
    ],
)
def test_unusable_samples_give_no_verdict(baseline, candidate, reason, last):
    result = judged(Samples(baseline, candidate), last=last)
    assert (result.verdict, result.low, result.high) == (Speed.INCONCLUSIVE, None, None)
    assert reason in str(result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"margin": 5}, "margin"),
        ({"margin": math.nan}, "margin"),
        ({"max_pairs": 1}, "at least 2"),
        ({"max_pairs": 3}, "at most 3"),
        ({"family": 0}, "family"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        judged(noisy(1, 0.01, 4), **options)


def test_nothing_to_compare_is_refused():
    with pytest.raises(InputError, match="at least one metric"):
        compare({})


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.floats(min_value=0), st.floats(min_value=0)), max_size=16), st.booleans())
def test_any_numbers_give_a_result_that_fits_in_json(pairs, last):
    result = judged(Samples([old for old, _ in pairs], [new for _, new in pairs]), last=last)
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
