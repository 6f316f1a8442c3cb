"""Promotion: the candidate can take the baseline's place, and production is well afterwards."""

import pytest

from pytest_rig import parity, sanity, speed

pytestmark = [pytest.mark.gate_promote, pytest.mark.launch(cell_if_defined="promote")]
both_builds = pytest.mark.launch(variants=["baseline", "candidate"])


@both_builds
def test_cold_and_warm_answers_equal_the_baselines(rig, judge):
    """TTFT, prefill, decode and the outputs of both are recorded. A rank that falls under its floor ends the test."""
    judge(parity(rig, warm=True))


@both_builds
def test_answers_equal_the_baselines_at_every_length(rig, judge):
    judge(parity(rig, lengths=rig.sizes.lengths))


@both_builds
@pytest.mark.requires(setting="perf.in_cells")
def test_the_candidate_is_not_slower(rig, judge):
    judge(speed(rig, "baseline", ["candidate"]))


@pytest.mark.requires("production")
def test_production_is_back_and_sane(rig, judge):
    """This runs last of all: it ends our launch and restores production."""
    with rig.production() as production:
        judge(sanity(production), **rig.config.production.bars)
