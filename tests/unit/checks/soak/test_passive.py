"""The comparison of what two boots have gained, fed with plain data."""

import pytest

from pytest_rig.checks.soak.leaks import Resource
from pytest_rig.checks.soak.passive import Gain, compare_gains

CARD = Resource("gpu0", "server or w1", "gpu0")


def gain(mib, rounds=(), **more):
    return Gain(200, {CARD: mib}, allowed_mib=16, rounds=[{CARD: rate} for rate in rounds], **more)


def found(old, new):
    return [(finding.cause, finding.key) for finding in compare_gains(old, new).findings]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        pytest.param(gain(100), gain(500, [2, 2, 2]), [("memory-growth", "growth[server or w1 gpu0]")], id="a leak"),
        pytest.param(gain(500), gain(550), [], id="both grow"),
        pytest.param(gain(100), gain(500, [2, 0]), [], id="a pool that fills"),
        pytest.param(gain(100), gain(500, [0.1]), [], id="too little to explain the difference"),
        pytest.param(gain(100, shared_cards={"gpu0"}), gain(500), [], id="another process's"),
        pytest.param(Gain(0, {}, 0), gain(0), [(None, "growth-not-read")], id="no second reading"),
    ],
)
def test_only_growth_that_the_baseline_lacks_and_that_goes_on_is_a_leak(old, new, expected):
    assert found(old, new) == expected
