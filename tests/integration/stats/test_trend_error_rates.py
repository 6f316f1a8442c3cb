"""Trends in many simulated histories, which take too long for a unit test."""

import random
from statistics import fmean

import pytest

from pytest_rig.stats.trend import shifts


def history(levels, noise=0.01, seed=0, outliers=0.0):
    rng = random.Random(seed)
    return [level * rng.lognormvariate(0, noise) * (0.6 if rng.random() < outliers else 1) for level in levels]


@pytest.mark.parametrize(("noise", "outliers", "runs"), [(0.03, 0, 12), (0.12, 0, 30), (0.03, 0.05, 30)])
def test_noise_is_rarely_flagged(noise, outliers, runs):
    assert fmean(bool(shifts(history([100] * runs, noise, seed, outliers))) for seed in range(400)) <= 0.015


@pytest.mark.parametrize(
    ("kind", "levels"), [("step", [100] * 15 + [90] * 15), ("drift", [100 - run / 2 for run in range(30)])]
)
def test_changes_are_found_and_named_through_noise(kind, levels):
    found = [[each.kind for each in shifts(history(levels, 0.03, seed))] for seed in range(200)]
    assert fmean(map(bool, found)) >= 0.97
    assert fmean(kinds == [kind] for kinds in found) >= 0.85
