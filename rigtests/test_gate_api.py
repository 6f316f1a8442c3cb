"""The API: what chat front ends and coding agents send gets the right answer."""

import pytest

from pytest_rig import (
    agent_session,
    anthropic_messages,
    api_key_enforced,
    bad_requests,
    chat_endings,
    chat_logprobs,
    chat_streaming,
    concurrent_answers,
    embeddings,
    hang_ups,
    host_cache,
    images,
    openai_responses,
    recited_messages,
    replay,
    required_tool_call,
    sampling,
    sampling_settings,
    speculation,
    split_characters,
    structured_output,
    tool_requests,
)

pytestmark = [pytest.mark.gate_api, pytest.mark.launch(cell_if_defined="quick", variants=["candidate"])]


@pytest.mark.smoke
@pytest.mark.rehearsed(repeat=True)
def test_a_stream_equals_the_unstreamed_answer(llama_server, judge):
    """With the right usage and finish_reason in both."""
    judge(chat_streaming(llama_server))


@pytest.mark.rehearsed
def test_a_reply_ends_where_it_should(llama_server, judge):
    """At the model's own end, and at stop strings within and across tokens."""
    judge(chat_endings(llama_server))


@pytest.mark.rehearsed
def test_logprobs_are_probabilities(llama_server, judge):
    judge(chat_logprobs(llama_server))


@pytest.mark.rehearsed(repeat=True)
def test_characters_that_span_tokens_arrive_whole(llama_server, judge):
    judge(split_characters(llama_server))


@pytest.mark.rehearsed
def test_bad_requests_are_refused_and_harm_nothing(llama_server, judge):
    judge(bad_requests(llama_server))


@pytest.mark.rehearsed
def test_the_api_key_is_enforced(llama_server, judge):
    judge(api_key_enforced(llama_server))


@pytest.mark.rehearsed
def test_anthropics_client_gets_the_same_answer(llama_server, judge):
    judge(anthropic_messages(llama_server))


@pytest.mark.rehearsed
def test_the_responses_endpoint_gives_the_same_answer(llama_server, judge):
    judge(openai_responses(llama_server))


@pytest.mark.smoke
@pytest.mark.rehearsed(repeat=True)
def test_tools_and_their_results_reach_the_prompt(llama_server, judge):
    judge(tool_requests(llama_server))


@pytest.mark.rehearsed(repeat=True)
def test_a_required_call_fits_its_schema(llama_server, judge):
    judge(required_tool_call(llama_server))


@pytest.mark.rehearsed
def test_schemas_and_grammars_hold(llama_server, judge):
    judge(structured_output(llama_server))


@pytest.mark.rehearsed
def test_sampling_does_what_it_is_told(llama_server, judge):
    """A seed repeats; top-k, top-p, min-p, a logit bias and penalties bind."""
    judge(sampling(llama_server))


@pytest.mark.rehearsed
def test_a_chat_gets_the_settings_that_a_completion_does(llama_server, judge):
    judge(sampling_settings(llama_server))


@pytest.mark.rehearsed(repeat=True)
def test_an_agents_session_reuses_its_cache(llama_server, judge):
    judge(agent_session(llama_server))


@pytest.mark.rehearsed(repeat=True)
def test_more_sessions_than_slots_come_back_unchanged(llama_server, judge):
    judge(host_cache(llama_server))


@pytest.mark.rehearsed
def test_a_client_that_hangs_up_frees_its_slot(llama_server, judge):
    judge(hang_ups(llama_server))


@pytest.mark.rehearsed(repeat=True)
def test_concurrency_changes_no_answer(llama_server, judge):
    judge(concurrent_answers(llama_server))


def test_images_reach_the_model_and_stay_apart(llama_server, judge):
    judge(images(llama_server))


@pytest.mark.smoke
@pytest.mark.shares_boots
def test_embeddings_and_ranks_are_the_same_in_a_batch_and_on_the_baseline(rig, judge):
    judge(embeddings(rig))


def test_speculation_changes_no_answer(rig, judge):
    """Drafts were really made and accepted."""
    judge(speculation(rig))


@pytest.mark.rehearsed
def test_tool_calls_and_reasoning_are_parsed_back_exactly(rig, judge):
    """A generated model recites what the launch's own chat template renders for them."""
    judge(recited_messages(rig))


@pytest.mark.requires(setting="replay")
@pytest.mark.launch(variants=["baseline", "candidate"])
def test_recorded_requests_are_answered_as_by_the_baseline(rig, judge):
    judge(replay(rig))
