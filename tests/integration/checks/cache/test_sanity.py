"""The sanity check on the real server."""

from support import ending

from pytest_rig import (
    Cause,
    at_least,
    sanity,
)


def test_sanity_reports_reuse_and_holds_the_probe_to_its_reference(bench):
    b = bench()
    run = sanity(b.serve())
    b.judge(run, reuse=at_least("99%"))
    assert ending(b.judge, run, probe_prefill_rate=at_least(1e9)).cause is Cause.SLOWER
