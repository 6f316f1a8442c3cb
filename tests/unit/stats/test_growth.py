"""Growth in made-up readings, as hours of traffic cannot be had here."""

import random

import pytest

from pytest_rig.stats.growth import growth

COUNTS = range(0, 3000, 30)


@pytest.mark.parametrize("seed", range(20))
def test_a_leak_is_told_from_noise_a_step_and_a_pool_that_fills(seed):
    rng = random.Random(seed)

    def fit(shape):
        return growth(COUNTS, [shape(count) + rng.gauss(0, 1000) for count in COUNTS])

    leak, level = fit(lambda count: 64 * count), fit(lambda count: 0)
    assert 32 < leak.low < leak.high < 96
    assert not leak.levels_off
    assert level.high < 16
    assert fit(lambda count: 200_000 * (count > 2000)).low < 0
    assert fit(lambda count: 64 * min(count, 900)).high < 16
    assert fit(lambda count: 400_000 * (1 - 0.999**count)).levels_off


def test_too_few_readings_give_no_rate():
    assert growth([], []) is None
    assert growth([10, 20, 30], [1, 2, 3]) is None
