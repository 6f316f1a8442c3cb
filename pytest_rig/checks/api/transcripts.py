"""What a model would have to say for the server to answer with a given message, by its own chat template."""

from __future__ import annotations

import dataclasses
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
ARGUMENTS: dict[str, Json] = {
    "write_file": {"path": 'my "new" file', "text": "one\ntwo \\ caf\u00e9 \u6f22 \U0001f9ab", "code": "007"},
    "set_values": {"count": 42, "ratio": -0.5, "options": {"tags": ["a", "1"], "deep": {"level": 2, "on": True}}},
    "set_count": {"count": 42, "ratio": -0.5},
}
"""What each tool is called with: quotes, line ends, Unicode, nesting, and numbers as strings."""

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
_MARKER = r"<[^<>\n]{1,40}>|\[[A-Z_/]{3,30}\]"
"""A template's special token, such as <|im_end|> or [TOOL_CALLS]."""
_LAST_MARKER = re.compile(rf"(?:{_MARKER})\s*$")
_ENDS_A_CALL = r"<\|(?:calls?|eom_id|observation|flush)\|>|<\|tool_response>|eos\b|end.of.sentence"
"""Tokens at which llama.cpp stops a model, besides the template's usual end of a turn."""


def _schema_of(value: object) -> Json:
    """A JSON schema that the value fits."""
    if isinstance(value, dict):
        properties = {name: _schema_of(item) | {"description": name} for name, item in value.items()}
        return {"type": "object", "properties": properties, "required": list(value)}
    if isinstance(value, list):
        return {"type": "array", "items": _schema_of(value[0])}
    return {"type": _JSON_TYPES[type(value)]}


def _tool(name: str) -> Json:
    function = {"name": name, "description": f"Does {name}.", "parameters": _schema_of(ARGUMENTS[name])}
    return {"type": "function", "function": function}


TOOLS = [_tool(name) for name in ARGUMENTS]


@dataclass
class Transcript:
    """An assistant's message. `transcribe` adds the request that it answers, and the text that a model says for it."""

    name: str
    content: str = ""
    reasoning: str = ""
    calls: list[str] = field(default_factory=list)
    """The names of the tools that it calls."""
    options: Json = field(default_factory=dict)
    """What the request has besides its messages."""
    text: str = ""

    def message(self) -> Json:
        """The message as a client sends it in a chat's history."""
        message: Json = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for number, name in enumerate(self.calls):
            function = {"name": name, "arguments": json.dumps(ARGUMENTS[name])}
            call = {"id": f"call0000{number}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        return message


class CannotTranscribe(Exception):
    """The template does not show what a model would say for a message. The text says why."""


def transcribe(server: Server, wanted: Transcript) -> Transcript:
    """The message with its options and its text. The server must have been started with --no-prefill-assistant."""
    for attempt in _ways_to_think(wanted):
        text = _text_of(server, attempt)
        if not text:
            continue
        if not all(name in text for name in wanted.calls):
            raise CannotTranscribe("the template leaves calls out of a turn")
        # A nested key that is missing, or is in Python's quotes, is not what a model would write.
        if "set_values" in wanted.calls and not re.search(r"level\b(?!\')", text):
            raise CannotTranscribe("the template renders a nested value as something other than JSON")
        return dataclasses.replace(attempt, text=text)
    if wanted.reasoning:
        raise CannotTranscribe("the template leaves reasoning out of a turn")
    raise CannotTranscribe("the turn that the template renders does not go on from its prompt")


def _ways_to_think(wanted: Transcript) -> list[Transcript]:
    """The message without and with reasoning, each with the template's default and with `enable_thinking` to match.

    A prompt may open a thought or close an empty one, so the turn fits it in only some of these ways.
    """
    tools: Json = {}
    if wanted.calls:
        tools = {"tools": TOOLS, "parallel_tool_calls": len(wanted.calls) > 1}
    reasonings = [wanted.reasoning] if wanted.reasoning else ["", THOUGHT]
    attempts = []
    for reasoning in reasonings:
        explicit = tools | {"chat_template_kwargs": {"enable_thinking": bool(reasoning)}}
        attempts.append(dataclasses.replace(wanted, reasoning=reasoning, options=tools))
        attempts.append(dataclasses.replace(wanted, reasoning=reasoning, options=explicit))
    return attempts


def _text_of(server: Server, transcript: Transcript) -> str | None:
    """What the rendered turn adds to the prompt, or None if it does not go on from the prompt."""
    options = transcript.options
    prompt = _render(server, options)
    whole = _render(server, options, transcript.message())
    if transcript.reasoning and THOUGHT[:9] not in whole:  # its start has nothing that a template would escape
        return None
    for start in (prompt, prompt.rstrip()):
        if whole.startswith(start):
            return _without_ending(server, options, whole.removeprefix(start))

    # Many templates open a thought in the prompt, and leave thoughts out of a finished turn.
    thought = re.search(r"<think>\s*(</think>)?\s*$", prompt)
    if not thought or transcript.reasoning:
        return None
    before_thought = prompt[: thought.start()]
    if not whole.startswith(before_thought):
        return None
    turn = re.sub(r"^(<think>)?\s*</think>", "", whole.removeprefix(before_thought))
    text = _without_ending(server, options, turn)
    is_closed_in_prompt = bool(thought[1])
    return text if is_closed_in_prompt else f"</think>{text}"


def _render(server: Server, options: Json, message: Json | None = None) -> str:
    """The prompt for ASK, or with `message` the whole chat up to that message's end."""
    messages = [*ASK, message] if message else ASK
    try:
        return server.apply_template(messages, add_generation_prompt=not message, **options)
    except RequestFailed as error:
        raise CannotTranscribe(f"the template cannot render it ({error.finding.message[:200]})") from None


def _without_ending(server: Server, options: Json, turn: str) -> str:
    """The turn without the tokens that end it. A model stops at those, and they are never part of its text."""
    usual_ending = _render(server, options, {"role": "assistant", "content": "MARK"}).rpartition("MARK")[2]

    # Compare the two from their ends, marker by marker, since the white space between markers may differ.
    pieces = re.split(f"({_MARKER})", turn)
    ending_pieces = re.split(f"({_MARKER})", usual_ending)
    shared = shared_start(
        [piece.strip() for piece in reversed(pieces)], [piece.strip() for piece in reversed(ending_pieces)]
    )
    text = "".join(pieces[:-shared]) if shared > 1 else turn.removesuffix(usual_ending)

    last_marker = _LAST_MARKER.search(text)
    if last_marker and re.search(_ENDS_A_CALL, last_marker[0]):
        return text[: last_marker.start()]
    return text
