"""Each scenario once, on any rig, with no cell needed. These are the smoke run, with one test each of B and R."""

import pytest

from pytest_rig import multiturn, parity, prefill, recall

pytestmark = [pytest.mark.smoke, pytest.mark.gate_scenarios, pytest.mark.launch(cell_if_defined="quick")]


@pytest.mark.requires("recall")
@pytest.mark.launch(cell_if_defined="chat")
def test_markers_are_recalled_from_the_cache(llama_server, judge):
    judge(recall(llama_server))


@pytest.mark.rehearsed(repeat=True)
def test_two_conversations_overlap(llama_server, judge):
    judge(multiturn(llama_server))


@pytest.mark.rehearsed(repeat=True)
def test_a_cold_prompt_is_prefilled_and_a_warm_one_reused(llama_server, judge):
    judge(prefill(llama_server))


@pytest.mark.launch(variants=["baseline", "candidate"])
@pytest.mark.shares_boots
def test_greedy_output_equals_the_baselines(rig, judge):
    judge(parity(rig))
