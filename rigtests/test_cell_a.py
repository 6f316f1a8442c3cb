"""Cell A: switching the feature on changes nothing."""

import pytest

from pytest_rig import at_least, parity, speed

pytestmark = [pytest.mark.cell_a, pytest.mark.launch(cell="a", variants=["control", "candidate"])]


def test_feature_off_and_on_are_byte_identical(rig, judge):
    """In every loop and on every slot, the last slot first; cold against cold and warm against warm."""
    run = parity(rig, "control", "candidate", loops=rig.sizes.loops, warm=True, every_slot=True)
    judge(run, prefill_ratio=at_least(0.95, gating=False))


@pytest.mark.launch(fresh=True)
@pytest.mark.requires(setting="perf.in_cells")
def test_prefill_stays_within_the_margin(rig, judge):
    """One boot a side cannot show that; this takes as many as the interval needs."""
    judge(speed(rig, "control", ["candidate"], metrics=["prefill"]))
