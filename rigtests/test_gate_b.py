"""Gate B: what runs is the build that was meant."""

import pytest

from pytest_rig import build_identity, own_tests, parity

pytestmark = [pytest.mark.gate_b, pytest.mark.requires("ownership"), pytest.mark.launch(cell_if_defined="quick")]


@pytest.mark.launch(variants=["baseline", "control"])
def test_with_its_feature_off_the_candidate_is_the_baseline(rig, judge):
    """The control's output equals the baseline's, byte for byte."""
    judge(parity(rig, "baseline", "control"))


@pytest.mark.smoke
@pytest.mark.launch(variants="all", any_boot=True)
def test_every_rank_runs_the_declared_build(rig, judge):
    """One build on like hosts, of the declared commit, with the required symbols and environment."""
    judge(build_identity(rig))


@pytest.mark.each("command", lambda rig: list(rig.build.commands), reason="the rig sets no build.commands")
def test_the_builds_own_tests_pass(rig, judge, command):
    """They exit with 0, and more than none of them ran."""
    judge(own_tests(rig, command))
