"""Saving and restoring a slot of the real server."""

from pytest_rig import (
    state_round_trip,
)


def test_a_restored_slot_goes_on_as_before(bench):
    b = bench('model = "builtin:tiny-hybrid"')
    run = state_round_trip(b.serve())
    b.judge(run)
    assert (run["restored_tokens"], run["restore_drift"]) == (96, 0)
