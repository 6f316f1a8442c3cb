"""Every route and request field of llama-server, with values that have an effect on the generated model.

A test holds both tables against the server's source, so that a new route or field is noticed.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pytest_rig.agent.wire import Json
from pytest_rig.checks.diff.requests.apis import (
    BABBLE,
    CHAT,
    CHATS,
    COMPLETION,
    MESSAGES,
    RESPONSES,
    TEXT,
    assistant,
    user,
)
from pytest_rig.checks.diff.speech import END, FIRST_WORD, OTHER_END, WORDS, cue

_GET = "/health /v1/health /metrics /props /models /v1/models /lora-adapters /slots /v1/stream /cors-proxy /tools"
_POST = """
    /props /completion /completions /v1/completions /chat/completions /v1/chat/completions /v1/chat/completions/control
    /v1/responses /responses /v1/audio/transcriptions /audio/transcriptions /v1/messages /infill /embedding /embeddings
    /v1/embeddings /rerank /reranking /v1/rerank /v1/reranking /tokenize /detokenize /apply-template
    /chat/completions/input_tokens /v1/chat/completions/input_tokens /responses/input_tokens /v1/responses/input_tokens
    /v1/messages/count_tokens /lora-adapters /slots/:id_slot /v1/streams/lookup /cors-proxy /tools
    /tts /v1/audio/speech /audio/speech /v1/systemone /models /models/load /models/unload
