"""gate_api's checks pass on a real server, and fail when its traffic is tampered with on the way.

benchmarks/api_faults.py plants the like in llama.cpp's source.
"""

import base64
import contextlib
import inspect
import io
import json
import re
import subprocess
import threading

import pytest
from faults import FAKES, altered_model, encoder_model
from PIL import Image
from services import foreign_server
from support import REPOSITORY, ending

import pytest_rig
from pytest_rig import (
    Cause,
    InputError,
    NotApplicable,
    RequestFailed,
    embeddings,
    recited_messages,
    speculation,
)
from pytest_rig.checks.api import batching, sessions, structure
from pytest_rig.checks.api.answers import ask
from pytest_rig.checks.api.expect import Checker
from pytest_rig.checks.api.recital import recital
from pytest_rig.checks.api.structure import TOOLS
from pytest_rig.checks.api.transcripts import Transcript
from pytest_rig.llama import client as client_module
from pytest_rig.llama.client import Client
from pytest_rig.provision import scripted
from pytest_rig.runtime.allowance import Allowance

pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning:pytest_rig")

ALONE = 'workers = []\nunset = "-ts"\n'
HELLO = [{"role": "user", "content": "Hello"}]
ALL_CHECKS = re.findall(r"judge\((\w+)\(", (REPOSITORY / "rigtests" / "test_gate_api.py").read_text())
THINKS = f"--chat-template-file {FAKES}/reasoning.jinja"


@pytest.fixture
def tamper(monkeypatch):
    """`request` edits each body in place, and `reply` is a pattern with what replaces it."""

    def install(request=None, reply=None):
        relay = Client.relay

        def tampered(client, path, headers, data):
            if request and data.endswith(b"}"):
                request(body := json.loads(data))
                data = json.dumps(body).encode()
            answer = relay(client, path, headers, data)
            yield (head := next(answer))
            pieces = answer if "event-stream" in head[1] else [b"".join(answer)]  # a cut could hide the pattern
            yield from (re.sub(*reply, piece) if reply else piece for piece in pieces)

        monkeypatch.setattr(Client, "relay", tampered)

    return install


def drop(*keys):
    return {"request": lambda body: [body.pop(key, None) for key in keys]}


def force(**values):
    return {"request": lambda body: body.update(values)}


def swap(old, new):
    return {"reply": (old, new)}


def first_picture_only(body, seen=[]):  # noqa: B006
    parts = body["messages"][0]["content"]
    seen += [parts[0]] * (len(parts) > 1)
    parts[0] = seen[0] if len(parts) > 1 and "cache_prompt" not in body else parts[0]


def lose_the_start(body, asked=[]):  # noqa: B006
    """As a damaged cache would, from a session's third request on."""
    asked.append(body["messages"][0]["content"])
    if asked.count(asked[-1]) > 2:
        body["messages"][0]["content"] = asked[-1][::-1]


