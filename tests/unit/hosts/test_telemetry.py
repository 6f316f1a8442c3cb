"""Folding samples into figures."""

import random

from pytest_rig.hosts.telemetry import Trace, Window


def test_twelve_hours_of_samples_stay_bounded_and_keep_every_minimum():
    rng, trace, window = random.Random(0), Trace(), Window({})
    values = [rng.uniform(5000, 9000) for _ in range(12 * 3600)]
    dips = {hour * 3600 + 77: 100.0 + hour for hour in range(12)}
    for second, value in enumerate(values):
        trace.add(second, dips.get(second, value))
        window.add_device("gpu0", second, {"least": dips.get(second, value) * 2**20, "total": 2**34, "floor": 0})
    assert len(trace.points) <= 512
    assert set(dips.items()) <= set(trace.points)
    assert window.metrics()["least_free_mib[gpu0]"].value == 100
