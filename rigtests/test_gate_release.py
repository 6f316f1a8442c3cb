"""Release: `--rig-gate=gate_release` runs every gate that applies, and says whether to deploy the candidate."""

import pytest

from pytest_rig import against_the_baseline

pytestmark = [pytest.mark.gate_release, pytest.mark.requires("ownership", "baseline")]


@pytest.mark.rehearsed(repeat=True)
def test_the_candidate_can_do_all_that_the_baseline_can(rig, judge):
    """What the candidate skipped, the baseline skips too. What only the baseline fails is listed as mended."""
    judge(against_the_baseline(rig))
