"""Rates from the times of replies."""

import pytest

from pytest_rig import Reply
from pytest_rig.checks.speed.samples import Sample, SpeedCase
from pytest_rig.checks.speed.workload import _read_clocks


def test_streams_that_barely_overlap_are_not_faster_for_it():
    def rate(*starts):
        sample, case = Sample(0), SpeedCase("decode", 11, streams=2)
        replies = [Reply(timings={"predicted_n": 11}, arrivals=[start, start + 1]) for start in starts]
        _read_clocks(sample, case, replies)
        return sample[case]

    assert (rate(0, 0), rate(0, 0.99)) == (20, pytest.approx(10, rel=0.01))
