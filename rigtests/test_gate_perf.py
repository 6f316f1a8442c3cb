"""Speed: the candidate is not slower than the baseline."""

import pytest

from pytest_rig import speed

pytestmark = [pytest.mark.gate_perf, pytest.mark.launch(variants=["baseline", "candidate"], fresh=True)]


@pytest.mark.each("cell", lambda rig: rig.perf.gated_cells)
@pytest.mark.shares_boots
def test_no_slower_than_the_baseline(rig, judge, cell):
    """Prefill, decode and TTFT are each shown not to be worse by the margin."""
    judge(speed(rig, cell=cell))
