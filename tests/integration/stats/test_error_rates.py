"""The speed statistics over many simulated comparisons, which take too long for a unit test."""

import math
import random
import runpy
from collections import Counter
from statistics import median
from types import SimpleNamespace

import pytest
from support import REPOSITORY

from pytest_rig.stats.ratio import Speed, Terms, judge_ratio
from pytest_rig.stats.sequential import Race, Track

sim = SimpleNamespace(**runpy.run_path(str(REPOSITORY / "benchmarks" / "ab_simulation.py")))


def judged(logs, higher_is_better=True, last=False, **terms):
    return judge_ratio(logs, Terms(**terms), higher_is_better=higher_is_better, last=last)


def until_settled(draw, **terms):
    logs = [draw()]
    while not (ratio := judged(logs, max_pairs=16, **terms)).settled and len(logs) < 16:
        logs.append(draw())
    return ratio.verdict


@pytest.mark.parametrize(("noise", "outliers"), [(0.01, 0), (0.01, 0.1), (0.04, 0.1)])
def test_at_most_one_in_a_hundred_is_a_false_loss_or_a_false_pass(noise, outliers):
    rng = random.Random(1)

    def draw():
        return rng.gauss(0, noise) + (rng.random() < outliers) * rng.choice([-1, 1]) * rng.uniform(0.2, 0.7)

    same = Counter(until_settled(draw) for _ in range(1500))
    at_the_margin = Counter(until_settled(lambda: math.log(0.95) + draw()) for _ in range(1500))
    assert same[Speed.SLOWER] <= 15
    assert at_the_margin[Speed.EQUIVALENT] + at_the_margin[Speed.FASTER] <= 15


@pytest.mark.parametrize("rig", [*sim.RIGS[:2], sim.RIGS[4]], ids=str)
def test_a_race_passes_equal_builds_and_finds_a_loss_of_a_tenth(rig):
    assert sim.share(sim.simulate(rig, [1.0] * 3, 60, seed=1), "pass") >= 0.9
    assert sim.share(sim.simulate(rig, [0.9, 1.0, 1.0], 60, seed=1), Speed.SLOWER) >= 0.9


def test_a_release_passes_a_quiet_slow_rig_on_four_boots_and_refuses_a_loss_of_a_fifth():
    quiet = sim.RELEASE_RIGS[len(sim.RIGS)]
    same = sim.simulate(quiet, [1.0] * 6, 50, 1, sim.run_release)
    assert (sim.share(same, "pass"), median(each.boots for each in same)) == (1, 4)
    assert sim.share(sim.simulate(quiet, [0.8] + [1.0] * 5, 50, 1, sim.run_release), Speed.SLOWER) == 1


# With lucky boots both rates are near 0.8%, and it takes many runs to tell that from 1%.
@pytest.mark.parametrize(("rig", "runs"), [(sim.RELEASE_RIGS[5], 1500), (sim.RELEASE_RIGS[7], 10_000)], ids=str)
def test_with_few_boots_at_most_one_in_a_hundred_is_a_false_loss_or_a_false_pass(rig, runs):
    assert sim.share(sim.simulate(rig, [0.85], runs, 1, sim.run_release), "pass") <= 0.01
    assert sim.share(sim.simulate(rig, [1.0] * 3, runs, 1, sim.run_release), Speed.SLOWER) <= 0.01


def test_on_an_unsteady_host_pairs_side_by_side_decide_sooner_and_err_no_more():
    in_turn, together = sim.RELEASE_RIGS[-2:]
    boots = [
        [each.boots for each in sim.simulate(rig, [1.0] * 6, 60, 1, sim.run_release)] for rig in (in_turn, together)
    ]
    assert median(boots[1]) < median(boots[0])
    assert sim.share(sim.simulate(together, [0.85], 1000, 1, sim.run_release), "pass") <= 0.01


def test_slow_requests_that_a_typical_ratio_leaves_out_fail_a_race():
    outcomes = sim.simulate(sim.RIGS[0], [1.0] * 3, 20, seed=1, fault=sim.Fault(requests=0.1))
    assert sim.share(outcomes, Speed.SLOWER) >= 0.9


def test_one_bad_boot_in_twenty_does_not_double_the_time():
    clean, with_outliers = (sim.simulate(rig, [1.0] * 3, 100, seed=1) for rig in sim.RIGS[:2])
    assert median(each.seconds for each in with_outliers) < 2 * median(each.seconds for each in clean)


def test_boots_of_two_speeds_get_the_many_pairs_that_they_need():
    lucky = next(rig for rig in sim.RIGS if rig.luck)
    assert sim.share(sim.simulate(lucky, [1.0], 30, seed=1), "pass") >= 0.9


@pytest.mark.parametrize("bad_boots", [0, 0.02])
def test_noise_is_told_apart_into_that_of_rounds_and_that_of_boots(bad_boots):
    race, rng = Race({"a": (track := Track("a"))}, Terms(margin=1e-4, max_pairs=999), 1e9, repeats=20), random.Random(0)
    for _ in range(400):
        bias = rng.gauss(0, 0.1) + (rng.random() < bad_boots)
        race.add({"a": [rng.gauss(bias, 0.2) for _ in range(20)]}, {"a": 1}, 2)
    assert track.noise(unit=1) == pytest.approx((0.2**2, 0.1**2), rel=0.35)