FAULTS = {
    "chat_streaming": [swap(b'"length"', b'"stop"'), swap(rb'"total_tokens":', b'"total_tokens":1'), swap(b'"delta":{"content":" ', b'"delta":{"content":"')],
    "chat_endings": [drop("stop"), swap(b'"finish_reason":"stop"', b'"finish_reason":"length"')],
    "chat_logprobs": [drop("logprobs", "top_logprobs"), swap(b'"logprob":-', b'"logprob":')],
    "split_characters": [swap("\u6f22".encode(), "\ufffd".encode())],
    "bad_requests": [drop("grammar")],
    "anthropic_messages": [swap(b':"max_tokens"', b':"end_turn"')],
    "openai_responses": [swap(b'"output_tokens":', b'"output_tokens":1')],
    "tool_requests": [drop("tools"), force(tool_choice="sometimes")],
    "required_tool_call": [drop("tool_choice"), swap(rb"count", b"amount")],
    "structured_output": [drop("response_format"), drop("grammar")],
    "sampling": [drop("seed"), force(top_k=40), force(top_p=1), force(min_p=0), drop("logit_bias"), drop("presence_penalty")],
    "sampling_settings": [{"request": lambda body: "messages" in body and body.pop("repeat_penalty", None)}, {"request": lambda body: "messages" in body and body.setdefault("typical_p", 0)}],
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_a_check_passes_and_catches_each_of_its_faults(bench, tamper, monkeypatch, name):
    server, check = bench(ALONE).serve(), getattr(pytest_rig, name)
    assert check(server).findings == []
    for fault in FAULTS[name]:
        with monkeypatch.context() as undo:
            undo.setattr(Client, "relay", Client.relay)
            tamper(**fault)
            assert {finding.cause for finding in check(server).findings} == {Cause.API_BROKEN}, fault


@pytest.mark.parametrize(
    ("name", "args", "fault", "cause"),
    [
        ("agent_session", "", force(cache_prompt=False), Cause.CACHE_NOT_REUSED),
        ("host_cache", "", force(cache_prompt=False), Cause.CACHE_NOT_REUSED),
        ("host_cache", "", {"request": lose_the_start, "reply": (b'"cache_n":', b'"cache_n":999')}, Cause.KV_LOST),
        ("images", "--mmproj builtin:tiny-projector", {"request": first_picture_only}, Cause.LEAK),
        (
            "images",
            "--mmproj builtin:tiny-projector",
            {"request": lambda body: body["messages"][0]["content"].__delitem__(slice(1, -1))},
            Cause.API_BROKEN,
        ),
    ],
)
def test_checks_of_the_cache(bench, tamper, name, args, fault, cause):
    server, check = bench(f'{ALONE}args = "{args}"').serve(), getattr(pytest_rig, name)
    assert check(server).findings == []
    tamper(**fault)
    assert [finding.cause for finding in check(server).findings] == [cause]


def test_a_bias_that_outlives_its_request(bench, tamper):
    last = {}

    def keep_the_bias(body):
        if "logit_bias" in body:
            last["logit_bias"] = body["logit_bias"]
        body.update(last)

    tamper(keep_the_bias)
    findings = pytest_rig.sampling(bench(ALONE).serve()).findings
    assert [finding.cause for finding in findings if finding.key.endswith("outlives-its-request")] == [Cause.LEAK]


@pytest.mark.parametrize("name", ["host_cache", "concurrent_answers", "agent_session"])
@pytest.mark.sampled(2)
def test_a_check_generates_less_within_an_allowance(bench, name):
    made = bench(ALONE)
    server = made.serve()
    generated = []
    for allowance in (Allowance(), Allowance(seconds=2, prefill_rate=600, decode_rate=25)):
        made.test.allowance, made.test.tokens = allowance, 0
        assert getattr(pytest_rig, name)(server).findings == []
        generated.append(made.test.tokens)
    assert generated[1] < generated[0]


def test_a_slot_that_works_on_for_nobody(bench, monkeypatch):
    server, relay, kept = bench(ALONE).serve(), Client.relay, []
    assert pytest_rig.hang_ups(server).findings == []

    def never_hangs_up(*args):
        monkeypatch.setattr(Client, "relay", relay)  # only the first client
        kept.append(answer := relay(*args))
        for piece in answer:  # noqa: UP028 (`yield from` would close it)
            yield piece

    monkeypatch.setattr(Client, "relay", never_hangs_up)
    monkeypatch.setattr(sessions, "_TIME_TO_NOTICE", 0)
    monkeypatch.setattr(sessions, "_wait_until_idle", lambda _: kept[0].close() or True)
    assert "its slot went on" in pytest_rig.hang_ups(server).findings[0].message


def test_an_answer_that_changes_in_a_batch(bench, monkeypatch):
    server = bench(ALONE + "sizes.generated = 128").serve()
    assert pytest_rig.concurrent_answers(server).findings == []
    stream = Client.stream

    def spoilt(client, body):
        reply = stream(client, body)
        reply.tokens[-1:] = [300] if len(reply.tokens) == 256 and len(asked) < 2 else reply.tokens[-1:]
        return reply

    asked = []
    monkeypatch.setattr(Client, "stream", spoilt)
    monkeypatch.setattr("pytest_rig.checks.api.batching.token_overlap", lambda _: asked.extend([1, 2]) or 1)
    assert {finding.cause for finding in pytest_rig.concurrent_answers(server).findings} == {Cause.PARITY_BROKEN}


@pytest.mark.parametrize(
    ("cache", "rounding", "gap", "passes"),
    [
        ("q4_0", 1.0, 1.4, True),
        ("q4_0", 0.0, 1.4, False),
        ("q4_0", 1.0, 2.5, False),
        ("q4_0", 9.0, 3.1, False),
        ("f16", 1.0, 1.4, False),
    ],
)
def test_only_a_quantised_caches_own_rounding_is_allowed_for(bench, monkeypatch, cache, rounding, gap, passes):
    """The CPU's kernels round nearly alike in every batch, so CUDA's rounding is put in."""
    server, stream = bench(ALONE).serve(args=f"-fa on -ctk {cache} -ctv {cache}"), Client.stream
    prompt, cached = list(range(300, 340)), []
    reply = server.complete(prompt, 8, **batching.UNPENALISED)

    def rounded(client, body):
        step = stream(client, body)
        if body["cache_prompt"]:
            step.logprobs[0][step.tokens[0]] += rounding
            cached.append(step.prefilled)
        return step

    monkeypatch.setattr(Client, "stream", rounded)
    monkeypatch.setattr(batching, "widest_gap", lambda *_: gap)
    result = pytest_rig.Result("Rounding")
    batching.score_answer(server, Checker(server, result), prompt, reply)
    assert [finding.cause for finding in result.findings] == [Cause.PARITY_BROKEN] * (not passes)
    assert ["rounding alone moves such odds by 1" in note for note in result.notes] == [True] * passes
    assert cached == [1] * 7 * (cache != "f16")


@pytest.mark.parametrize(("rounding", "causes"), [(0.0, [Cause.KV_LOST]), (0.3, [Cause.KV_LOST]), (1.0, [])])
def test_a_session_from_the_host_cache_may_move_as_far_as_rounding_does(bench, monkeypatch, rounding, causes):
    server, drifts = bench(ALONE).serve(), iter([0.0, 0.5, 0.0])
    monkeypatch.setattr(sessions, "likeliest_drift", lambda *_: next(drifts))
    monkeypatch.setattr(sessions, "rounding_behind", lambda *_: rounding)
    result = pytest_rig.host_cache(server)
    assert [finding.cause for finding in result.findings] == causes
    assert "has moved by 0.5 nats" in str(result.findings or result.notes)
    assert server.test.exchanges[-1] is server.test.exchanges[-3]


def test_the_key_is_enforced_and_a_failure_can_be_sent_again_without_showing_it(bench, tamper, monkeypatch):
    b = bench(ALONE)
    with pytest.raises(NotApplicable, match="no API key"):
        pytest_rig.api_key_enforced(b.serve())
    server = b.serve(args="--api-key a-long-secret")
    assert pytest_rig.api_key_enforced(server).findings == []
    relay = Client.relay
    with monkeypatch.context() as undo:
        undo.setattr(Client, "relay", lambda c, path, _, data: relay(c, path, {"x-api-key": "a-long-secret"}, data))
        finding = pytest_rig.api_key_enforced(server).findings[0]
    assert (finding.cause, "with no key" in finding.message) == (Cause.KEY_NOT_CHECKED, True)
    tamper(**swap(b'"length"', b'"stop"'))
    request, reply, curl = pytest_rig.chat_streaming(server).findings[0].lines
    again = subprocess.run(curl, shell=True, env={"LLAMA_API_KEY": "a-long-secret"}, capture_output=True, check=True)
    assert ("Count from one" in request, '"stop"' in reply, "a-long-secret" in curl) == (True, True, False)
    assert b'"finish_reason":"length"' in again.stdout


def test_a_launch_without_jinja_in_every_variant_skips_tools(bench):
    with pytest.raises(NotApplicable, match="without --jinja"):
        pytest_rig.tool_requests(bench(ALONE + 'args = "--no-jinja"').serve())


def test_calls_and_reasoning_are_recited_and_parsed_back(bench, tamper):
    b = bench(f'args = "{THINKS}"')
    run = recited_messages(b.rig)
    assert (run.findings, run["messages_recited"], run.notes) == ([], 4, [])
    tamper(**swap(b"007", b"7"))
    assert "recital/a-call-of-write_file/unstreamed/argument-write_file.code" in keys(recited_messages(b.rig))


def test_a_text_is_recited_past_the_end_of_one_of_its_parts(bench, sandbox):
    scripted.write(sandbox / "m.gguf", [text := "One<|end|><|start|>two"], {}, "<s>", "</s>")
    server = bench(ALONE).serve(model=str(sandbox / "m.gguf"))
    assert server.call("/completion", {"prompt": "Go", "n_predict": 99, "temperature": 0})["content"] == text


def test_a_text_that_is_not_recited_blames_no_build_and_no_earlier_request(bench):
    server = bench(ALONE).serve()
    assert pytest_rig.chat_logprobs(server).findings == []
    (finding,) = recital(server, [Transcript("a call", text="never said")], [300]).findings
    assert (finding.cause, finding.lines[0]) == (None, "wanted: 'never said'")


def test_a_model_that_would_think_for_ever_is_still_held_to_its_schema(bench):
    assert pytest_rig.structured_output(bench(f'{ALONE}args = "{THINKS}"').serve()).findings == []


def test_a_candidate_that_leaves_reasoning_in_the_text(bench):
    b = bench(f'{ALONE}args = "{THINKS}"\nvariants.candidate.args = "--reasoning-format none"')
    assert {finding.message[:25] for finding in recited_messages(b.rig).findings} == {"an answer after reasoning"}


@pytest.mark.parametrize("kind", ["ngram-simple", "ngram-mod", "draft-simple -md builtin:tiny"])
def test_speculation_drafts_accepts_and_changes_nothing(bench, kind):
    run = speculation(bench(f'{ALONE}args = "--spec-type {kind}"').rig)
    assert (run.findings, 0 < run["acceptance"] < 1) == ([], True)


@pytest.mark.parametrize(
    ("args", "cause"),
    [("--spec-ngram-simple-size-n 1000", Cause.FEATURE_INACTIVE), ("--spec-synth-len 8", Cause.PARITY_BROKEN)],
)
def test_speculation_that_drafts_nothing_or_checks_nothing(bench, args, cause):
    run = speculation(bench(f'{ALONE}args = "--spec-type ngram-simple {args}"').rig)
    assert {finding.cause for finding in run.findings} == {cause}


@pytest.mark.parametrize("flag", ["--embeddings", "--reranking"])
def test_a_model_that_only_embeds_or_ranks(bench, sandbox, tamper, flag):
    b = bench(f'{ALONE}model = "{encoder_model(sandbox / "bert.gguf")}"\nargs = "{flag} -c 1024"')
    assert embeddings(b.rig).findings == []
    with pytest.raises(NotApplicable, match="only embeds or reranks"):
        pytest_rig.chat_streaming(b.serve())
    tamper(request=lambda body: body.get("documents", body.get("input")).reverse())
    assert [finding.cause for finding in embeddings(b.rig).findings] == [Cause.API_BROKEN]


def test_embeddings_that_differ_from_the_baselines(bench, sandbox):
    model = altered_model(sandbox / "m.gguf", "tiny", "blk.1.attn_v.weight", 2)
    b = bench(f'{ALONE}args = "--embeddings --pooling last"\nvariants.candidate.model = "{model}"')
    assert [finding.cause for finding in embeddings(b.rig).findings] == [Cause.PARITY_BROKEN]


def test_a_users_client_is_watched_and_chat_and_call_heed_what_they_are_given(bench):
    server = bench().serve()
    assert server.chat(HELLO, 1, tools=TOOLS).prompt_length > server.chat(HELLO, 1).prompt_length + 100
    with pytest.raises(InputError, match="would have no effect"):
        server.chat(HELLO, tools=TOOLS, tool_choice="required")
    body = {"messages": HELLO, "max_tokens": 3}
    for events in (
        server.call("/v1/chat/completions", body, stream=True),
        server.call("/chat/completions", body | {"stream": True}),
    ):
        assert events[-1]["choices"][0]["finish_reason"] == "length"
    with pytest.raises(RequestFailed):
        server.call("/v1/chat/completions", {"stream": True})
    stream = server.openai.chat.completions.create(model="m", messages=HELLO, max_tokens=4000, stream=True)
    next(stream)
    subprocess.run(["kill", "-STOP", str(server.workers[0].pid)], check=True)
    assert ending(list, stream).cause is Cause.STALLED
    assert b"Hello" in server.test.exchanges[-1].request


def test_slots_that_never_serve_together_fail(bench, monkeypatch):
    server = bench(ALONE + 'args = "-np 6 -c 1536"').serve()
    assert pytest_rig.concurrent_answers(server).findings == []
    stream, few = Client.stream, threading.Semaphore(4)

    def queued(client, body):
        with few:
            return stream(client, body)

    monkeypatch.setattr(Client, "stream", queued)
    assert [finding.cause for finding in pytest_rig.concurrent_answers(server).findings] == [Cause.NO_OVERLAP]


def test_half_a_picture_is_missed(bench, tamper):
    def top_half(body):
        for part in (part["image_url"] for part in body["messages"][0]["content"] if "image_url" in part):
            image, file = Image.open(io.BytesIO(base64.b64decode(part["url"].partition(",")[2]))), io.BytesIO()
            image.paste("black", (0, 112, 224, 224))
            image.save(file, "PNG")
            part["url"] = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"

    server = bench(ALONE + 'args = "--mmproj builtin:tiny-projector"').serve()
    tamper(request=top_half)
    assert "bottom right" in pytest_rig.images(server).findings[0].message


def keys(result):
    return {finding.key for finding in result.findings}


def fail_when(monkeypatch, is_hit):
    """Requests whose body `is_hit` get a 500."""
    relay = Client.relay

    def failing(client, path, headers, data):
        if is_hit(json.loads(data)):
            yield from [(500, "application/json"), b'{"error": {"message": "planted"}}']
        else:
            yield from relay(client, path, headers, data)

    monkeypatch.setattr(Client, "relay", failing)


BEHIND_A_SHARED_FAULT = {
    "chat_streaming": (swap(b'"length"', b'"stop"'), swap(rb'"total_tokens":', b'"total_tokens":1')),
    "chat_endings": (swap(b'"finish_reason":"stop"', b'"finish_reason":"length"'), drop("stop")),
    "bad_requests": (drop("grammar"), drop("response_format")),
    "anthropic_messages": (swap(b':"max_tokens"', b':"end_turn"'), swap(b'"output_tokens":', b'"output_tokens":1')),
}


def test_a_new_fault_behind_a_shared_one_has_a_key_of_its_own(bench, tamper, monkeypatch):
    server = bench(ALONE).serve()
    for name, (shared, new) in BEHIND_A_SHARED_FAULT.items():
        with monkeypatch.context() as undo:
            undo.setattr(Client, "relay", Client.relay)
            tamper(**shared)
            first = getattr(pytest_rig, name)(server)
            tamper(**new)
            both = getattr(pytest_rig, name)(server)
        assert set() < keys(first) < keys(both), name
        assert len(keys(both)) == len(both.findings), name
        assert not any(finding.cut_short for finding in both.findings), name


def test_a_refusal_is_cut_short_only_if_it_hides_something_else(bench, monkeypatch):
    server = bench(ALONE).serve()
    fail_when(monkeypatch, lambda body: body.get("stream"))
    (finding,) = pytest_rig.chat_streaming(server).findings
    assert (finding.key, finding.cut_short) == ("chat-streaming/streamed/status[/v1/chat/completions]=500", False)
    fail_when(monkeypatch, lambda body: True)
    (finding,) = pytest_rig.chat_streaming(server).findings
    assert (finding.key, finding.cut_short) == ("chat-streaming/status[/v1/chat/completions]=500", True)


def test_a_skip_does_not_throw_away_an_earlier_fault(bench, monkeypatch):
    server = bench(ALONE).serve(args=["--chat-template", "chatml"])
    monkeypatch.setattr(structure, "takes_tools", lambda _: False)
    fail_when(monkeypatch, lambda body: "max_tokens" in body)
    result = pytest_rig.tool_requests(server)
    assert [(finding.key, finding.cause) for finding in result.findings] == [
        ("tool-requests/a-chat-with-tools/status[/v1/chat/completions]=500", Cause.API_BROKEN),
        ("tool-requests/rest-skipped", None),
    ]


def test_a_context_that_is_too_small_is_no_fault_of_the_api(bench):
    server = bench(ALONE).serve(args="-c 256 -np 4 -kvu -md builtin:tiny --spec-type draft-simple")
    for check in (pytest_rig.tool_requests, pytest_rig.required_tool_call):
        with pytest.raises(NotApplicable, match="a slot has 256"):
            check(server)
    result = pytest_rig.Result("Too long")
    with Checker(server, result).whole_check():
        ask(server, [{"role": "user", "content": "\x01" * 400}])
    assert [finding.cause for finding in result.findings] == [Cause.CONTEXT_OVERFLOW]


def test_an_attached_server_gets_only_what_a_client_would_send(bench, monkeypatch):
    sent, send = [], client_module.send

    def spy(url, headers, body, timeout):
        sent.extend([body] if body is not None else [])
        return send(url, headers, body, timeout)

    monkeypatch.setattr(client_module, "send", spy)
    with foreign_server("--api-key", "a-long-secret", "-np", "2") as running:
        b = bench(f'{ALONE}args = "--mmproj p.gguf"\nserver = {{ url = "{running.url}", api_key = "a-long-secret" }}')
        ran = set()
        for name in ALL_CHECKS:
            check = getattr(pytest_rig, name)
            with contextlib.suppress(NotApplicable):
                takes_the_rig = "rig" in inspect.signature(check).parameters
                assert check(b.rig if takes_the_rig else b.serve()).findings == [], name
                ran.add(name)
    assert ran >= {"chat_streaming", "tool_requests", "anthropic_messages", "openai_responses", "api_key_enforced"}
    assert not ran & {"bad_requests", "hang_ups", "images", "split_characters"}
    for data in sent:
        body = json.loads(data)
        assert body.keys() & {"messages", "prompt", "input", "content", "tokens"}
        assert isinstance(body.get("messages", []), list)
        assert b"image_url" not in data
        assert "id_slot" not in body
        assert max(body.get("temperature", 0), body.get("presence_penalty", 0)) <= 2
        assert all(abs(bias) <= 100 for _, bias in body.get("logit_bias", []))


def test_after_a_restore_a_cache_of_floats_is_allowed_a_little_of_its_measured_rounding(bench, monkeypatch):
    from pytest_rig.checks.common import rounding

    server = bench('workers = []\nunset = "-ts"').serve()
    prompt = server.tokenize(" kal" * 12)
    assert 0 < rounding.rounding_behind(server, prompt) < 0.3
    monkeypatch.setattr(rounding, "_change_of_odds", lambda *_: 2.0)
    assert rounding.rounding_behind(server, prompt) == 0.3
