"""Promotion: the candidate can take the baseline's place, and production is well afterwards."""

import pytest

from pytest_rig import parity, sanity, speed

pytestmark = [pytest.mark.gate_promote, pytest.mark.launch(cell_if_defined="promote")]


@pytest.mark.launch(variants=["baseline", "candidate"])
@pytest.mark.shares_boots
def test_answers_equal_the_baselines_cold_warm_and_at_every_length(rig, judge):
    """TTFT, prefill, decode and the outputs of both are recorded. A rank that falls under its floor ends the test."""
    judge(parity(rig, warm=True, cold_lengths=rig.sizes.lengths))


@pytest.mark.launch(variants=["baseline", "candidate"], fresh=True)
@pytest.mark.requires(setting="perf.in_cells")
@pytest.mark.shares_boots
def test_the_candidate_is_not_slower(rig, judge):
    judge(speed(rig, "baseline", ["candidate"]))


@pytest.mark.requires("production")
def test_production_is_back_and_sane(rig, judge):
    """This runs last of all: it ends our launch and restores production."""
    with rig.production() as production:
        judge(sanity(production), **rig.config.production.bars)