"""
ROUTES = (
    *(f"GET {path}" for path in _GET.split()),
    *(f"POST {path}" for path in _POST.split()),
    *("GET /v1/realtime", "GET /models/sse", "DELETE /v1/stream", "DELETE /models"),
)
"""The generated model has no audio and makes no decisions, and it runs without a router. Those routes only refuse."""
OFF_BY_DEFAULT = ("POST /props", "GET /tools", "POST /tools", "GET /cors-proxy", "POST /cors-proxy")
"""These let a client change the server, run programs or reach other hosts."""


@dataclass(frozen=True)
class Field:
    """A field of the routes that generate text."""

    name: str
    values: tuple[Any, ...]
    """Ordinary ones. The first also tells its type, from which its bounds and wrong values follow."""
    beside: Mapping[str, Any] = field(default_factory=dict)
    """Other fields, without which it has no effect."""
    prompt: str = cue("story")
    routes: tuple[str, ...] = (COMPLETION, CHAT, TEXT)
    """The first gets every value, and the bounds and wrong ones. The others get only the first few."""

    @property
    def is_sampled(self) -> bool:
        return self.prompt.endswith(BABBLE)

    @property
    def is_of_chats(self) -> bool:
        return self.routes[0] in CHATS


_SHOWN = {"temperature": 1.0, "n_probs": 3, "post_sampling_probs": True, "top_p": 1.0, "min_p": 0.0, "top_k": 24}
"""With these, a reply has the probabilities that the samplers leave, so even a slight effect shows."""
_REPEATS = "".join(WORDS[:12] * 2 + WORDS[12:]) + BABBLE
"""A prompt that has every word, and some twice, so that penalties bite from the first token."""


def sampler(name: str, *values: Any, prompt: str = BABBLE, **beside: Any) -> Field:
    """A field that changes which token is chosen."""
    return Field(name, values, _SHOWN | beside, prompt)


def _penalty(name: str, *values: Any, **beside: Any) -> Field:
    return sampler(name, *values, prompt=_REPEATS, **beside)


def _of_chats(name: str, *values: Any, prompt: str = cue("story"), **beside: Any) -> Field:
    return Field(name, values, {"verbose": True} | beside, prompt, (CHAT, RESPONSES))


def _of(route: str, name: str, *values: Any, prompt: str = cue("story"), **beside: Any) -> Field:
    return Field(name, values, beside, prompt, (route,))


_DRY: Json = {"dry_multiplier": 2.0, "dry_allowed_length": 1, "dry_penalty_last_n": 64}
_LOOPING: Json = _DRY | {"prompt": BABBLE * 3, "dry_multiplier": 0.05, "n_probs": 24}
"""The prompt ends in a repeat of six tokens, whose length sets the penalty of the next."""
_XTC: Json = {"xtc_probability": 1.0, "xtc_threshold": 0.1}
_ADAPTIVE: Json = {"samplers": ["top_k", "adaptive_p"], "adaptive_target": 0.1}
_ORDERED: Json = {"temperature": 3.0, "top_p": 0.6, "min_p": 0.3, "top_k": 8, "typical_p": 0.9, "repeat_penalty": 1.5}
_WORD = FIRST_WORD + 5
_MOST_WORDS = range(FIRST_WORD, END - 2)
_LAZY: Json = {"grammar": 'root ::= " Ada" " was here"', "grammar_lazy": True}
_TRIGGER = [{"type": 1, "value": " Ada"}]
_THOUGHT = cue("thought")
_OPEN_BUDGET: Json = {
    "reasoning_budget_tokens": 2,
    "reasoning_budget_start_tag": "<think>",
    "reasoning_budget_message": "",
}
_BUDGET: Json = _OPEN_BUDGET | {"reasoning_budget_end_tags": ["</think>"], "reasoning_budget_end_tag": "</think>"}
"""Builds name the end in one of two ways."""
_PERSON = {"type": "object", "properties": {"name": {"enum": ["Bo"]}}, "required": ["name"]}
_PREFILLED: Json = {"messages": [user(cue("story")), assistant("Once")], "add_generation_prompt": False}
_NEVER_MET = [" keepers", "lamp!", "END."]
_UNUSABLE_BIASES = [[-1, 5], [10**6, 5], [_WORD]]
_STOPS = (
    [" keeper"],
    "lamp",
    ["hous"],
    ["ld light"],
    [" keeper, Ada, lit"],
    _NEVER_MET,
    ["slept", "Ada"],
    ["house", "lighthouse", "light"],
    ["\n"],
    ["\n\n"],
    ["The"],
    ["stop", "the"],
    ["THE END"],
    ["a", "b", "c", "d", "e", "f"][::-1],
    ["q1", "q2", "q3", "q4", "q5", "q6", "q7", "q8", "Ada"],
    [""],
    [".", "("],
    [" "],
)

# fmt: off
FIELDS = (
    sampler("temperature", 0.4, 1.7, 0.01, 2.5),
    sampler("top_k", 2, 1, 5),
    sampler("top_p", 0.5, 0.05, 0.9),
    sampler("min_p", 0.5, 0.1),
    # Without a top-k before them, and with a large one, these samplers sort in other ways.
    sampler("top_k", 200, 130, temperature=30.0),
    sampler("top_p", 0.7, 0.999, top_k=0),
    sampler("min_p", 0.2, top_k=0),
    sampler("min_keep", 3, 2, min_p=0.95, top_p=0.1, typical_p=0.1),
    sampler("typical_p", 0.4, 0.9),
    sampler("top_n_sigma", 0.1, 0.3, top_k=0),
    sampler("xtc_probability", 0.9, 0.4, **_XTC),
    sampler("xtc_threshold", 0.05, 0.2, 0.6, **_XTC),
    sampler("dynatemp_range", 0.8, 2.0),
    sampler("dynatemp_exponent", 3.0, 0.3, dynatemp_range=0.8),
    sampler("mirostat", 2, 1, mirostat_tau=2.0),
    sampler("mirostat_tau", 1.5, 3.0, mirostat=2),
    sampler("mirostat_eta", 0.9, 0.4, mirostat=2, mirostat_tau=2.0),
    sampler("adaptive_target", 0.1, 0.6, **_ADAPTIVE),
    sampler("adaptive_decay", 0.2, 0.99, **_ADAPTIVE),
    sampler("seed", 7, 8, 2**31 + 5, 2**32 - 2, 65536 + 7),
    _penalty("repeat_penalty", 1.8, 0.6),
    _penalty("repeat_penalty", 1.3, n_probs=24),
    _penalty("repeat_last_n", 4, 20, 200, repeat_penalty=1.8),
    _penalty("presence_penalty", 1.5, -1.5, repeat_last_n=16),
    _penalty("frequency_penalty", 0.7, -0.5),
    _penalty("dry_multiplier", 3.0, 0.5, **_DRY),
    sampler("dry_base", 3.0, 1.2, 0.5, **_LOOPING),
    sampler("dry_allowed_length", 1, 3, 6, 7, **_LOOPING),
    sampler("dry_penalty_last_n", 5, 7, **_LOOPING),
    _penalty("dry_penalty_last_n", 6, 30, **_DRY),
    _penalty("dry_sequence_breakers", ["a", "o"], [" m"], ["\n"], **_DRY),
    sampler(
        "samplers", ["temperature", "top_p"], ["top_p", "temperature"], ["min_p", "temperature", "top_k"],
        ["top-k", "nucleus", "temp"], ["penalties", "typ_p"], ["top_k", "no_such_sampler"], "tk", "pmt", ["infill"],
        **_ORDERED,
    ),
    sampler(
        "logit_bias", [[_WORD, 4.0]], [[_WORD, -2.5], [_WORD + 1, 2]], {str(_WORD): 4}, {" ki": 3.5}, [[" ki zu", 3]],
        [[each, False] for each in _MOST_WORDS], {str(each): -100 for each in _MOST_WORDS},
        [[END, 100]], [[OTHER_END, 100]],
        [[_WORD, 1], [_WORD, 2]], [[0, 100]], _UNUSABLE_BIASES,
    ),
    sampler("backend_sampling", True, n_probs=0, top_k=3),
    sampler("n_probs", 2, 1, 25, post_sampling_probs=False, top_k=3),
    sampler("post_sampling_probs", True, top_k=2),
    sampler("n_cmpl", 2, 3, n_probs=0),
    sampler("n", 2, 1, n_probs=0),
    Field("logprobs", (2, 1), prompt=BABBLE, routes=(TEXT, COMPLETION)),
    Field("logprobs", (True,), prompt=BABBLE, routes=(CHAT, RESPONSES)),
    Field("top_logprobs", (2, 1, 20), {"logprobs": True}, BABBLE, (CHAT, RESPONSES)),
    Field("n_predict", (3, 1, 16, 17)),
    Field("max_tokens", (3, 1, 16, 17), routes=(CHAT, MESSAGES, TEXT, COMPLETION)),
    Field("max_completion_tokens", (3, 1), routes=(CHAT, TEXT, COMPLETION)),
    _of(RESPONSES, "max_output_tokens", 3, 1, 17),
    Field("stop", _STOPS),
    _of(MESSAGES, "stop_sequences", *_STOPS[:1], *_STOPS[2:9]),
    Field("ignore_eos", (True,)),
    Field("n_indent", (4, 2, 8), prompt=cue("code")),
    Field("t_max_predict_ms", (600_000,), prompt=cue("spaces")),
    Field("n_keep", (2,)),
    Field("n_discard", (2,)),
    Field("n_cache_reuse", (8,)),
    Field("cache_prompt", (False,)),
    Field("id_slot", (0, 1)),
    Field("stream", (True,), routes=(COMPLETION, CHAT, TEXT, RESPONSES, MESSAGES)),
    Field("stream_options", ({"include_usage": True}, {"include_usage": False}), {"stream": True}, routes=(CHAT, TEXT)),
    Field("sse_ping_interval", (30,), {"stream": True}),
    Field("timings_per_token", (True,), {"stream": True}),
    Field("return_progress", (True,), {"stream": True, "cache_prompt": False}),
    Field("return_tokens", (True,)),
    Field("verbose", (True,), routes=(CHAT, TEXT, RESPONSES)),
    Field("response_fields", (["content", "generation_settings/n_predict"], ["stop_type", "no/such", "tokens"])),
    Field("model", ("some-other-name",), routes=(CHAT, MESSAGES, TEXT, RESPONSES, COMPLETION)),
    Field("lora", ([{"id": 0, "scale": 0.5}], [{"id": 9, "scale": 1}])),
    Field("echo", (True,), routes=(TEXT, CHAT)),
    Field("suffix", (" zu",), routes=(TEXT,)),
    Field("best_of", (2,), routes=(TEXT,)),
    Field("user", ("someone",), routes=(CHAT, TEXT)),
    Field("grammar", ('root ::= "yes" | "no"', 'root ::= "The old" [a-z ]{2,5} "!"')),
    Field("json_schema", (_PERSON, {"type": "boolean"})),
    _of(COMPLETION, "grammar_lazy", True, **_LAZY, grammar_triggers=_TRIGGER),
    _of(
        COMPLETION, "grammar_triggers", _TRIGGER, [{"type": 2, "value": "( Ada)"}],
        [{"type": 3, "value": ".*?( Ada).*"}], [{"type": 1, "value": "never"}], **_LAZY,
    ),
    _of(COMPLETION, "preserved_tokens", ["<|mark|>"], ["two tokens"], prompt=cue("control")),
    _of(COMPLETION, "reasoning_budget_tokens", 3, 1, prompt=_THOUGHT, **_BUDGET),
    _of(COMPLETION, "reasoning_budget_start_tag", "<think>", "<b>", prompt=_THOUGHT, **_BUDGET),
    _of(COMPLETION, "reasoning_budget_end_tags", ["<b>", "</think>"], prompt=_THOUGHT, **_OPEN_BUDGET),
    _of(COMPLETION, "reasoning_budget_end_tag", "</think>", prompt=_THOUGHT, **_OPEN_BUDGET),
    _of(COMPLETION, "reasoning_budget_message", " Time is up.", prompt=_THOUGHT, **_BUDGET),
    _of_chats("reasoning_format", "none", "deepseek", "deepseek-legacy", "auto", "other", prompt=_THOUGHT),
    _of_chats("reasoning_effort", "high", "none", "low", prompt=_THOUGHT),
    _of_chats("reasoning_control", True, prompt=_THOUGHT),
    _of_chats("thinking_budget_tokens", 2, prompt=_THOUGHT),
    _of_chats(
        "chat_template_kwargs", {"enable_thinking": False}, {"enable_thinking": True}, {"enable_thinking": "no"},
        {"note": {"a": [1, 2.5, None, "\u00e9"]}}, {"note": "text", "reasoning_effort": "low"}, prompt=_THOUGHT,
    ),
    _of_chats("add_generation_prompt", False),
    _of_chats("continue_final_message", True, "content", "reasoning_content", **_PREFILLED),
    _of_chats(
        "response_format", {"type": "json_object"}, {"type": "text"}, {"type": "json_object", "schema": _PERSON},
        {"type": "json_schema", "json_schema": {"name": "p", "strict": True, "schema": _PERSON}},
        {"type": "json_schema", "json_schema": {"name": "p"}}, {"type": "json_schema", "schema": _PERSON},
        {"type": "yaml"},
    ),
    _of_chats("raw_prompt", True),
    _of(RESPONSES, "instructions", "Be brief."),
    _of(RESPONSES, "previous_response_id", "resp_1"),
    _of(RESPONSES, "reasoning", {"effort": "high"}, {"effort": "none"}, {"summary": "auto"}, prompt=_THOUGHT),
    _of(RESPONSES, "text", {"format": {"type": "json_schema", "name": "p", "schema": _PERSON}}, {"verbosity": "low"}),
    _of(RESPONSES, "temperature", 0.2, prompt=BABBLE, logit_bias=[[_WORD, 1]], seed=4),
    _of(RESPONSES, "top_p", 0.3, prompt=BABBLE, temperature=2.0, top_k=9),
    _of(RESPONSES, "store", False),
    _of(MESSAGES, "temperature", 0.2, 1.9, prompt=BABBLE),
    _of(MESSAGES, "top_k", 2, 1, prompt=BABBLE, temperature=2.0),
    _of(MESSAGES, "top_p", 0.3, prompt=BABBLE, temperature=2.0),
    _of(MESSAGES, "metadata", {"user_id": "someone"}),
    _of(MESSAGES, "thinking", {"type": "enabled", "budget_tokens": 2}, {"type": "disabled"}, prompt=_THOUGHT),
    _of(MESSAGES, "chat_template_kwargs", {"enable_thinking": False}, {"note": 1}, prompt=_THOUGHT),
    _of(MESSAGES, "output_config", {"effort": "low"}, {"format": {"type": "json_schema", "schema": _PERSON}}),
    _of(
        MESSAGES, "system", "Be brief.", [{"type": "text", "text": "One. "}, {"type": "text", "text": "Two."}],
        [{"type": "text", "text": "Kept.", "cache_control": {"type": "ephemeral"}}],
        "x-anthropic-billing-header: cc_version=1; cch=a1b2c; Be brief.",
    ),
)
# fmt: on

# Any other value of the table changes the reply of a server that honours its field. So a build that begins to act on
# it has gained a feature, and one that ceases to has lost one.
WITHOUT_EFFECT: dict[str, tuple[Any, ...]] = {
    "stop": ([""], _NEVER_MET),
    "stop_sequences": (_NEVER_MET,),
    "logit_bias": (_UNUSABLE_BIASES,),
    "n": (1,),
    "t_max_predict_ms": (600_000,),
    "stream_options": ({"include_usage": False},),
    "grammar_triggers": ([{"type": 1, "value": "never"}],),
    "response_format": ({"type": "text"},),
    "user": ("someone",),
    "metadata": ({"user_id": "someone"},),
}
"""These values must leave the reply as it is without the field."""
OF_UNKNOWN_EFFECT: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n_predict", "max_tokens", "max_output_tokens"), (17,)),
    "repeat_last_n": (200,),
    "dry_base": (0.5,),
    "dry_sequence_breakers": (["\n"],),
    "top_logprobs": (20,),
    "preserved_tokens": (["two tokens"],),
    "reasoning_budget_start_tag": ("<b>",),
}
"""These may be what the server does anyway, or lie just at the limit of having an effect."""
UNSEEN = (
    *("n_keep", "n_discard", "n_cache_reuse", "cache_prompt", "id_slot", "sse_ping_interval", "backend_sampling"),
    *("model", "lora", "store", "raw_prompt", "reasoning_control", "reasoning_format", "reasoning_effort"),
    *("reasoning", "thinking", "thinking_budget_tokens", "chat_template_kwargs"),
)
"""What these fields do need not show in one reply, or shows only with some templates."""

INNER_FIELDS = {
    "grammar_type": "tool_calls",
    "generation_prompt": "",
    "chat_format": 0,
    "chat_parser": None,
    "parse_tool_calls": True,
    "message_delimiters": [{"role": "user", "delimiter": "<b>"}],
}
"""With these, the chat routes pass their work on to that of completions. No client sets them, so one value does."""
