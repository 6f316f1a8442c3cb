"""A file of recorded requests: how it is saved, which form each request has, and what is sent for it."""

import json

import pytest

from pytest_rig.checks.api import recording
from pytest_rig.checks.api.forms import ANTHROPIC, CHAT, COMPLETION, RESPONSES
from pytest_rig.checks.api.recording import Recorded, recorded_requests
from pytest_rig.checks.api.replay import replayed_body
from pytest_rig.core.outcomes import InputError

HI = {"messages": [{"role": "user", "content": "Hi"}]}
ANTHROPIC_TOOL = {"name": "open", "input_schema": {"type": "object"}}
OPENAI_TOOL = {"type": "function", "function": {"name": "open"}}


def read(tmp_path, data):
    (tmp_path / "r").write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return list(recorded_requests(tmp_path / "r"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_recording_reads_alike_however_it_was_saved(tmp_path, encoding, newline):
    body = {"prompt": "caf\u00e9 \u2028 \u010a" * 12000}
    line = json.dumps(body, ensure_ascii=False)
    requests = read(tmp_path, f"\ufeff{line}{newline}{newline}{line}{newline}".encode(encoding))
    assert [(each.line, each.body) for each in requests] == [(1, body), (3, body)]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'["quokka"]', "is no request"),
        (b'{"prompt": "quokka\xe9"}', "not UTF-8"),
        (b'{"prompt": quokka}', "is not JSON"),
        (b'{"prompt": "quokka", "top_p": 1e999}', "infinite"),
        (b'{"url": "/v1/quokka", "body": {"prompt": ""}}', "another `url`"),
        (b'{"url": "/v1/messages", "body": {"prompt": "quokka"}}', "has no `messages`"),
        (b"quokka" * 200, "longer than"),
    ],
    ids=range(7),
)
def test_a_bad_line_is_named_by_its_number_and_never_quoted(tmp_path, monkeypatch, line, words):
    monkeypatch.setattr(recording, "LONGEST_LINE", 1000)
    with pytest.raises(InputError, match=f"r:2: .*{words}") as caught:
        read(tmp_path, b'{"prompt": ""}\n' + line)
    assert "quokka" not in str(caught.value)


@pytest.mark.parametrize(
    ("entry", "form"),
    [
        (HI, CHAT),
        (HI | {"tools": [OPENAI_TOOL], "thinking": {"type": "enabled"}}, CHAT),
        ({"prompt": "Go"}, COMPLETION),
        (HI | {"system": "Be brief."}, ANTHROPIC),
        (HI | {"stop_sequences": ["."]}, ANTHROPIC),
        (HI | {"tools": [ANTHROPIC_TOOL]}, ANTHROPIC),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, ANTHROPIC),
        ({"url": "http://127.0.0.1:1/v1/messages?beta=true", "body": HI}, ANTHROPIC),
        ({"custom_id": "a", "params": HI}, ANTHROPIC),
        ({"input": "Hi", "instructions": "Be brief."}, RESPONSES),
        ({"input": HI["messages"]}, RESPONSES),
        ({"url": "/v1/responses", "body": {"input": "Hi"}}, RESPONSES),
    ],
)
def test_a_request_goes_to_the_endpoint_that_reads_it(tmp_path, entry, form):
    assert [each.form for each in read(tmp_path, entry)] == [form]


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (HI | {"options": {"temperature": 0}}, "Ollama"),
        ({"prompt": "Go", "system": "Be brief."}, "Ollama"),
        ({"prompt": "", "input_prefix": "def ", "input_suffix": ""}, "/infill"),
        ({"prompt": "Go", "max_tokens_to_sample": 9}, "old text completions"),
        ({"contents": []}, "Gemini"),
        ({"input": ["one", "two"]}, "embeddings"),
        (HI | {"system": "Be brief.", "tools": [OPENAI_TOOL]}, "mixes"),
        ({"url": "/v1/chat/completions", "body": HI | {"system": "Be brief."}}, "Anthropic's form"),
    ],
)
def test_a_form_that_the_server_would_half_ignore_is_refused(tmp_path, entry, words):
    with pytest.raises(InputError, match=f"r:1: .*{words}"):
        read(tmp_path, entry)


@pytest.mark.parametrize(
    ("form", "limits", "sent"),
    [
        (CHAT, {}, {"max_tokens": 1024}),
        (CHAT, {"max_tokens": -1}, {"max_tokens": 1024}),
        (CHAT, {"max_tokens": None, "n_predict": -1}, {"max_tokens": 1024}),
        (CHAT, {"max_tokens": 8, "n_predict": -1}, {"max_tokens": 8}),
        (CHAT, {"max_completion_tokens": 8}, {"max_completion_tokens": 8, "max_tokens": 8}),
        (RESPONSES, {}, {"max_output_tokens": 1024}),
    ],
)
def test_every_replayed_request_has_a_limit(form, limits, sent):
    body = replayed_body(Recorded(1, form, {"model": "old", "seed": -1, **limits}))
    assert body == {"seed": 0, "cache_prompt": False, **sent}
