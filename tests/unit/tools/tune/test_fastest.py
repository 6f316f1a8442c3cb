"""The choice of the fastest launch, among made-up ones whose true speeds are known."""

import math
import random

from pytest_rig.stats.ratio import Speed, Terms
from pytest_rig.tools.tune.fastest import confirm, screen


def contest(speeds, seed):
    rng, seen = random.Random(seed), []

    def sample(entrant, label):
        assert (entrant, label) not in seen
        seen.append((entrant, label))
        return speeds[entrant] and math.exp(rng.gauss(0, 0.04)) / speeds[entrant]

    winner = screen(0, range(1, len(speeds)), sample, 0.05)
    ratio = winner and confirm(0, winner, sample, Terms(max_pairs=24))
    return winner if ratio and ratio.verdict is Speed.FASTER else None, [entrant for entrant, _ in seen]


def test_a_planted_best_is_found_and_clear_losers_cost_two_boots():
    runs = [contest([1, 1, 0.3, 1.15, None, 1], seed) for seed in range(50)]
    assert sum(winner == 3 for winner, _ in runs) >= 45
    assert {(boots.count(2), boots.count(4)) for _, boots in runs} == {(2, 1)}


def test_one_slow_boot_does_not_drop_the_best():
    def sample(entrant, label):
        return 9 if (entrant, label) == (2, "round 1") else {0: 1, 1: 0.9, 2: 0.7}[entrant]

    assert screen(0, [1, 2], sample, 0.05) == 2


def test_the_luckiest_of_equals_is_no_gain():
    assert sum(contest([1] * 9, seed)[0] is not None for seed in range(100)) <= 5
