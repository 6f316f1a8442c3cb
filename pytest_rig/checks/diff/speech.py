"""What the generated model says: the words that it babbles, and the scripts that a cue makes it recite."""

from __future__ import annotations

import json
from collections.abc import Sequence

from pytest_rig.checks.api.transcripts import ARGUMENTS, REPLY, THOUGHT, TOOLS, Transcript

WORDS = [f" {consonant}{vowel}" for consonant in "bkmprz" for vowel in "aiou"]
FIRST_WORD = 256
"""Its token's id. Each byte is a token too, whose id is its value."""
END = FIRST_WORD + len(WORDS)
OTHER_END = END + 6
"""The separator of files, at which llama.cpp also ends a reply."""

_STORY = "The| old| lighthouse| keeper|,| Ada|, lit| the| lamp|.\n|STOP| Then| she| slept|.\n\n|THE END"
_CODE = "def f|(x):|\n    |if x|:\n     |   y = 1|\n    return| y|\n  #| less|\nprint|(f)|\n\n|end"
PLAIN_SCRIPTS = {
    "story": _STORY.split("|"),
    "code": _CODE.split("|"),
    "spaces": ["\n\n", "  ", "padded", "\t ", 'text "q" \\', "\r\n", "\x01\x7f", "data: [DONE]", " \n"],
    "control": ["before", "<|mark|>", "after", "<b>", " it"],
    "json": ['{"name"', ': "Ada"', ', "age"', ": 36", "}"],
    "fenced": ["```", "json\n", '{"name"', ': "Ada"', ', "age"', ": 36", "}", "\n```"],
    "thought": ["<think>", "\nFirst", " one", ", then", " two", ".\n", "</think>", "\n\n", "It is", " three", "."],
}
SPLIT_CHARACTERS = [b"caf", b"\xc3", b"\xa9 \xe6", b"\xbc", b"\xa2", b" \xf0", b"\x9f", b"\xa6", b"\xab!", b" done"]
BROKEN_CHARACTERS = [b"bad ", b"\xff", b" byte", b"\xe6\xbc", b" cut", b"\xf0\x9f"]


def cue(name: str) -> str:
    """The text that makes the model recite the script with this name."""
    return f"#{name.replace(' ', '-')}#"


def wanted_messages() -> list[Transcript]:
    """The messages that the model is to write in a template's own syntax."""
    return [
        Transcript("reasoning", REPLY, THOUGHT),
        Transcript("a call", calls=["set_count"]),
        Transcript("a call with strings", calls=["write_file"]),
        Transcript("a call with objects", calls=["set_values"]),
        Transcript("two calls", calls=["write_file", "set_count"]),
        Transcript("text and a call", content="I will do it.", calls=["set_count"]),
        Transcript("reasoning and a call", reasoning=THOUGHT, calls=["set_count"]),
    ]


REFERENCE_TEMPLATE = """\
{%- if tools %}
    {{- '<|im_start|>system\\nCall a tool within <tool_call></tool_call> tags.\\n<tools>' }}
    {%- for tool in tools %}{{- '\\n' + (tool | tojson) }}{%- endfor %}
    {{- '\\n</tools><|im_end|>\\n' }}
{%- endif %}
{%- if reasoning_effort is defined %}{{- 'Effort: ' + reasoning_effort + '\\n' }}{%- endif %}
{%- if note is defined %}{{- 'Note: ' + (note | tojson) + '\\n' }}{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- if message.reasoning_content %}{{- '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}{%- endif %}
    {%- if message.tool_call_id %}{{- message.tool_call_id + ': ' }}{%- endif %}
    {%- if message.role == 'user' and message.name %}{{- message.name + ': ' }}{%- endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {%- if message.content or not loop.first %}{{- '\\n' }}{%- endif %}
        {{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- (call.function.arguments | tojson) + '}\\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
    {%- if enable_thinking is defined and not enable_thinking %}{{- '<think>\\n\\n</think>\\n\\n' }}{%- endif %}
{%- endif %}"""
"""A template that shows reasoning, tools and variables, for the launch that switches on what the user's may lack."""


def reference_messages() -> list[Transcript]:
    """The wanted messages, with the texts that the reference template has for them."""
    messages = wanted_messages()
    for message in messages:
        parts = [message.content] if message.content else []
        for name in message.calls:
            call = json.dumps({"name": name, "arguments": ARGUMENTS[name]}, ensure_ascii=False)
            parts.append(f"<tool_call>\n{call}\n</tool_call>")
        thought = f"<think>\n{message.reasoning}\n</think>\n\n" if message.reasoning else ""
        message.text = thought + "\n".join(parts)
        if message.calls:
            message.options = {"tools": TOOLS, "parallel_tool_calls": len(message.calls) > 1}
    return messages


def scripts(messages: Sequence[Transcript]) -> dict[str, list[bytes]]:
    """The tokens of every script, by its cue."""
    from pytest_rig.provision.cued import pieces_of

    found = {cue(name): [piece.encode() for piece in pieces] for name, pieces in PLAIN_SCRIPTS.items()}
    found[cue("split")] = SPLIT_CHARACTERS
    found[cue("broken")] = BROKEN_CHARACTERS
    for message in messages:
        found[cue(message.name)] = pieces_of(message.text)
    return found
