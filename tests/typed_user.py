"""A user's file with every fixture and export, for mypy. It is never run."""

from pathlib import Path
from typing import assert_type

from pytest_rig import (
    Bar,
    Cause,
    Comparison,
    Finding,
    InputError,
    Judge,
    Launch,
    Log,
    Measure,
    Metric,
    NotApplicable,
    Reply,
    RequestFailed,
    Result,
    Rig,
    RigConfig,
    RigFault,
    RunRecord,
    SafetyFloor,
    Server,
    TestRecord,
    Verdict,
    Worker,
    against_the_baseline,
    agent_session,
    answers_at_depth,
    anthropic_messages,
    api_key_enforced,
    at_least,
    at_most,
    attention_modes,
    bad_requests,
    build_identity,
    chat_endings,
    chat_logprobs,
    chat_streaming,
    compare,
    composition,
    concurrent_answers,
    cost,
    embeddings,
    feature_evidence,
    hang_ups,
    host_cache,
    images,
    independence,
    launch_mode,
    measures,
    multiturn,
    near,
    open_rig,
    openai_responses,
    own_tests,
    parity,
    plant,
    prefill,
    protected_paths,
    quality,
    read_record,
    recall,
    recited_messages,
    replay,
    reply_differences,
    required_tool_call,
    router_arguments,
    router_isolation,
    router_memory,
    router_routing,
    sampled_differences,
    sampling,
    sampling_settings,
    sanity,
    scenario,
    soak,
    speculation,
    speed,
    split_characters,
    state_parity,
    state_round_trip,
    structured_output,
    sweep,
    tensor_overrides,
    tool_requests,
)

measures(overrun=Measure("tokens", Cause.REQUEST_FAILED))


@scenario
def token_limit(server: Server, limit: int = 5) -> Result:
    reply = assert_type(server.complete("Count", n_predict=limit), Reply)
    return Result("The limit", {"overrun": Metric(reply.generated - limit)}, [Finding(None, "unsure")])


def test_scenarios(llama_server: Server, rpc_workers: list[Worker], judge: Judge, safety_floor: SafetyFloor) -> None:
    judge(token_limit(llama_server, limit=3), overrun=assert_type(at_most(0), Bar))
    judge(multiturn(llama_server, turns=2), prefill(llama_server), reuse=at_least("90%"), ttft=near(1, below=0.2))
    histories = plant(llama_server)
    judge(recall(llama_server, histories), answers_at_depth(llama_server, histories))
    judge(composition(llama_server), feature_evidence(llama_server), tensor_overrides(llama_server))
    judge(independence(llama_server), state_round_trip(llama_server), protected_paths(llama_server))
    assert "error" not in assert_type(rpc_workers[0].log, Log)
    assert safety_floor.free["host"] > 0
    try:
        llama_server.call("/absent")
    except RequestFailed as error:
        assert_type(error.status, int | None)


def test_experiments(rig: Rig, judge: Judge) -> None:
    config = assert_type(rig.config, RigConfig)
    if not config.kv_types:
        raise NotApplicable("no pairs")
    judge(attention_modes(rig, config.kv_types[0]), build_identity(rig), own_tests(rig, "ops"), launch_mode(rig, "row"))
    judge(parity(rig, rig.plan(workers=[]), "candidate"), state_parity(rig), speed(rig, margin=0.03), quality(rig))
    judge(sampling_settings(rig.serve(rig.plan())))
    judge(router_arguments(rig.serve(rig.plan())), router_isolation(rig), router_memory(rig), router_routing(rig))
    judge(sweep(rig), cost(rig), soak(rig, "5 min"), against_the_baseline(rig))


def test_api(llama_server: Server, rig: Rig, judge: Judge) -> None:
    assert_type(llama_server.openai.models.list().data[0].id, str)
    judge(api_key_enforced(llama_server), bad_requests(llama_server), chat_endings(llama_server))
    judge(chat_logprobs(llama_server), chat_streaming(llama_server), split_characters(llama_server))
    judge(anthropic_messages(llama_server), openai_responses(llama_server), required_tool_call(llama_server))
    judge(structured_output(llama_server), tool_requests(llama_server), sampling(llama_server))
    judge(agent_session(llama_server), hang_ups(llama_server), host_cache(llama_server))
    judge(concurrent_answers(llama_server), images(llama_server))
    judge(speculation(rig), embeddings(rig), recited_messages(rig), replay(rig))
    judge(reply_differences(rig), sampled_differences(rig))


def pytest_rig_before_boot(launch: Launch) -> None:
    print(launch.variant)


def test_comparison(rig: Rig, judge: Judge) -> None:
    slots = Comparison(lambda server, _: server.slots, lambda old, new: Result(f"{old} and {new} slots"))
    judge(*compare(rig, slots))


def pytest_rig_test_judged(test: TestRecord) -> None:
    print(test.verdict is Verdict.PASS)


def script() -> RunRecord:
    try:
        with open_rig("local") as rig, rig.launch(args="-c 1024") as server:
            rig.judge(sanity(server))
    except (InputError, RigFault) as error:
        print(error)
    return read_record(Path("rig-runs/last"))
