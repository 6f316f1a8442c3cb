"""Gate G: the change leaves the model's state alone, the recurrent part above all."""

import pytest

from pytest_rig import independence, parity, protected_paths, state_parity, state_round_trip

pytestmark = [pytest.mark.gate_g, pytest.mark.requires("ownership"), pytest.mark.launch(cell_if_defined="hybrid")]


@pytest.mark.launch(variants=["baseline", "candidate"], fresh=True)
@pytest.mark.shares_boots
def test_saved_state_equals_the_baselines(rig, judge):
    """At lengths on both sides of every chunk boundary."""
    judge(state_parity(rig))


@pytest.mark.requires(setting="state.protected_paths")
def test_the_diff_touches_no_protected_path(llama_server, judge):
    judge(protected_paths(llama_server))


@pytest.mark.rehearsed(repeat=True)
def test_a_restored_slot_continues_as_it_would_have(llama_server, judge):
    judge(state_round_trip(llama_server))


@pytest.mark.rehearsed(repeat=True)
def test_an_answer_is_independent_of_earlier_requests(llama_server, judge):
    """Over seeded sequences of short, long, repeated and edited prompts."""
    judge(independence(llama_server))


@pytest.mark.launch(variants=["baseline", "candidate"])
@pytest.mark.shares_boots
def test_output_equals_the_baselines_at_every_length(rig, judge):
    judge(parity(rig, lengths=rig.sizes.lengths, deep=True))
