"""Costs: the candidate needs no more traffic, graphs or memory than the baseline. They are counted, not timed."""

import pytest

from pytest_rig import cost

pytestmark = [
    pytest.mark.gate_cost,
    pytest.mark.launch(cell_if_defined="quick", variants=["baseline", "candidate"], fresh=True),
]


@pytest.mark.shares_boots
def test_no_costlier_than_the_baseline(rig, judge):
    """RPC round trips and bytes for each worker, graph splits and reuse, buffers for each device, and peak memory."""
    judge(cost(rig))
