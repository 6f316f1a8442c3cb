"""What a model would have to say for the server to answer with a given message, by its own chat template."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field

from pytest_rig.agent.wire import Json
from pytest_rig.checks.common.greedy import shared_start
from pytest_rig.core.outcomes import RequestFailed
from pytest_rig.runtime.server import Server

ASK = [{"role": "user", "content": "Do what is needed."}]
THOUGHT = 'The user said "do it", so 2 < 3 holds.\nThen I answer \u2014 briefly.'
REPLY = 'It is done: caf\u00e9, \u6f22\u5b57 and \U0001f9ab.\nSee "a < b".'
_WRITE = {"path": 'my "new" file', "text": "one\ntwo \\ caf\u00e9 \u6f22 \U0001f9ab", "code": "007"}
_SET = {"count": 42, "ratio": -0.5, "options": {"tags": ["a", "1"], "deep": {"level": 2, "on": True}}}
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
_MARKER = r"<[^<>\n]{1,40}>|\[[A-Z_/]{3,30}\]"
_LAST_MARKER = re.compile(rf"(?:{_MARKER})\s*$")
_ENDS_A_CALL = r"<\|(?:calls?|eom_id|observation|flush)\|>|<\|tool_response>|eos\b|end.of.sentence"
"""Tokens at which llama.cpp stops a model, besides the template's usual end of a turn."""


def _schema(value: object) -> Json:
    if isinstance(value, dict):
        fields = {name: _schema(each) | {"description": name} for name, each in value.items()}
        return {"type": "object", "properties": fields, "required": list(value)}
    return {"type": "array", "items": _schema(value[0])} if isinstance(value, list) else {"type": _TYPES[type(value)]}


CALLS: dict[str, Json] = {"write_file": _WRITE, "set_values": _SET, "set_count": {"count": 42, "ratio": -0.5}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": _schema(arguments)}}
    for name, arguments in CALLS.items()
]


@dataclass
class Transcript:
    """A message, the request that it answers, and the text that a model says for it."""

    name: str
    content: str = ""
    reasoning: str = ""
    calls: list[str] = field(default_factory=list)
    options: Json = field(default_factory=dict)
    text: str = ""

    def message(self) -> Json:
        calls = [
            {"id": f"call0000{n}", "type": "function", "function": {"name": name, "arguments": json.dumps(CALLS[name])}}
            for n, name in enumerate(self.calls)
        ]
        parts = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: part for key, part in parts.items() if part}


class Untold(Exception):
    """Why the template does not tell what a model says."""


def _render(server: Server, options: Json, message: Json | None = None) -> str:
    """The server must have been started with --no-prefill-assistant."""
    messages = [*ASK, message] if message else ASK
    try:
        return server.apply_template(messages, add_generation_prompt=not message, **options)
    except RequestFailed as error:
        raise Untold(f"the template cannot render it ({error.finding.message[:200]})") from None


def _without_ending(server: Server, options: Json, text: str) -> str:
    """A model's last token ends its turn, and is never shown."""
    ending = _render(server, options, {"role": "assistant", "content": "MARK"}).rpartition("MARK")[2]
    parts, tail = re.split(f"({_MARKER})", text), re.split(f"({_MARKER})", ending)
    shared = shared_start([part.strip() for part in parts[::-1]], [part.strip() for part in tail[::-1]])
    text = "".join(parts[: len(parts) - shared]) if shared > 1 else text.removesuffix(ending)
    last = _LAST_MARKER.search(text)
    return text[: last.start()] if last and re.search(_ENDS_A_CALL, last[0]) else text


def _said(server: Server, transcript: Transcript) -> str | None:
    """None if the rendered turn does not go on from the prompt."""
    prompt, whole = _render(server, transcript.options), _render(server, transcript.options, transcript.message())
    if transcript.reasoning and THOUGHT[:9] not in whole:
        return None
    for start in (prompt, prompt.rstrip()):
        if whole.startswith(start):
            return _without_ending(server, transcript.options, whole[len(start) :])
    # Many templates open a thought in the prompt, and leave thoughts out of a finished turn.
    opened = re.search(r"<think>\s*(</think>)?\s*$", prompt)
    if opened and not transcript.reasoning and whole.startswith(start := prompt[: opened.start()]):
        turn = re.sub(r"^(<think>)?\s*</think>", "", whole[len(start) :])
        return "</think>" * (not opened[1]) + _without_ending(server, transcript.options, turn)
    return None


def transcribe(server: Server, wanted: Transcript) -> Transcript:
    """A prompt may open a thought or close an empty one, so each way of thinking is tried until the turn fits it."""
    tools = {"tools": TOOLS, "parallel_tool_calls": len(wanted.calls) > 1} if wanted.calls else {}
    for reasoning in dict.fromkeys([wanted.reasoning, THOUGHT]):
        for thinking in ({}, {"enable_thinking": bool(reasoning)}):
            options = tools | ({"chat_template_kwargs": thinking} if thinking else {})
            transcript = Transcript(wanted.name, wanted.content, reasoning, wanted.calls, options)
            if text := _said(server, transcript):
                if not all(name in text for name in wanted.calls):
                    raise Untold("the template leaves calls out of a turn")
                if "set_values" in wanted.calls and not re.search(r"level\b(?!\')", text):
                    raise Untold("the template renders a nested value as something other than JSON")
                transcript.text = text
                return transcript
    raise Untold(
        "the template leaves reasoning out of a turn"
        if wanted.reasoning
        else "the turn that the template renders does not go on from its prompt"
    )
